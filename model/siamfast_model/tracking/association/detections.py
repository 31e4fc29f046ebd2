"""Filters one detector run's detections, finds their frame, and requests their templates."""

from typing import NamedTuple

import numpy as np

from siamfast_core.checks import CheckedDetections, check_detection_values, clip_boxes
from siamfast_core.errors import InvalidInput
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES, SessionOptions
from siamfast_core.types import Floats, Ids
from siamfast_model.structures.boxes import (
    MIN_SIDE_PX,
    apply_deltas,
    clip_to_frame,
    compute_deltas,
    compute_iou,
    from_corners,
)
from siamfast_model.structures.frames import FrameBuffer
from siamfast_model.structures.tracks import NO_ROW, Indices, Mask, TrackTable, find_rows
from siamfast_model.tracking.queries import QueryBuilder
from siamfast_model.tracking.state.history import History, PastFrame, find_frame
from siamfast_model.tracking.state.status import DEPARTED, RETIRED, TRACKED

MIN_CREATION_SCORE_FRACTION = 0.6
"""Below this fraction of `new_target_score`, a detection can only match an existing track."""
SHARED_REGION_IOU = 0.4
"""A detection that overlaps a track by this much is inside that track's search region."""


class DetectionTable(NamedTuple):
    """Valid detections, by descending score."""

    input_indices: Indices
    """The index of each in the request."""
    boxes: Floats
    scores: Floats
    class_ids: Ids


class DetectionFrame(NamedTuple):
    """The detections of one detector run, and the frame that it ran on."""

    detections: DetectionTable
    input_count: int
    """The number of detections before filtering."""
    delay: int
    """The number of history frames after `past_frame`."""
    past_frame: PastFrame
    image: FrameBuffer | None
    """None if the frame's pixels were not restored from a snapshot."""
    frame_size: tuple[int, int]
    current_frame: FrameBuffer
    options: SessionOptions
    max_targets: int

    @property
    def is_late(self) -> bool:
        return self.delay > 0

    def find_eligible_tracks(self, tracks: TrackTable) -> tuple[Indices, Floats]:
        """Return the rows of the tracks that were inside this frame, and their boxes in it."""
        if not self.is_late:
            is_in_frame = tracks.status < DEPARTED
            return np.flatnonzero(is_in_frame), tracks.boxes[is_in_frame]
        past_rows = find_rows(tracks.keys, self.past_frame.keys)
        rows = np.flatnonzero((past_rows >= 0) & (tracks.status != RETIRED))
        return rows, self.past_frame.boxes[past_rows[rows]]


class DetectionQueries(NamedTuple):
    source: DetectionFrame
    query_indices: Indices
    """The query that extracts each detection's template, or `NO_ROW`."""
    shares_region: Mask
    """Whether that query is the search of an overlapping track in the current frame."""


def get_min_creation_score(options: SessionOptions) -> float:
    return max(MIN_CREATION_SCORE_FRACTION * options.new_target_score, options.min_detection_score)


def locate_detections(
    detections: CheckedDetections,
    history: History,
    current_frame: FrameBuffer,
    options: SessionOptions,
    max_targets: int,
) -> DetectionFrame:
    """Find the detections' frame in `history`, which ends with `current_frame`.

    Raises:
        InvalidInput: The detections have invalid values, or their frame is not in `history`.
    """
    check_detection_values(detections)
    frame_id, last_index = detections.frame_id, len(history) - 1
    index = last_index if frame_id is None else find_frame(history, frame_id)
    if index is None:
        raise InvalidInput(
            f"detections for frame {frame_id} were ignored: it is not the current "
            f"frame or one of the {MAX_DETECTION_AGE_FRAMES} before it"
        )
    image = history[index].image if index < last_index else current_frame
    frame_size = (image or current_frame).size
    return DetectionFrame(
        _filter_detections(detections, frame_size, options.min_detection_score, 2 * max_targets),
        len(detections.scores),
        last_index - index,
        history[index],
        image,
        frame_size,
        current_frame,
        options,
        max_targets,
    )


def request_detection_templates(
    source: DetectionFrame, tracks: TrackTable, first_row: int, builder: QueryBuilder
) -> DetectionQueries:
    """Reuse the search regions of overlapping `tracks`, which start at `first_row` of the batch."""
    boxes = source.detections.boxes
    query_indices = np.full(len(boxes), NO_ROW)
    needs_template = source.detections.scores >= get_min_creation_score(source.options)
    rows, track_boxes = source.find_eligible_tracks(tracks)
    is_visible = (tracks.status[rows] <= TRACKED) & (tracks.time_since_update[rows] == 0)
    rows, track_boxes = rows[is_visible], track_boxes[is_visible]
    if len(rows) and needs_template.any():
        clipped_boxes = clip_to_frame(track_boxes, source.frame_size)
        ious = compute_iou(clipped_boxes[:, None], boxes) * needs_template
        indices, columns = np.arange(len(rows)), ious.argmax(1)
        is_mutual = ious.argmax(0)[columns] == indices
        is_shared = is_mutual & (ious[indices, columns] > SHARED_REGION_IOU)
        rows, columns = rows[is_shared], columns[is_shared]
        # A late detection is moved to the current frame by its track's displacement.
        deltas = compute_deltas(track_boxes[is_shared], boxes[columns])
        query_indices[columns] = builder.request_templates_in_regions(
            first_row + rows, apply_deltas(tracks.boxes[rows], deltas)
        )
    shares_region = query_indices != NO_ROW
    # Each remaining detection can re-identify or create at most one track.
    max_count = max(source.max_targets - int(shares_region.sum()), 0)
    columns = np.flatnonzero(needs_template & ~shares_region)[:max_count]
    if source.image is not None and len(columns):
        query_indices[columns] = builder.request_templates(source.image, boxes[columns])
    return DetectionQueries(source, query_indices, shares_region)


def _filter_detections(
    detections: CheckedDetections, frame_size: tuple[int, int], min_score: float, max_count: int
) -> DetectionTable:
    """Clip the boxes to the frame, and drop degenerate and low-scoring ones."""
    rows = np.flatnonzero(detections.scores >= min_score)
    rows = rows[np.isfinite(detections.boxes[rows]).all(1)]
    boxes = from_corners(clip_boxes(detections.boxes[rows], *frame_size))
    indices = np.flatnonzero((boxes[:, 2:] >= MIN_SIDE_PX).all(1))
    indices = indices[np.argsort(-detections.scores[rows[indices]], kind="stable")[:max_count]]
    rows = rows[indices]
    return DetectionTable(rows, boxes[indices], detections.scores[rows], detections.class_ids[rows])
