"""A validated session request, which the SDK sends, the server queues and the engine runs."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from siamfast_core.checks import (
    CheckedDetections,
    check_detections,
    check_frame_id,
    check_targets,
    check_timestamp,
    check_unique_ids,
)
from siamfast_core.types import Floats, Frame, Ids, create_empty_ids


class Request(NamedTuple):
    """Remove targets, track the frame, then add targets on it. The image is passed separately."""

    track: bool = False
    frame_id: int | None = None
    timestamp_s: float | None = None
    detections: CheckedDetections | None = None
    remove_ids: Ids = create_empty_ids()
    new_boxes: Floats = np.empty((0, 4), np.float32)
    new_ids: Ids | None = None
    new_class_ids: Ids | None = None

    @staticmethod
    def from_frame(frame: Frame) -> "Request":
        return Request(
            True,
            None if frame.frame_id is None else check_frame_id(frame.frame_id),
            None if frame.timestamp_s is None else check_timestamp(frame.timestamp_s),
            None if frame.detections is None else check_detections(frame.detections),
        )

    @staticmethod
    def from_new_targets(boxes: ArrayLike, ids: ArrayLike | None = None) -> "Request":
        new_boxes, new_ids = check_targets(boxes, ids)
        return Request(new_boxes=new_boxes, new_ids=new_ids)

    @staticmethod
    def from_removed_ids(ids: ArrayLike) -> "Request":
        return Request(remove_ids=check_unique_ids(ids))
