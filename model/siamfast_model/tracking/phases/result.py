"""Removes retired tracks, and builds a session's next state and its result."""

import numpy as np

from siamfast_core.checks import clip_boxes
from siamfast_core.types import NO_TARGET, Ids, TargetState, TrackResult, create_empty_ids
from siamfast_model.runtime.template_pool import TemplatePool
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.boxes import confine_to_frame, to_corners
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.job import Outcome
from siamfast_model.tracking.management.detection_counts import is_reported_as_tracked
from siamfast_model.tracking.motion.camera import compose_matrices
from siamfast_model.tracking.phases.update import SessionUpdate
from siamfast_model.tracking.state.session import SessionState
from siamfast_model.tracking.state.status import DEPARTED, RETIRED, TENTATIVE

_TARGET_STATES = np.array([TargetState.LOST, TargetState.TRACKED], np.uint8)


def build_result(session: SessionUpdate, pool: TemplatePool, settings: TrackingSettings) -> Outcome:
    frame, tracks, removed_ids = session.plan.frame, session.tracks, create_empty_ids()
    if (is_retired := tracks.status == RETIRED).any():
        has_id = (tracks.is_caller_defined > 0) | (tracks.ids != 0)
        removed_ids, tracks = tracks.ids[is_retired & has_id], tracks[~is_retired]
    state = _build_state(session, tracks, pool)

    is_detector_active = False
    if state.detector_timing:
        tracks = tracks[tracks.status != TENTATIVE]
        is_detector_active = state.detector_timing.is_active(state.clock.now)
    size = state.frame_size or (0, 0)
    corners = to_corners(confine_to_frame(tracks.boxes, np.array(size, np.float32)))
    is_tracked = is_reported_as_tracked(tracks, is_detector_active, settings.detections)
    result = TrackResult(
        frame.frame_id,
        tracks.ids.copy(),
        clip_boxes(corners, *size),
        tracks.scores.copy(),
        _TARGET_STATES.take(is_tracked),
        tracks.class_ids.copy(),
        removed_ids,
        detections_error=session.plan.detections_error,
        timestamp_s=frame.job.request.timestamp_s,
        detection_ids=_get_detection_ids(session),
    )
    return Outcome(state, result, frame.new_ids)


def _build_state(session: SessionUpdate, tracks: TrackTable, pool: TemplatePool) -> SessionState:
    frame, history = session.plan.frame, session.history
    previous, resolutions = frame.job.state, frame.resolutions
    next_frame_id, camera_matrix = previous.next_frame_id, previous.untracked_camera_matrix
    if frame.transition:
        next_frame_id, camera_matrix = frame.frame_id + 1, None
        is_in_frame = tracks.status < DEPARTED
        keys, boxes = tracks.keys[is_in_frame], tracks.boxes[is_in_frame]
        history = (*history[:-1], history[-1]._replace(keys=keys, boxes=boxes))
    elif resolutions and (camera_matrix is not None or not frame.camera.is_frozen):
        camera_matrix = compose_matrices(camera_matrix, frame.camera.matrix)
    return SessionState(
        options=previous.options,
        tracks=tracks,
        lease=pool.retain_slots(tracks.template_slots),
        next_id=session.next_id,
        next_key=session.next_key,
        next_frame_id=next_frame_id,
        clock=frame.clock,
        frame_size=resolutions.gray_thumbnail.size if resolutions else previous.frame_size,
        reference_image=resolutions.gray_thumbnail if resolutions else previous.reference_image,
        untracked_camera_matrix=camera_matrix,
        frozen_time=frame.frozen_time,
        history=history,
        detector_timing=session.detector_timing,
    )


def _get_detection_ids(session: SessionUpdate) -> Ids:
    if session.detection_ids is not None:
        return session.detection_ids
    detections = session.plan.frame.job.request.detections
    return create_empty_ids() if detections is None else np.full(len(detections.scores), NO_TARGET)
