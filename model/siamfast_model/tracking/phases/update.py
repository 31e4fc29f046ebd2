"""Corrects the predicted tracks with the model's measurements, and adds the requests' targets."""

from typing import NamedTuple

import numpy as np

from siamfast_core.types import Ids
from siamfast_model.runtime.template_pool import BLANK_SLOT
from siamfast_model.settings import TrackingSettings, UpdateSettings
from siamfast_model.structures.boxes import BoxOverlap, compute_deltas, compute_inside_fractions
from siamfast_model.structures.tracks import Mask, TrackTable, find_rows
from siamfast_model.tracking.association.creation import PendingAssociation
from siamfast_model.tracking.management.exits import update_exits
from siamfast_model.tracking.management.visibility import (
    MIN_LOGIT,
    update_scores,
    update_visibility,
)
from siamfast_model.tracking.measurement import Measurements, compute_measurements
from siamfast_model.tracking.motion import kalman
from siamfast_model.tracking.phases.plan import NewTargets, QueryPlan, SessionPlan, TrackSearch
from siamfast_model.tracking.phases.predict import PredictedTracks
from siamfast_model.tracking.phases.prepare import PreparedFrame
from siamfast_model.tracking.queries import QueryOutputs
from siamfast_model.tracking.reid.embeddings import normalize_embeddings
from siamfast_model.tracking.state.history import History
from siamfast_model.tracking.state.session import DetectorTiming
from siamfast_model.tracking.state.status import TENTATIVE, TRACKED

EMBEDDING_UPDATE_RATE = 0.05
MAX_UPDATE_OVERLAP_FRACTION = 0.3
"""A template is not updated while a neighbor overlaps this fraction of its box."""
MAX_NOISE_DELTA = 0.15
"""On a repeated frame, smaller box deltas are treated as noise of the network."""
REINITIALIZED_LOGIT = 3
"""The presence logit of a track in the frame from which its first template is extracted."""
TRUNCATED_BOX_VARIANCE = 0.3**2
"""The initial variance of a box at the frame's edge, which may cover only part of its object."""
TRUNCATED_INSIDE_FRACTION = 1.02


class SessionUpdate(NamedTuple):
    """One session between `update_tracks` and `build_result`."""

    plan: SessionPlan
    tracks: TrackTable
    history: History
    next_id: int
    next_key: int
    detector_timing: DetectorTiming | None
    association: PendingAssociation | None = None
    """Set by `associate_detections`, and consumed by `propagate_delayed_tracks`."""
    detection_ids: Ids | None = None


def update_tracks(
    predicted: PredictedTracks,
    search: TrackSearch | None,
    outputs: QueryOutputs,
    settings: TrackingSettings,
) -> TrackTable:
    """Return the estimates for the rows of `predicted`."""
    tracks = predicted.tracks.copy()
    if search is not None:
        tracks[predicted.searched_rows] = _update_searched_tracks(
            predicted, search, outputs, settings
        )
    update_exits(tracks, predicted.frame_sizes, predicted.elapsed[:, 0])
    return tracks


def split_sessions(
    plan: QueryPlan, updated_tracks: TrackTable, outputs: QueryOutputs
) -> list[SessionUpdate]:
    """Give each session its rows of `updated_tracks`, and the targets that its request adds."""
    updates = []
    for session in plan.sessions:
        frame, state = session.frame, session.frame.job.state
        next_id, next_key = state.next_id, state.next_key
        # A view would keep the whole batch's table in memory for as long as the state exists.
        tracks = (frame.tracks if session.rows is None else updated_tracks[session.rows]).copy()
        if session.rows is None and frame.resolutions:
            kalman.warp_tracks(tracks, frame.camera.matrix[None])
        if session.new_targets:
            tracks = _insert_new_targets(tracks, frame, session.new_targets, outputs)
            next_id = max(next_id, int(frame.new_ids.max()) + 1)
            next_key += len(frame.new_ids)
        updates.append(
            SessionUpdate(
                session, tracks, session.history, next_id, next_key, state.detector_timing
            )
        )
    return updates


