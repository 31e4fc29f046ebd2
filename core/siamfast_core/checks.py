"""Validate boxes, ids and detections, and convert them to arrays. Failures raise `InvalidInput`."""

from numbers import Integral, Real
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from siamfast_core.errors import InvalidInput
from siamfast_core.types import NO_CLASS, Detections, Floats, Ids

MAX_ID = 2**63 - 1
MAX_TIMESTAMP_S = 4e18
"""The difference of any two timestamps is then below 2**63, the limit in a snapshot."""


class CheckedDetections(NamedTuple):
    boxes: Floats
    scores: Floats
    class_ids: Ids
    frame_id: int | None


def _convert_to_floats(values: ArrayLike, name: str) -> Floats:
    try:
        with np.errstate(over="ignore"):
            return np.asarray(values, dtype=np.float32).copy()
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInput(f"{name} must be an array of numbers: {error}") from None


def _reject_first_invalid_box(
    is_invalid: NDArray[np.bool_] | np.bool_, boxes: Floats, problem: str
) -> None:
    if is_invalid.any():
        row = int(np.argmax(is_invalid))
        coordinates = ", ".join(f"{value:g}" for value in boxes[row])
        raise InvalidInput(f"box {row} ({coordinates}) {problem}")


def _reject_normalized_boxes(boxes: Floats, name: str) -> None:
    if ((boxes >= 0) & (boxes <= 1)).all() and boxes.any():
        raise InvalidInput(f"{name} must be in pixels, but every coordinate is between 0 and 1")


def convert_to_boxes(boxes: ArrayLike, name: str = "boxes") -> Floats:
    """Return a new (N, 4) array. An input of shape (4,) is one box."""
    array = _convert_to_floats(boxes, name)
    if array.size == 0 or array.shape == (4,):
        return array.reshape(-1, 4)
    if array.ndim != 2 or array.shape[1] != 4:
        raise InvalidInput(f"{name} must have shape (N, 4) as x0, y0, x1, y1, got {array.shape}")
    return array


def convert_to_ids(ids: ArrayLike, name: str = "ids") -> Ids:
    """Return a new (N,) int64 array. A value that would be rounded is rejected."""
    # Object dtype, because a float conversion would round ids beyond 53 bits.
    array = np.atleast_1d(np.asarray(ids, dtype=None if hasattr(ids, "dtype") else object))
    if array.ndim != 1:
        raise InvalidInput(f"{name} must have shape (N,), got {array.shape}")
    try:
        with np.errstate(invalid="ignore"):
            integers = array.astype(np.int64)
        if (integers == array).all():
            return integers
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidInput(f"{name} must be integers in the int64 range")


def check_unique_ids(ids: ArrayLike) -> Ids:
    array = convert_to_ids(ids)
    values, counts = np.unique(array, return_counts=True)
    if (counts > 1).any():
        raise InvalidInput(f"ids must be unique, got duplicate id {values[counts > 1][0]}")
    return array


def check_frame_id(frame_id: object, name: str = "frame_id") -> int:
    if not isinstance(frame_id, Integral) or not 0 <= int(frame_id) < MAX_ID:
        raise InvalidInput(f"{name} must be an integer in [0, 2**63 - 2], got {frame_id!r}")
    return int(frame_id)


def check_timestamp(timestamp_s: object) -> float:
    if (
        not isinstance(timestamp_s, Real)
        or timestamp_s < -MAX_TIMESTAMP_S
        or not timestamp_s <= MAX_TIMESTAMP_S
    ):
        raise InvalidInput(
            f"timestamp_s must be a finite number of seconds from {-MAX_TIMESTAMP_S:g} to "
            f"{MAX_TIMESTAMP_S:g}, got {timestamp_s!r}"
        )
    return float(timestamp_s)


def check_targets(boxes: ArrayLike, ids: ArrayLike | None) -> tuple[Floats, Ids | None]:
    """Validate new targets. `check_boxes_in_frame` checks them against the frame size."""
    array = convert_to_boxes(boxes)
    _reject_first_invalid_box(~np.isfinite(array).all(1), array, "is not finite")
    _reject_first_invalid_box(
        (array[:, 2:] <= array[:, :2]).any(1), array, "must have x0 < x1 and y0 < y1"
    )
    checked_ids = None if ids is None else check_unique_ids(ids)
    if checked_ids is not None and len(checked_ids) != len(array):
        raise InvalidInput(f"got {len(checked_ids)} ids for {len(array)} boxes")
    _reject_normalized_boxes(array, "boxes")
    return array, checked_ids


def clip_boxes(boxes: Floats, width: int, height: int) -> Floats:
    return np.clip(boxes, 0, np.array([width, height, width, height], np.float32))


def check_boxes_in_frame(boxes: Floats, width: int, height: int) -> None:
    clipped = clip_boxes(boxes, width, height)
    is_outside = (clipped[:, 2:] <= clipped[:, :2]).any(1)
    _reject_first_invalid_box(is_outside, boxes, f"is outside the {width}x{height} frame")


def check_detection_values(detections: CheckedDetections) -> None:
    """Raise InvalidInput if the scores or the boxes are in another format.

    The caller still tracks the frame, and reports the error as `detections_error`.
    """
    boxes, scores = detections.boxes, detections.scores
    if len(invalid_scores := scores[(scores < 0) | (scores > 1)]):
        raise InvalidInput(
            f"the detections were ignored: scores must be from 0 to 1, got {invalid_scores[0]:g}"
        )
    inverted_count = np.count_nonzero((boxes[:, 2:] < boxes[:, :2]).any(1))
    if inverted_count and inverted_count > np.count_nonzero((boxes[:, 2:] > boxes[:, :2]).all(1)):
        raise InvalidInput(
            f"the detections were ignored: {inverted_count} of {len(boxes)} boxes have x1 < x0 or "
            "y1 < y0. Boxes must be x0, y0, x1, y1, not x, y, width, height"
        )


def check_detections(detections: Detections) -> CheckedDetections:
    """Validate only shapes and units, so that a degenerate detection does not reject the frame."""
    if type(detections).__module__.startswith("supervision."):
        raise InvalidInput(
            "detections must be SiamFAST's Detections, got supervision's: convert them with "
            "siamfast_core.supervision.from_supervision, or use its SiamFastTracker"
        )
    if not isinstance(detections, Detections):
        raise InvalidInput(f"detections must be a Detections, got {type(detections).__name__}")
    boxes = convert_to_boxes(detections.boxes, "detection boxes")
    _reject_normalized_boxes(boxes, "detection boxes")
    scores = np.atleast_1d(_convert_to_floats(detections.scores, "detection scores"))
    class_ids = np.full(len(boxes), NO_CLASS, np.int64)
    if detections.class_ids is not None:
        class_ids = convert_to_ids(detections.class_ids, "class_ids")
    for name, array in (("scores", scores), ("class_ids", class_ids)):
        if array.shape != (len(boxes),):
            raise InvalidInput(f"got {name} of shape {array.shape} for {len(boxes)} detections")
    frame_id = detections.frame_id
    if frame_id is not None:
        frame_id = check_frame_id(frame_id, "detections.frame_id")
    return CheckedDetections(boxes, scores, class_ids, frame_id)
