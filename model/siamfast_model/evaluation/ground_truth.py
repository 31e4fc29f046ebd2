"""A sequence's ground truth as arrays of F frames by T targets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from siamfast_core.checks import clip_boxes
from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence
from siamfast_core.sequences.mot import Labels
from siamfast_core.types import Floats, Ids, Pixels

MIN_SIDE_PX = 4


def select_scored_labels(sequence: Sequence, class_id: int | None = None) -> Labels:
    """Return the labels flagged for evaluation, or all labels of `class_id` whatever their flag."""
    labels = sequence.labels
    rows = labels[labels.evaluated_mask if class_id is None else labels.class_ids == class_id]
    if not len(rows):
        condition = "flagged for evaluation" if class_id is None else f"of class {class_id}"
        raise InvalidInput(f"{sequence.name} has no labelled box {condition}")
    pairs, counts = np.unique(np.column_stack([rows.frames, rows.ids]), axis=0, return_counts=True)
    if (counts > 1).any():
        frame_index, target_id = pairs[counts.argmax()]
        raise InvalidInput(
            f"{sequence.name} labels id {target_id} twice on frame {frame_index + 1}"
        )
    return rows


def read_scored_frames(sequence: Sequence, frames: Iterable[Pixels] | None) -> Iterator[Pixels]:
    """Yield `frames` if not None, and otherwise the sequence's, which must cover its labels."""
    if frames is not None:
        yield from frames
        return
    frame_count = 0
    for image in sequence.read_frames():
        frame_count += 1
        yield image
    if frame_count < (last_frame := sequence.labels.frames.max() + 1):
        raise InvalidInput(
            f"{sequence.name} has {frame_count} frames, but labels up to frame {last_frame}"
        )


@dataclass(frozen=True, eq=False)
class GroundTruth:
    ids: Ids
    """(T,)."""
    boxes: Floats
    """(F, T, 4), clipped to the frame; NaN where a target is absent."""
    visibility: Floats
    """(F, T); 0 where a target is absent."""
    has_visibility: bool
    """False if no label has a visibility below 1."""

    @classmethod
    def from_labels(cls, rows: Labels, width: int, height: int) -> Self:
        ids, columns = np.unique(rows.ids, return_inverse=True)
        shape = (rows.frames.max() + 1, len(ids))
        clipped = clip_boxes(rows.boxes, width, height)
        is_large_enough = (clipped[:, 2:] - clipped[:, :2] >= MIN_SIDE_PX).all(1)
        cells = rows.frames[is_large_enough], columns[is_large_enough]
        boxes, visibility = np.full((*shape, 4), np.nan, np.float32), np.zeros(shape, np.float32)
        boxes[cells], visibility[cells] = clipped[is_large_enough], rows.visibility[is_large_enough]
        return cls(ids, boxes, visibility, bool((rows.visibility < 1).any()))

    @property
    def is_present(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.boxes[..., 0])
