"""Per-frame results of a supervised run, and the metrics computed from them."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from siamfast_core.types import Floats, TargetState
from siamfast_model.evaluation.ground_truth import GroundTruth

BURN_IN_FRAMES = 10
ROBUSTNESS_FRAMES = 30
MIN_UNOCCLUDED_VISIBILITY = 0.25
SCORE_BIN_COUNT = 10


def _compute_percentage(numerator: float, denominator: float) -> float | None:
    return 100 * numerator / denominator if denominator else None


@dataclass(frozen=True, eq=False)
class Counts:
    """Sums that can be pooled over sequences. A metric is a percentage, or None without samples."""

    target_frames: int = 0
    failures: int = 0
    accuracy_overlap: float = 0.0
    accuracy_frames: int = 0
    overlap_before_failure: float = 0.0
    lost_frames: int = 0
    hidden_frames: int = 0
    lost_and_hidden_frames: int = 0
    track_calls: int = 0
    track_seconds: float = 0.0
    prediction_count: int = 0
    score_sums: NDArray[np.float64] = field(default_factory=lambda: np.zeros(SCORE_BIN_COUNT))
    correct_counts: NDArray[np.float64] = field(default_factory=lambda: np.zeros(SCORE_BIN_COUNT))
    """Both per score bin. A prediction is correct at an IoU of 0.5 with a visible target."""

    @property
    def accuracy(self) -> float | None:
        return _compute_percentage(self.accuracy_overlap, self.accuracy_frames)

    @property
    def robustness(self) -> float | None:
        if not self.target_frames:
            return None
        return 100 * math.exp(-ROBUSTNESS_FRAMES * self.failures / self.target_frames)

    @property
    def average_overlap(self) -> float | None:
        return _compute_percentage(self.overlap_before_failure, self.target_frames)

    def figures(self) -> dict[str, float | None]:
        """Return all metrics by name."""
        return {
            "accuracy": self.accuracy,
            "robustness": self.robustness,
            "average_overlap": self.average_overlap,
            "failures": self.failures,
            "target_frames": self.target_frames,
            "lost_precision": _compute_percentage(self.lost_and_hidden_frames, self.lost_frames),
            "lost_recall": _compute_percentage(self.lost_and_hidden_frames, self.hidden_frames),
            "calibration_error": _compute_percentage(
                float(np.abs(self.score_sums - self.correct_counts).sum()), self.prediction_count
            ),
            "fps": self.track_calls / self.track_seconds if self.track_seconds else None,
        }


def pool(counts: Iterable[Counts]) -> Counts:
    """Combine sequences, so that every target frame has the same weight.

    Args:
        counts: Each sequence's `Record.counts`.

    Returns:
        Their sums.
    """
    sums: list[Any] = [sum(column) for column in zip(*map(astuple, counts), strict=True)]
    return Counts(*sums)


def compute_mean_metrics(counts: Iterable[Counts]) -> dict[str, float | None]:
    """Return accuracy, robustness and average overlap, with equal weight per sequence."""
    rows, means = [item.figures() for item in counts], dict[str, float | None]()
    for name in ("accuracy", "robustness", "average_overlap"):
        values = [value for row in rows if (value := row[name]) is not None]
        means[name] = float(np.mean(values)) if values else None
    return means


class Record:
    """Arrays of F frames by T targets, whose columns follow `truth.ids`."""

    def __init__(self, truth: GroundTruth) -> None:
        shape = truth.visibility.shape
        self.truth = truth
        self.boxes: Floats = np.full((*shape, 4), np.nan, np.float32)
        """The tracker's box, or the ground truth at a start. NaN while a target is inactive."""
        self.scores: Floats = np.full(shape, np.nan, np.float32)
        self.states = np.zeros(shape, np.uint8)
        """`TargetState` values, or 0 where there is no result, as at a start."""
        self.overlaps: Floats = np.zeros(shape, np.float32)
        self.starts = np.zeros(shape, bool)
        self.failures = np.zeros(shape, bool)
        self.frame_count = 0
        """The number of frames that were run. Later rows keep their initial values."""
        self.track_seconds: list[float] = []

    def _compute_burn_in_mask(self) -> NDArray[np.bool_]:
        recent_starts = self.starts.cumsum(0)
        recent_starts[BURN_IN_FRAMES:] -= recent_starts[:-BURN_IN_FRAMES].copy()
        return recent_starts > 0

    @property
    def counts(self) -> Counts:
        has_result = self.states != 0
        was_started = self.starts.cumsum(0) > self.starts
        is_scored = self.truth.is_present & was_started
        accuracy_mask = has_result & ~self.failures & ~self._compute_burn_in_mask()
        has_visibility = has_result & self.truth.has_visibility
        is_lost = has_visibility & (self.states == TargetState.LOST)
        is_occluded = has_visibility & (self.truth.visibility < MIN_UNOCCLUDED_VISIBILITY)
        overlaps = self.overlaps.astype(np.float64)
        scores = np.nan_to_num(self.scores[has_result]).clip(0, 1)
        bins = np.minimum(scores * SCORE_BIN_COUNT, SCORE_BIN_COUNT - 1).astype(int)
        is_correct = ((overlaps >= 0.5) & ~is_occluded)[has_result]
        return Counts(
            target_frames=int(is_scored[: self.frame_count].sum()),
            failures=int(self.failures.sum()),
            accuracy_overlap=float(overlaps[accuracy_mask].sum()),
            accuracy_frames=int(accuracy_mask.sum()),
            overlap_before_failure=float(
                overlaps[is_scored & (self.failures.cumsum(0) == 0)].sum()
            ),
            lost_frames=int(is_lost.sum()),
            hidden_frames=int(is_occluded.sum()),
            lost_and_hidden_frames=int((is_lost & is_occluded).sum()),
            track_calls=len(self.track_seconds),
            track_seconds=sum(self.track_seconds),
            prediction_count=len(scores),
            score_sums=np.bincount(bins, scores, SCORE_BIN_COUNT).astype(np.float64),
            correct_counts=np.bincount(bins, is_correct, SCORE_BIN_COUNT).astype(np.float64),
        )
