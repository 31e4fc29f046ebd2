"""Session options: the thresholds by which detections start, correct and retire targets."""

from dataclasses import dataclass
from numbers import Integral, Real

from siamfast_core.errors import InvalidInput

MAX_DETECTION_AGE_FRAMES = 60
"""Late detections may refer to a frame up to this many tracked frames before the current one."""


@dataclass(frozen=True)
class SessionOptions:
    """Detection thresholds of one session.

    Raises:
        InvalidInput: A score or IoU is outside [0, 1], or `retire_after_frames` is below 1.
    """

    min_detection_score: float = 0.1
    """Detections below this score are ignored."""
    new_target_score: float = 0.75
    """An unmatched detection with at least this score starts a target immediately."""
    match_iou: float = 0.3
    """A detection matches a tracked target only if their IoU is at least this value."""
    retire_after_frames: int = 40
    """A target retires when the detector has missed it continuously for this many frames."""

    def __post_init__(self) -> None:
        for name in ("min_detection_score", "new_target_score", "match_iou"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) <= 1:
                raise InvalidInput(f"{name} must be from 0 to 1, got {value!r}")
        frame_count = self.retire_after_frames
        if not isinstance(frame_count, Integral) or not 1 <= frame_count < 2**31:
            raise InvalidInput(
                f"retire_after_frames must be from 1 to 2**31 - 1, got {frame_count!r}"
            )
