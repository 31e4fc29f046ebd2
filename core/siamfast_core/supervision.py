"""Use SiamFAST in a `supervision` pipeline. Needs the [supervision] extra."""

from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import supervision as sv
from numpy.typing import ArrayLike

from siamfast_core.errors import InvalidInput
from siamfast_core.types import NO_CLASS, NO_TARGET, Detections, Image, TargetState, TrackResult


def from_supervision(detections: sv.Detections, frame_id: int | None = None) -> Detections:
    """Convert supervision's detections.

    Args:
        detections: If they have no `confidence`, every score is 1.
        frame_id: For late detections, the id of the frame that they describe.

    Returns:
        Their boxes, scores and class ids.
    """
    scores = np.ones(len(detections)) if detections.confidence is None else detections.confidence
    return Detections(detections.xyxy, scores, detections.class_id, frame_id)


def to_supervision(result: TrackResult, include_lost: bool = False) -> sv.Detections:
    """Convert a result to supervision's detections.

    Args:
        result: The result of one frame.
        include_lost: Also include the targets whose state is `LOST`.

    Returns:
        Detections with ids in `tracker_id`, states in `data["state"]`, and 0 for `NO_CLASS`.
    """
    rows = (result.states == TargetState.TRACKED) | include_lost
    return sv.Detections(
        xyxy=result.boxes[rows],
        confidence=result.scores[rows],
        # supervision's annotators color by class by default, and reject a negative class id.
        class_id=np.where(result.class_ids == NO_CLASS, 0, result.class_ids)[rows],
        tracker_id=result.ids[rows],
        data={"state": result.states[rows]},
    )


def _merge_common_fields(rows: list[sv.Detections]) -> sv.Detections:
    """Merge rows of different frames. supervision rejects a field that only some of them have."""
    keys = [key for row in rows[:1] for key in row.data if all(key in other.data for other in rows)]
    absent_fields: dict[str, Any] = {
        name: None
        for name in ("confidence", "class_id")
        if any(getattr(row, name) is None for row in rows)
    }
    return sv.Detections.merge(
        [replace(row, data={key: row.data[key] for key in keys}, **absent_fields) for row in rows]
    )


class _Session(Protocol):
    def track(
        self,
        image: Image,
        detections: Detections | None = None,
        *,
        timestamp_s: float | None = None,
    ) -> TrackResult: ...

    def remove_targets(self, ids: ArrayLike) -> None: ...


class SiamFastTracker:
    """Adapts a `Tracker` or an SDK session to the interface of the `trackers` package."""

    def __init__(self, session: _Session) -> None:
        self._session, self._result = session, TrackResult(0)
        self._last_detections: dict[int, sv.Detections] = {}
        self._metadata: dict[str, Any] = {}

    def update(
        self,
        detections: sv.Detections | None,
        frame: Image | None = None,
        timestamp: float | None = None,
    ) -> sv.Detections:
        """Track one frame.

        Args:
            detections: The frame's detections, or None if the detector did not run.
            frame: The image. Required.
            timestamp: The capture time in seconds.

        Returns:
            `detections` with all their fields and `tracker_id`, which is -1 for a detection with
            no confirmed target. If `detections` is None, `tracked_objects`.

        Raises:
            InvalidInput: `frame` is missing or invalid, or the detections are invalid.
        """
        if frame is None:
            raise InvalidInput(
                "frame is required for visual tracking: call update(detections, frame)"
            )
        converted_detections = None if detections is None else from_supervision(detections)
        result = self._result = self._session.track(
            frame, converted_detections, timestamp_s=timestamp
        )
        for target_id in result.removed_ids.tolist():
            self._last_detections.pop(target_id, None)
        if result.detections_error:
            raise result.detections_error
        if detections is None:
            return self.tracked_objects
        tracked = replace(detections, tracker_id=result.detection_ids)
        self._metadata = dict(detections.metadata)
        # A mask and the metadata belong to one frame.
        persistent_fields = replace(tracked, mask=None, metadata={})
        for row in np.flatnonzero(result.detection_ids != NO_TARGET).tolist():
            target_id = int(result.detection_ids[row])
            self._last_detections[target_id] = persistent_fields[row]  # type: ignore[assignment]
        return tracked

    @property
    def tracked_objects(self) -> sv.Detections:
        """The tracked boxes, with the class, confidence and data of each one's last detection.

        The metadata is that of the last detections passed to `update`.
        """
        result = self._result
        has_detection = np.isin(result.ids, list(self._last_detections))
        rows = has_detection & (result.states == TargetState.TRACKED)
        boxes, ids = result.boxes[rows], result.ids[rows]
        merged = _merge_common_fields(
            [self._last_detections[target_id] for target_id in ids.tolist()]
        )
        return replace(merged, xyxy=boxes, tracker_id=ids, metadata=dict(self._metadata))

    def reset(self) -> None:
        """Remove all targets."""
        self._session.remove_targets(self._result.ids)
        self._result, self._last_detections, self._metadata = TrackResult(0), {}, {}
