"""ByteTrack and BoT-SORT from the `trackers` package, adapted to SiamFAST's `track` method."""

import numpy as np
import supervision
from trackers import BoTSORTTracker, ByteTrackTracker

from siamfast_core.checks import check_detections
from siamfast_core.images import to_bgr
from siamfast_core.types import (
    Detections,
    Floats,
    Image,
    TargetState,
    TrackResult,
    create_empty_ids,
)

DEFAULT_FRAME_RATE = 30


class BoxTracker:
    """Updates when detections arrive, and extrapolates each box linearly between updates."""

    def __init__(self, name: str, detect_every: int) -> None:
        # The lower rate keeps lost tracks for the default 30 frames of video, not 30 updates.
        self._compensates_camera_motion = name == "botsort"
        tracker_class = BoTSORTTracker if self._compensates_camera_motion else ByteTrackTracker
        self._tracker = tracker_class(frame_rate=DEFAULT_FRAME_RATE / detect_every)
        self._frame_id = self._update_frame_id = -1
        self._ids = create_empty_ids()
        self._boxes = self._velocities = np.empty((0, 4), np.float32)
        self._last_matches: dict[int, tuple[int, Floats]] = {}

    def _update_tracks(self, image: Image, detections: Detections) -> None:
        valid_detections = check_detections(detections)
        tracks = self._tracker.update(
            supervision.Detections(valid_detections.boxes, confidence=valid_detections.scores),
            to_bgr(image) if self._compensates_camera_motion else None,
        )
        ids = np.asarray(tracks.tracker_id, np.int64)
        self._ids, self._boxes = ids[ids >= 0], tracks.xyxy[ids >= 0].astype(np.float32)
        self._update_frame_id = (
            self._frame_id if valid_detections.frame_id is None else valid_detections.frame_id
        )
        self._velocities = np.zeros_like(self._boxes)
        for row, target_id in enumerate(self._ids.tolist()):
            if target_id in self._last_matches:
                match_frame_id, box = self._last_matches[target_id]
                self._velocities[row] = (self._boxes[row] - box) / (
                    self._update_frame_id - match_frame_id
                )
            self._last_matches[target_id] = self._update_frame_id, self._boxes[row]

    def track(self, image: Image, *, detections: Detections | None = None) -> TrackResult:
        self._frame_id += 1
        if detections is not None:
            self._update_tracks(image, detections)
        return TrackResult(
            self._frame_id,
            ids=self._ids,
            boxes=self._boxes
            + np.float32(self._frame_id - self._update_frame_id) * self._velocities,
            scores=np.ones(len(self._ids), np.float32),
            states=np.full(len(self._ids), TargetState.TRACKED, np.uint8),
        )
