"""Reduces the predictions of each track's regions to one measurement, and resolves conflicts."""

import math
from typing import NamedTuple

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.modeling.queries import Predictions
from siamfast_model.settings import UpdateSettings
from siamfast_model.structures.boxes import compute_deltas, compute_iou
from siamfast_model.structures.tracks import Indices, Mask, TrackTable
from siamfast_model.tracking.motion.kalman import compute_maneuver_weight
from siamfast_model.tracking.search import SearchPlan, gather_neighbor_boxes

REFERENCE_ERROR = 0.04
CENTER_REGION_BONUS = 0.5
"""Logits added to the central region, since boxes are most accurate near a region's center."""
PRIOR_IOU_WEIGHT = 4.0
"""Logits of conflict priority per unit of IoU between the expected and the measured box."""
CONFLICT_MARGIN = 1.0
CONFLICT_ERROR_FACTOR = 6.0
"""Scales the error of a box in an unresolved conflict, which may be on either object."""
SUPPRESSED_LOGIT = -6.0


class Measurements(NamedTuple):
    """One row per track."""

    region_indices: Indices
    """The selected region."""
    boxes: Floats
    deltas: Floats
    """From the motion model's box."""
    errors: Floats
    """The expected absolute error of each delta."""
    logits: Floats
    """Presence logits after the appearance penalty and conflict suppression."""
    similarity: Floats
    """The cosine similarity to the track's embedding."""
    has_conflict: Mask
    """A neighbor with a similar or higher priority measured the same object."""


def compute_logit(score: float) -> float:
    return math.log(max(score, 1e-9) / max(1 - score, 1e-9))


def compute_measurements(
    tracks: TrackTable, plan: SearchPlan, predictions: Predictions, settings: UpdateSettings
) -> Measurements:
    track_count, track_indices = len(tracks), plan.track_indices
    logits = predictions.presence_logits[: len(track_indices)]
    selected = np.arange(track_count)
    if len(track_indices) > track_count:
        is_central = np.arange(len(track_indices)) < track_count
        order = np.lexsort((-logits - CENTER_REGION_BONUS * is_central, track_indices))
        selected = order[np.searchsorted(track_indices[order], selected)]
    boxes, logits = predictions.boxes[selected], logits[selected]

    # Of two tracks on one object, the one that was visible and predicted there has priority.
    neighbor_boxes = gather_neighbor_boxes(boxes, plan.neighbor_indices)
    conflicts = compute_iou(boxes[:, None], neighbor_boxes) > settings.conflict_iou
    if (has_conflict := np.asarray(conflicts.any(1))).any():
        prior_support = compute_iou(plan.expected_boxes, boxes) - 0.5 * (
            tracks.time_since_update > 0
        )
        priorities = predictions.presence_logits[selected] + PRIOR_IOU_WEIGHT * prior_support
        margins = np.append(priorities, 0)[plan.neighbor_indices] - priorities[:, None]
        logits = np.where(
            (conflicts & (margins > CONFLICT_MARGIN)).any(1), SUPPRESSED_LOGIT, logits
        )
        has_conflict = (conflicts & (margins > -CONFLICT_MARGIN)).any(1)

    errors = np.exp(predictions.log_errors[selected])
    # At high innovation variance, errors are less correlated between frames, so `error_power` is
    # reduced.
    exponents = (settings.error_power - 1) * (1 - compute_maneuver_weight(tracks))
    errors *= settings.error_scale * (errors / REFERENCE_ERROR) ** exponents
    errors[has_conflict] *= CONFLICT_ERROR_FACTOR
    deltas = compute_deltas(plan.expected_boxes, boxes)
    padding_ratios = plan.expected_boxes[:, 2:] / tracks.boxes[:, 2:]
    deltas[:, :2] *= padding_ratios
    errors[:, :2] *= padding_ratios
    # A padded side is derived from the longer side, so it takes the mean size change.
    mean_size_changes = deltas[:, 2:].mean(1, keepdims=True)
    deltas[:, 2:] = np.where(padding_ratios > 1, mean_size_changes, deltas[:, 2:])
    similarity = (predictions.embeddings[selected] * tracks.embeddings).sum(1)
    deficits = np.maximum(settings.appearance_penalty_threshold - similarity, 0)
    deficits *= tracks.embeddings.any(1)
    logits = logits - settings.appearance_penalty_weight * deficits
    return Measurements(selected, boxes, deltas, errors, logits, similarity, has_conflict)
