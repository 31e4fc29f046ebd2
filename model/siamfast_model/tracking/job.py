"""The input and the output of a step, for one session."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from siamfast_core.request import Request
from siamfast_core.types import Ids, Pixels, TrackResult
from siamfast_model.structures.frames import FrameResolutions
from siamfast_model.tracking.association.detections import get_min_creation_score
from siamfast_model.tracking.state.session import SessionState

NO_LIMIT = 2**31
MAX_PROPAGATION_STEPS = 4
"""The maximum number of runner calls that advance a delayed track to the current frame."""


class SkippedFrame(NamedTuple):
    """A frame that live mode did not track. Late detections can still refer to it."""

    frame_id: int
    resolutions: FrameResolutions


@dataclass(frozen=True, eq=False)
class Job:
    """One request on one session, which is applied atomically.

    Attributes:
        state: The session's state before the request. It is not modified.
        request: The targets to add or remove, and whether to track.
        image: The frame, required to track or to add targets. It is not retained.
        max_targets: The maximum number of tracks in the resulting state.
        skipped_frames: The frames that were skipped since the last tracked one, oldest first.
    """

    state: SessionState
    request: Request
    image: Pixels | FrameResolutions | None = None
    max_targets: int = NO_LIMIT
    skipped_frames: tuple[SkippedFrame, ...] = ()

    @property
    def max_new_track_count(self) -> int:
        """An upper bound on the number of tracks that the job creates."""
        candidate_count = len(self.request.new_boxes) + self._count_candidate_detections()
        return min(candidate_count, max(self.max_targets - len(self.state), 0))

    @property
    def estimated_region_count(self) -> int:
        """The estimated number of regions, including those that propagate delayed tracks."""
        detections, track_count = self.request.detections, len(self.state)
        may_be_late = detections is not None and detections.frame_id is not None
        candidate_count = min(self._count_candidate_detections(), self.max_targets)
        delayed_count = max(candidate_count - track_count, 0) * may_be_late
        return (
            max(track_count, candidate_count)
            + delayed_count * MAX_PROPAGATION_STEPS
            + len(self.request.new_boxes)
        )

    def _count_candidate_detections(self) -> int:
        """Count the detections whose score is high enough to create a track."""
        if (detections := self.request.detections) is None:
            return 0
        min_score = get_min_creation_score(self.state.options)
        return int(np.count_nonzero(detections.scores >= min_score))


class Outcome(NamedTuple):
    """The output of a successful `Job`.

    Attributes:
        state: The state for the session's next job.
        result: The session's targets after the request.
        added_ids: The id of each box that the request added.
    """

    state: SessionState
    result: TrackResult
    added_ids: Ids
