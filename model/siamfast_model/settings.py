"""The tracking settings that a weights file stores. The defaults are those of the shipped weights.

Lengths are in units of the target's size, the geometric mean of its sides. Times are in frames.
"""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter


def parse_dataclass[T](dataclass_type: type[T], table: Any) -> T:
    """Validate parsed JSON or TOML. Raises ValueError, which names the unknown or invalid key."""
    return TypeAdapter(dataclass_type).validate_python(table, extra="forbid")


@dataclass(frozen=True)
class MotionSettings:
    """The Kalman filter. A process noise variance is `std**2 + gain**2 * innovation variance`."""

    initial_velocity_std: float = 0.3
    initial_innovation_std: float = 0.15
    position_noise_std: float = 0.02
    position_noise_gain: float = 0.7
    acceleration_noise_std: float = 0.003
    acceleration_noise_gain: float = 0.5
    size_noise_std: float = 0.05
    aspect_noise_std: float = 0.05
    size_noise_gain: float = 0.4
    velocity_decay: float = 0.97
    """The per-frame velocity decay factor of a target without a measurement."""


@dataclass(frozen=True)
class SearchSettings:
    min_position_std: float = 0.12
    """The minimum standard deviation of the displacement penalty."""
    coverage_stds: float = 2.2
    """The search regions cover this many standard deviations around the prediction."""


@dataclass(frozen=True)
class UpdateSettings:
    keep_score: float = 0.5
    """The minimum score at which a tracked target's measurement is accepted."""
    appearance_penalty_threshold: float = 0.7
    appearance_penalty_weight: float = 8.0
    """Logits subtracted per unit of embedding similarity below `appearance_penalty_threshold`."""
    error_scale: float = 1.3
    """Scales the model's predicted box error to the filter's measurement noise."""
    error_power: float = 1.0
    """Values above 1 down-weight large measurement errors, which are correlated between frames."""
    conflict_iou: float = 0.62
    """Two measurements whose IoU exceeds this are taken to be of the same object."""
    template_update_min_score: float = 0.8
    template_update_rate: float = 0.2
    """The weight of a measurement above `template_update_min_score` in the recent template."""


@dataclass(frozen=True)
class LifeCycleSettings:
    lost_after_frames: float = 3
    """A target is lost after this time without an accepted measurement."""
    reid_min_score: float = 0.6
    reid_min_similarity: float = 0.72
    """A lost target's candidate accumulates its margins over this and over `reid_min_score`."""
    reid_evidence_scale: float = 1.0
    """The increase in required evidence per unit of the log of the time since the target's loss."""
    reentry_min_similarity: float = 0.85
    """The minimum embedding similarity of a candidate for a target that has left the frame."""


@dataclass(frozen=True)
class DetectionSettings:
    correction_gain: float = 0.35
    """The fraction by which a box moves towards a detection that nearly coincides with it."""
    drift_iou: float = 0.55
    """Below this IoU with its detection a target has drifted, and the gain increases towards 1."""
    appearance_weight: float = 0.8
    """The weight of embedding similarity in the assignment, relative to IoU."""
    reid_min_similarity: float = 0.75
    """The minimum embedding similarity to match a lost target to a non-overlapping detection."""
    confident_track_score: float = 0.95
    """Above this tracking score, missed detections do not count against a target."""


@dataclass(frozen=True)
class TrackingSettings:
    motion: MotionSettings = MotionSettings()
    search: SearchSettings = SearchSettings()
    update: UpdateSettings = UpdateSettings()
    life_cycle: LifeCycleSettings = LifeCycleSettings()
    detections: DetectionSettings = DetectionSettings()
