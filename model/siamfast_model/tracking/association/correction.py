"""Corrects matched tracks, and their boxes in the history, with their detections."""

import numpy as np

from siamfast_core.types import Floats, Ids
from siamfast_model.runtime.template_pool import BLANK_SLOT
from siamfast_model.settings import DetectionSettings
from siamfast_model.structures.boxes import apply_deltas, clip_to_frame, compute_deltas
from siamfast_model.structures.tracks import Mask, TrackTable, find_rows
from siamfast_model.tracking.association.detections import DetectionFrame
from siamfast_model.tracking.association.matching import NEW_TRACK_MAX_AGE
from siamfast_model.tracking.motion.kalman import INITIAL_VARIANCE
from siamfast_model.tracking.reid.embeddings import normalize_embeddings
from siamfast_model.tracking.state.history import History

DRIFT_RAMP_IOU = 0.25
"""The gain reaches 1 at this distance below the drift threshold."""
DETECTION_VARIANCE = 0.1**2
DETECTION_EMBEDDING_WEIGHT = 0.25
REDETECTED_SCORE = 0.5
"""The score of a track that has a detection but no accepted measurement."""


def compute_corrections(
    track_boxes: Floats,
    detection_boxes: Floats,
    ious: Floats,
    is_unreliable: Mask,
    detector_interval: float,
    settings: DetectionSettings,
) -> Floats:
    """Return (N, 4) box deltas.

    A small difference is treated as detector noise, and a large one as drift. The drift threshold
    rises with `detector_interval`, because drift accumulates between detector runs.
    """
    interval_factor = detector_interval / (detector_interval + 1) if detector_interval else 1
    drift = ((settings.drift_iou * interval_factor - ious) / DRIFT_RAMP_IOU).clip(0, 1)
    drift = np.maximum(drift, is_unreliable)
    gains = drift + (1 - drift) * settings.correction_gain
    return compute_deltas(track_boxes, detection_boxes) * gains[:, None]


def correct_tracks(
    tracks: TrackTable,
    candidates: TrackTable,
    corrections: Floats,
    has_template: Mask,
    ious: Floats,
    source: DetectionFrame,
) -> None:
    """Update matched `tracks` in place. `candidates` hold their detections' appearance."""
    clipped_boxes = clip_to_frame(tracks.boxes, source.current_frame.size)
    # The correction is computed on the clipped box, so the part outside the frame is unchanged.
    box_changes = apply_deltas(clipped_boxes, corrections) - clipped_boxes
    is_unmeasured = tracks.time_since_update > 0
    if not source.is_late:
        # The detection updates the velocity only if the search did not measure the displacement.
        is_new = (tracks.age < NEW_TRACK_MAX_AGE) & (ious < source.options.match_iou)
        gains = tracks.covariance[:, :2] / (tracks.variance[:, :2] + DETECTION_VARIANCE)
        gains = np.where(is_new[:, None], 1 / np.maximum(tracks.age[:, None], 1), gains)
        tracks.velocity[:, :2] += box_changes[:, :2] * gains * (is_new | is_unmeasured)[:, None]
    tracks.boxes += box_changes
    tracks.variance[is_unmeasured], tracks.covariance[is_unmeasured] = INITIAL_VARIANCE, 0
    tracks.scores[is_unmeasured], tracks.time_since_update = REDETECTED_SCORE, 0
    # The initial template is kept, so that one detection of two objects cannot switch identity.
    is_replaced = has_template[:, None] & ((tracks.template_slots == BLANK_SLOT) | [False, True])
    tracks.template_slots = np.where(is_replaced, candidates.template_slots, tracks.template_slots)
    tracks.embeddings = normalize_embeddings(
        tracks.embeddings + DETECTION_EMBEDDING_WEIGHT * candidates.embeddings
    )


def correct_history(history: History, delay: int, keys: Ids, corrections: Floats) -> History:
    """Correct the `delay` frames before the current one.

    Otherwise, detections that are still in flight would correct the same error again.
    """
    frames = list(history)
    for index in range(-1 - delay, -1):
        rows, boxes = find_rows(keys, frames[index].keys), frames[index].boxes.copy()
        is_present = rows >= 0
        boxes[rows[is_present]] = apply_deltas(boxes[rows[is_present]], corrections[is_present])
        frames[index] = frames[index]._replace(boxes=boxes)
    return tuple(frames)