def _update_searched_tracks(
    predicted: PredictedTracks,
    search: TrackSearch,
    outputs: QueryOutputs,
    settings: TrackingSettings,
) -> TrackTable:
    tracks, plan, rows = search.tracks.copy(), search.plan, predicted.searched_rows
    frame_sizes, elapsed = predicted.frame_sizes[rows], predicted.elapsed[rows]
    measurements = compute_measurements(tracks, plan, outputs.predictions, settings.update)
    if (is_blank := tracks.template_slots[:, 0] == BLANK_SLOT).any():
        initialized = np.flatnonzero(is_blank & (tracks.status <= TRACKED))
        tracks.template_slots[initialized] = outputs.template_slots[initialized, None]
        tracks.embeddings[initialized] = outputs.predictions.embeddings[initialized]
        measurements.logits[is_blank] = MIN_LOGIT
        measurements.logits[initialized] = REINITIALIZED_LOGIT
    is_visible = update_visibility(tracks, measurements, frame_sizes, settings)
    is_corrected = is_visible & ~is_blank
    if not elapsed.all():
        max_deltas = np.abs(compute_deltas(plan.expected_boxes, measurements.boxes)).max(1)
        is_corrected &= (elapsed[:, 0] > 0) | (max_deltas > MAX_NOISE_DELTA)
    weights = is_corrected[:, None].astype(np.float32)
    kalman.correct_state(tracks, measurements.deltas, measurements.errors, elapsed, weights)
    kalman.clamp_boxes(tracks, frame_sizes)
    update_scores(tracks, measurements.logits, is_visible, elapsed[:, 0], settings)
    _update_appearance(tracks, is_corrected, measurements, search, outputs, settings.update)
    if len(rejected := search.reentry_indices[~is_visible[search.reentry_indices]]):
        tracks[rejected] = predicted.tracks[rows[rejected]]
    return tracks


def _update_appearance(
    tracks: TrackTable,
    is_corrected: Mask,
    measurements: Measurements,
    search: TrackSearch,
    outputs: QueryOutputs,
    settings: UpdateSettings,
) -> None:
    """Only confident, unoccluded measurements update a template, so that it excludes occluders."""
    overlap = BoxOverlap(measurements.boxes[:, None], search.plan.neighbor_boxes)
    rows = np.flatnonzero(
        is_corrected
        & (tracks.scores > settings.template_update_min_score)
        & ~measurements.has_conflict
        & (overlap.fraction_of_first.max(1) < MAX_UPDATE_OVERLAP_FRACTION)
        & (search.queries.priors.has_explicit_box[measurements.region_indices, 0] == 0)
        & (tracks.status <= TRACKED)
    )
    indices, embeddings = measurements.region_indices[rows], tracks.embeddings[rows]
    tracks.template_slots[rows, 1] = outputs.template_slots[indices]
    embeddings += (outputs.predictions.embeddings[indices] - embeddings) * EMBEDDING_UPDATE_RATE
    tracks.embeddings[rows] = normalize_embeddings(embeddings)


def _insert_new_targets(
    tracks: TrackTable, frame: PreparedFrame, new_targets: NewTargets, outputs: QueryOutputs
) -> TrackTable:
    """Overwrite the rows of existing ids in `tracks`, and append the other targets."""
    new_tracks, query_indices = new_targets.tracks.copy(), new_targets.query_indices
    new_tracks.template_slots = outputs.template_slots[query_indices, None]
    new_tracks.embeddings = outputs.predictions.embeddings[query_indices]
    new_tracks.ids, new_tracks.is_caller_defined = frame.new_ids, 1
    new_tracks.keys = np.arange(len(new_tracks)) + frame.job.state.next_key
    if (class_ids := frame.job.request.new_class_ids) is not None:
        new_tracks.class_ids = class_ids
    frame_size = np.array(frame.frame_buffer.size, np.float32)
    inside_fractions = compute_inside_fractions(new_tracks.boxes, frame_size).min(1)
    new_tracks.variance[inside_fractions < TRUNCATED_INSIDE_FRACTION] = TRUNCATED_BOX_VARIANCE
    confirmed_rows = np.flatnonzero(tracks.status != TENTATIVE)
    indices = find_rows(new_tracks.ids, tracks.ids[confirmed_rows])
    tracks[confirmed_rows[indices[indices >= 0]]] = new_tracks[indices >= 0]
    return TrackTable.concatenate([tracks, new_tracks[indices < 0]])
