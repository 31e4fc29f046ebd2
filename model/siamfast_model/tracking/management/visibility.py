"""Accepts or rejects measurements, and marks tracks without one as lost."""

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.tracks import Mask, TrackTable
from siamfast_model.tracking.management.exits import is_trailing_object
from siamfast_model.tracking.measurement import Measurements, compute_logit
from siamfast_model.tracking.reid.candidates import MAX_LOST_TIME, reidentify_tracks
from siamfast_model.tracking.state.status import TRACKED, StatusEvent, apply_event

MIN_LOGIT = -20


def update_visibility(
    tracks: TrackTable, measurements: Measurements, frame_sizes: Floats, settings: TrackingSettings
) -> Mask:
    """Return which measurements are accepted. Re-identified tracks become tracked."""
    logit_margins = measurements.logits - compute_logit(settings.update.keep_score)
    is_visible = logit_margins > 0
    is_visible &= ~is_trailing_object(tracks, measurements.deltas, frame_sizes)
    if (tracks.status <= TRACKED).all():
        return is_visible
    return reidentify_tracks(
        tracks, measurements, is_visible, logit_margins, frame_sizes, settings.life_cycle
    )


def update_scores(
    tracks: TrackTable,
    logits: Floats,
    is_visible: Mask,
    elapsed: Floats,
    settings: TrackingSettings,
) -> None:
    """Set the scores and `time_since_update`, and mark timed-out tracks as lost.

    The score of a rejected measurement decays and is at most `keep_score`. `elapsed` is (N,).
    """
    scores = 1 / (1 + np.exp(-np.maximum(logits, MIN_LOGIT)))
    if is_visible.all():
        tracks.scores, tracks.time_since_update = scores, 0
        return
    decayed_scores = np.minimum(np.maximum(scores, tracks.scores / 2), settings.update.keep_score)
    tracks.scores = np.where(is_visible, scores, decayed_scores)
    # The first rejection counts as one frame, so that one frame after a gap cannot lose a track.
    increments = np.where(tracks.time_since_update > 0, np.maximum(elapsed, 1), 1)
    tracks.time_since_update = (tracks.time_since_update + increments) * ~is_visible
    is_timed_out = tracks.time_since_update >= settings.life_cycle.lost_after_frames
    apply_event(StatusEvent.DISAPPEARED, tracks.status, is_timed_out)


def apply_scene_cut(tracks: TrackTable) -> None:
    """Mark all tracks as lost, with the strictest re-identification thresholds."""
    apply_event(StatusEvent.DISAPPEARED, tracks.status, np.ones(len(tracks), bool))
    tracks.time_since_update = np.maximum(tracks.time_since_update, MAX_LOST_TIME)
    tracks.velocity = tracks.reid_evidence = tracks.reentry_depth = 0
