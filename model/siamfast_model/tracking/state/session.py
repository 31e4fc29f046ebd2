"""The tracking state of one stream."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siamfast_core.checks import MAX_ID
from siamfast_core.errors import InvalidInput
from siamfast_core.options import SessionOptions
from siamfast_core.types import Floats, Ids
from siamfast_model.runtime.template_pool import SlotLease
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.state.clock import Clock
from siamfast_model.tracking.state.history import INITIAL_HIGH_RESOLUTION_FRAMES, History
from siamfast_model.tracking.state.status import TENTATIVE

DETECTOR_TIMEOUT_INTERVALS = 3
MIN_DETECTOR_TIMEOUT_FRAMES = 10


class DetectorTiming(NamedTuple):
    """The timing of a session's detector runs."""

    last_time: float
    interval: float
    """The time between the last two detector runs."""
    high_resolution_frame_count: int
    """The number of past frames whose high-resolution copies late detections need."""

    def is_active(self, now: float) -> bool:
        timeout = max(DETECTOR_TIMEOUT_INTERVALS * self.interval, MIN_DETECTOR_TIMEOUT_FRAMES)
        return now - self.last_time <= timeout


@dataclass(frozen=True, eq=False)
class SessionState:
    """The state of one session. A step returns a new state, so a failed step changes nothing."""

    options: SessionOptions
    tracks: TrackTable
    lease: SlotLease | None = None
    """Retains the tracks' template slots for as long as this state is referenced."""
    next_id: int = 1
    """Greater than every id that the session has used."""
    next_key: int = 0
    next_frame_id: int = 0
    clock: Clock = Clock()
    frame_size: tuple[int, int] | None = None
    """The width and height of the frame that the tracks' boxes refer to."""
    reference_image: ScaledImage | None = None
    """A grayscale thumbnail of that frame."""
    untracked_camera_matrix: Floats | None = None
    """If that frame only added targets: the transform to it from the last tracked frame."""
    frozen_time: float = 0.0
    """The time for which that frame has been repeated."""
    history: History = ()
    detector_timing: DetectorTiming | None = None
    """None until the first detections arrive."""

    def __len__(self) -> int:
        """Return the number of tracks, including tentative ones."""
        return len(self.tracks)

    @property
    def ids(self) -> Ids:
        """The ids of the session's targets, in result order."""
        return self.tracks.ids[self.tracks.status != TENTATIVE]

    @property
    def high_resolution_frame_count(self) -> int:
        """The number of past frames that need a high-resolution copy."""
        if self.detector_timing:
            return self.detector_timing.high_resolution_frame_count
        # A session without tracks is assumed to be waiting for late detections.
        return 0 if len(self.tracks) else INITIAL_HIGH_RESOLUTION_FRAMES

    def get_next_ids(self, count: int) -> Ids:
        """Return `count` unused ids. Raises InvalidInput if they would exceed `MAX_ID`."""
        if self.next_id + count - 1 > MAX_ID:
            raise InvalidInput(
                f"cannot assign {count} ids: this session has used id {self.next_id - 1}, "
                f"and the maximum is {MAX_ID}"
            )
        return np.array(range(self.next_id, self.next_id + count), np.int64)
