"""Decides whether the measurement of a lost or departed track is of its target."""

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.settings import LifeCycleSettings
from siamfast_model.structures.tracks import Mask, TrackTable
from siamfast_model.tracking.measurement import Measurements, compute_logit
from siamfast_model.tracking.reid.reentry import update_reentry_candidates
from siamfast_model.tracking.state.status import DEPARTED, LOST, StatusEvent, apply_event

LOGITS_PER_SIMILARITY = 4.0
MAX_EVIDENCE_PER_FRAME = 2.5
BASE_SIMILARITY_THRESHOLD = 0.45
MAX_SIMILARITY_THRESHOLD = 0.93
SIMILARITY_THRESHOLD_SLOPE = 0.08
LOGIT_THRESHOLD_SLOPE = 0.09
"""Both thresholds of a lost track's candidate rise with the log of the time since the loss."""
MAX_LOST_TIME = 2000.0
"""The thresholds stop rising after this time."""


def reidentify_tracks(
    tracks: TrackTable,
    measurements: Measurements,
    is_visible: Mask,
    logit_margins: Floats,
    frame_sizes: Floats,
    settings: LifeCycleSettings,
) -> Mask:
    """Accumulate evidence, and return `is_visible` without the rejected candidates.

    `logit_margins` are the presence logits minus the logit of `keep_score`.
    """
    status, similarity = tracks.status, measurements.similarity
    has_embedding = tracks.embeddings.any(1)
    margins = measurements.logits - compute_logit(settings.reid_min_score)
    margins += LOGITS_PER_SIMILARITY * (similarity - settings.reid_min_similarity) * has_embedding
    lost_times = np.minimum(tracks.time_since_update, MAX_LOST_TIME)
    log_times = np.log1p(lost_times / settings.lost_after_frames)
    is_similar = similarity > np.minimum(
        BASE_SIMILARITY_THRESHOLD + SIMILARITY_THRESHOLD_SLOPE * log_times, MAX_SIMILARITY_THRESHOLD
    )
    has_high_score = logit_margins > LOGIT_THRESHOLD_SLOPE * log_times**2
    is_lost = status == LOST
    is_candidate = is_visible & (margins > 0) & ~measurements.has_conflict
    is_candidate &= ((is_similar | ~has_embedding) & has_high_score) | ~is_lost
    evidence = (tracks.reid_evidence + np.minimum(margins, MAX_EVIDENCE_PER_FRAME)) * is_candidate
    tracks.reid_evidence = np.where(is_lost, evidence, 0)
    required_evidence = settings.reid_evidence_scale * log_times
    is_reidentified = is_lost & is_candidate & (evidence >= required_evidence)
    if (is_departed := status == DEPARTED).any():
        is_entering, has_entered = update_reentry_candidates(
            tracks, measurements.boxes, is_departed & is_candidate, frame_sizes
        )
        # The embedding of a truncated object is unreliable, so it is tested only after entry.
        is_reidentified |= has_entered & (similarity > settings.reentry_min_similarity)
        is_visible = np.where(is_departed, is_entering, is_visible)
    apply_event(StatusEvent.REIDENTIFIED, status, is_reidentified)
    tracks.reid_evidence[is_reidentified] = tracks.reentry_depth[is_reidentified] = 0
    return np.where(is_lost, is_reidentified, is_visible)
