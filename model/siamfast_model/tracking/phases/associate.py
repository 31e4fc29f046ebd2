"""Matches a session's detections to its tracks, corrects those, and creates tracks for the rest."""

import numpy as np

from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.boxes import clip_to_frame
from siamfast_model.structures.tracks import NO_ROW, TrackTable
from siamfast_model.tracking.association.correction import (
    compute_corrections,
    correct_history,
    correct_tracks,
)
from siamfast_model.tracking.association.creation import (
    NO_KEY,
    PendingAssociation,
    select_new_detections,
)
from siamfast_model.tracking.association.matching import match_detections
from siamfast_model.tracking.management.detection_counts import record_hits, record_misses
from siamfast_model.tracking.motion import kalman
from siamfast_model.tracking.phases.update import SessionUpdate
from siamfast_model.tracking.queries import QueryOutputs
from siamfast_model.tracking.state.history import MAX_HIGH_RESOLUTION_FRAMES
from siamfast_model.tracking.state.session import DetectorTiming
from siamfast_model.tracking.state.status import TENTATIVE

HIGH_RESOLUTION_MARGIN_FRAMES = 4
"""High-resolution copies are retained for this many frames beyond the detections' delay."""


def associate_detections(
    session: SessionUpdate, outputs: QueryOutputs, settings: TrackingSettings
) -> SessionUpdate:
    """New and restarted tracks are left in the detections' frame, in the result's `association`."""
    if session.plan.detections is None:
        return session
    source, query_indices, shares_region = session.plan.detections
    detections, options, tracks = source.detections, source.options, session.tracks.copy()
    now, timing = session.plan.frame.clock.now, session.detector_timing
    interval = now - timing.last_time if timing else 0.0

    candidates = kalman.create_tracks(detections.boxes, settings.motion)
    has_template = query_indices != NO_ROW
    query_indices = query_indices[has_template]
    candidates.embeddings[has_template] = outputs.predictions.embeddings[query_indices]
    candidates.template_slots[has_template] = outputs.template_slots[query_indices, None]
    # A track that starts in a past frame needs a template from that frame.
    can_start_track = has_template & ~(shares_region & source.is_late)
    is_confident = detections.scores >= options.new_target_score

    rows, boxes = source.find_eligible_tracks(tracks)
    boxes = clip_to_frame(boxes, source.frame_size)
    indices, columns, ious = match_detections(
        tracks[rows], boxes, detections, candidates.embeddings, options, settings.detections
    )
    matched_rows, matched_boxes = rows[indices], detections.boxes[columns]
    matched = tracks[matched_rows]
    is_unreliable = (matched.time_since_update > 0) | (ious < options.match_iou)
    corrections = compute_corrections(
        boxes[indices], matched_boxes, ious, is_unreliable, interval, settings.detections
    )
    correct_tracks(matched, candidates[columns], corrections, has_template[columns], ious, source)
    record_hits(matched, detections.class_ids[columns], is_confident[columns])
    tracks[matched_rows] = matched

    # A late detector run cannot have missed a track that was created after its frame.
    is_missed = np.ones(len(tracks), bool)
    if source.is_late:
        is_missed = np.isin(tracks.keys, source.past_frame.keys)
    is_missed[matched_rows] = False
    missed_rows = np.flatnonzero(is_missed)
    record_misses(tracks, missed_rows, matched_rows, interval, options, settings.detections)

    # An unreliable trajectory is not corrected, but restarted from its detection.
    is_restarted = is_unreliable & can_start_track[columns]
    restarted = matched[is_restarted]
    restarted.boxes, restarted.variance = matched_boxes[is_restarted], kalman.INITIAL_VARIANCE
    new_columns, is_confirmed = select_new_detections(
        source, tracks, columns, can_start_track, is_confident
    )
    created = candidates[new_columns]
    detection_keys = np.full(source.input_count, NO_KEY)
    detection_keys[detections.input_indices[columns]] = matched.keys
    if created_count := len(created):
        created.keys, created.status = np.arange(created_count) + session.next_key, TENTATIVE
        record_hits(created, detections.class_ids[new_columns], is_confirmed)
        detection_keys[detections.input_indices[new_columns]] = created.keys

    frame_count = timing.high_resolution_frame_count if timing else 0
    if source.is_late:
        required_count = source.delay + HIGH_RESOLUTION_MARGIN_FRAMES
        frame_count = max(frame_count, min(required_count, MAX_HIGH_RESOLUTION_FRAMES))
    delayed_tracks = TrackTable.concatenate([restarted, created])
    return SessionUpdate(
        session.plan,
        tracks,
        correct_history(session.history, source.delay, matched.keys, corrections),
        session.next_id,
        session.next_key + created_count,
        DetectorTiming(now, interval, frame_count),
        PendingAssociation(source, delayed_tracks, matched_rows[is_restarted], detection_keys),
    )
