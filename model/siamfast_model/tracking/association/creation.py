"""Creates tracks from unmatched detections, and assigns ids to confirmed tracks."""

from typing import NamedTuple

import numpy as np

from siamfast_core.checks import MAX_ID
from siamfast_core.types import NO_TARGET, Floats, Ids
from siamfast_model.structures.boxes import clip_to_frame, compute_iou
from siamfast_model.structures.tracks import Indices, Mask, TrackTable, find_rows
from siamfast_model.tracking.association.detections import DetectionFrame
from siamfast_model.tracking.association.matching import BoxPairs
from siamfast_model.tracking.state.history import History
from siamfast_model.tracking.state.status import DEPARTED, RETIRED, TENTATIVE, TRACKED

NO_KEY = -1


class PendingAssociation(NamedTuple):
    """An association whose restarted and new tracks are still in the detections' frame."""

    source: DetectionFrame
    delayed_tracks: TrackTable
    """The restarted tracks, followed by the new ones."""
    restarted_rows: Indices
    """The rows of the restarted tracks in the session's table."""
    detection_keys: Ids
    """For each detection of the request, the key of its track or `NO_KEY`."""


def select_new_detections(
    source: DetectionFrame,
    tracks: TrackTable,
    matched_columns: Indices,
    can_start_track: Mask,
    is_confident: Mask,
) -> tuple[Indices, Mask]:
    """Return the detections that create a track, and whether each is confirmed immediately."""
    is_unmatched = can_start_track.copy()
    is_unmatched[matched_columns] = False
    if not len(columns := np.flatnonzero(is_unmatched)):
        return columns, is_confident[columns]
    _, all_boxes, _, all_class_ids = source.detections
    boxes, class_ids = all_boxes[columns], all_class_ids[columns]

    # Non-maximum suppression against matched detections and those with a higher score.
    others = np.concatenate([matched_columns, columns])
    pairs = BoxPairs.from_boxes(boxes, class_ids, all_boxes[others], all_class_ids[others])
    is_duplicate = pairs.is_duplicate
    is_duplicate[:, len(matched_columns) :] &= columns[:, None] > columns

    rows, track_boxes = source.find_eligible_tracks(tracks)
    is_active = tracks.status[rows] <= TRACKED
    pairs = BoxPairs.from_boxes(
        boxes, class_ids, track_boxes[is_active], tracks.class_ids[rows[is_active]]
    )
    # A detection on a re-entry candidate may be of that departed track.
    reentry_boxes = tracks.boxes[(tracks.status == DEPARTED) & (tracks.reentry_depth > 0)]
    reentry_ious = compute_iou(boxes[:, None], clip_to_frame(reentry_boxes, source.frame_size))
    is_reentry = (reentry_ious > source.options.match_iou).any(1)

    is_suppressed = is_duplicate.any(1) | pairs.overlaps_same_class | is_reentry
    capacity = max(source.max_targets - int(np.count_nonzero(tracks.status != RETIRED)), 0)
    selected = np.flatnonzero(~is_suppressed)[:capacity]
    return columns[selected], (is_confident[columns] & ~pairs.is_nested)[selected]


def insert_delayed_tracks(
    tracks: TrackTable, history: History, association: PendingAssociation, propagated: TrackTable
) -> tuple[TrackTable, History]:
    """Return a new table with `propagated`: the association's tracks in the current frame."""
    source, restarted_count = association.source, len(association.restarted_rows)
    created = propagated[restarted_count:]
    keep_mask = created.status != RETIRED
    if source.is_late:
        # A track that is newer than the detections' frame can be on the same object.
        newer = tracks[~np.isin(tracks.keys, source.past_frame.keys)]
        pairs = BoxPairs.from_boxes(created.boxes, created.class_ids, newer.boxes, newer.class_ids)
        keep_mask &= ~pairs.is_duplicate.any(1)
    created = created[keep_mask]
    if source.is_late and len(created):
        start_boxes = association.delayed_tracks.boxes[restarted_count:][keep_mask]
        history = _backfill_history(history, source.delay, created, start_boxes)
    tracks = TrackTable.concatenate([tracks, created])
    tracks[association.restarted_rows] = propagated[:restarted_count]
    return tracks, history


def assign_ids(tracks: TrackTable, next_id: int) -> tuple[TrackTable, int]:
    """Number the newly confirmed tracks in place. Returns the reordered table and the next id."""
    has_no_id = (tracks.is_caller_defined == 0) & (tracks.ids == 0)
    rows = np.flatnonzero(has_no_id & (tracks.status != TENTATIVE) & (tracks.status != RETIRED))
    if not len(rows):
        return tracks, next_id
    # If the ids are exhausted, the remaining tracks stay tentative.
    id_count = min(len(rows), MAX_ID + 1 - next_id)
    tracks.status[rows[id_count:]] = TENTATIVE
    rows = rows[:id_count]
    tracks.ids[rows] = range(next_id, next_id + id_count)
    # Results gain rows only at their end, so these tracks are moved there.
    if id_count and rows[0] < len(tracks) - id_count:
        tracks = tracks[np.isin(np.arange(len(tracks)), rows).argsort(kind="stable")]
    return tracks, next_id + id_count


def get_detection_ids(tracks: TrackTable, detection_keys: Ids) -> Ids:
    """Return the id of each detection's track, or `NO_TARGET` if the result has no such target."""
    is_unreported = (tracks.status == TENTATIVE) | (tracks.status == RETIRED)
    ids = np.append(np.where(is_unreported, NO_TARGET, tracks.ids), NO_TARGET)
    return ids[find_rows(detection_keys, tracks.keys)]


def _backfill_history(
    history: History, delay: int, created: TrackTable, start_boxes: Floats
) -> History:
    """Add interpolated boxes of `created` to past frames, so that late detections match them."""
    frames = list(history)
    for step, index in enumerate(range(-1 - delay, -1)):
        boxes = start_boxes + step / delay * (created.boxes - start_boxes)
        frames[index] = frames[index]._replace(
            keys=np.concatenate([frames[index].keys, created.keys]),
            boxes=np.concatenate([frames[index].boxes, boxes]),
        )
    return tuple(frames)
