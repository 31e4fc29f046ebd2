"""Builds the queries of one runner call: track searches, new targets and detections."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from siamfast_core.checks import clip_boxes
from siamfast_core.errors import InvalidInput
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.queries import Priors
from siamfast_model.runtime.template_pool import BLANK_SLOT
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.boxes import from_corners
from siamfast_model.structures.frames import FrameBuffer
from siamfast_model.structures.tracks import Indices, TrackTable, find_rows
from siamfast_model.tracking.association.detections import (
    DetectionQueries,
    locate_detections,
    request_detection_templates,
)
from siamfast_model.tracking.motion import kalman
from siamfast_model.tracking.motion.camera import IDENTITY, compose_matrices
from siamfast_model.tracking.phases.predict import PredictedTracks
from siamfast_model.tracking.phases.prepare import PreparedFrame
from siamfast_model.tracking.queries import QueryBatch, QueryBuilder
from siamfast_model.tracking.reid.reentry import reset_reentry_filters
from siamfast_model.tracking.search import SearchPlan, plan_search
from siamfast_model.tracking.state.history import History, PastFrame, append_frame
from siamfast_model.tracking.state.status import TRACKED

_NO_ROWS = np.empty(0, np.intp)


class TrackSearch(NamedTuple):
    """The predicted tracks in `searched_rows`. Their queries are the first of the batch."""

    tracks: TrackTable
    reentry_indices: Indices
    """The indices in `tracks` whose filters were reset for a re-entry search."""
    plan: SearchPlan
    queries: QueryBatch


class NewTargets(NamedTuple):
    """The targets that a request adds."""

    tracks: TrackTable
    query_indices: Indices


class SessionPlan(NamedTuple):
    frame: PreparedFrame
    rows: slice | None
    """The session's rows among the predicted tracks. None if the request does not track."""
    history: History
    """If the request tracks, it ends with the current frame, which has the predicted boxes."""
    new_targets: NewTargets | None
    detections: DetectionQueries | None
    detections_error: InvalidInput | None


class QueryPlan(NamedTuple):
    frames: list[FrameBuffer]
    queries: QueryBatch | None
    search: TrackSearch | None
    sessions: list[SessionPlan]


def plan_queries(
    frames: Sequence[PreparedFrame],
    predicted: PredictedTracks,
    config: ArchitectureConfig,
    settings: TrackingSettings,
) -> QueryPlan:
    search = plan_track_search(predicted, config, settings)
    builder = QueryBuilder(
        [frame.transition.frame for frame in frames if frame.transition],
        search.queries if search else None,
        predicted.searched_rows,
    )
    transition_rows, sessions = iter(predicted.transition_rows), []
    for frame in frames:
        rows = next(transition_rows) if frame.transition else None
        sessions.append(_plan_session(frame, predicted.tracks, rows, builder, settings))
    return QueryPlan(builder.frames, builder.build_queries(), search, sessions)


def plan_track_search(
    predicted: PredictedTracks, config: ArchitectureConfig, settings: TrackingSettings
) -> TrackSearch | None:
    """Return None if no track needs a search."""
    if not len(rows := predicted.searched_rows):
        return None
    tracks, reentry_indices = predicted.tracks[rows], _NO_ROWS
    if predicted.reentries:
        reentry_indices = np.searchsorted(rows, [reentry.row for reentry in predicted.reentries])
        reentry_boxes = np.array([reentry.box for reentry in predicted.reentries])
        reset_reentry_filters(tracks, reentry_indices, reentry_boxes, settings.motion)

    frame_indices = predicted.transition_indices[rows]
    plan = plan_search(config, tracks, frame_indices, settings.search)
    indices, slots = plan.track_indices, tracks.template_slots
    # A track from another model's snapshot has no template. It gets one from its expected box.
    is_blank = (slots[:, :1] == BLANK_SLOT) & (tracks.status[:, None] <= TRACKED)
    expected_boxes, needs_template = plan.expected_boxes[indices], is_blank[indices]
    priors = Priors(
        expected_boxes,
        plan.position_stds[indices],
        plan.neighbor_boxes[indices],
        expected_boxes.copy(),
        needs_template.astype(np.float32),
        np.where(needs_template, 1, np.float32(settings.update.template_update_rate)),
    )
    queries = QueryBatch(frame_indices[indices], plan.regions, slots[indices], priors)
    return TrackSearch(tracks, reentry_indices, plan, queries)


def _plan_session(
    frame: PreparedFrame,
    predicted_tracks: TrackTable,
    rows: slice | None,
    builder: QueryBuilder,
    settings: TrackingSettings,
) -> SessionPlan:
    job, request = frame.job, frame.job.request
    history, new_targets, detections, error = job.state.history, None, None, None
    if len(request.new_boxes):
        size = frame.frame_buffer.size
        boxes = from_corners(clip_boxes(request.new_boxes, *size))
        new_tracks = kalman.create_tracks(boxes, settings.motion)
        kalman.clamp_boxes(new_tracks, np.array(size, np.float32))
        query_indices = builder.request_templates(frame.frame_buffer, new_tracks.boxes)
        new_targets = NewTargets(new_tracks, query_indices)
    if rows is not None:
        tracks = predicted_tracks[rows]
        history = _extend_history(frame, tracks)
        if request.detections is not None:
            try:
                source = locate_detections(
                    request.detections,
                    history,
                    frame.frame_buffer,
                    job.state.options,
                    job.max_targets,
                )
            except InvalidInput as invalid_input:
                error = invalid_input.with_traceback(None)
            else:
                detections = request_detection_templates(source, tracks, rows.start, builder)
    return SessionPlan(frame, rows, history, new_targets, detections, error)


def _extend_history(frame: PreparedFrame, predicted: TrackTable) -> History:
    """Append the skipped frames, with interpolated boxes and times, and then the current frame."""
    state, skipped, resolutions = frame.job.state, frame.job.skipped_frames, frame.resolutions
    assert resolutions is not None
    history, high_resolution_count = state.history, state.high_resolution_frame_count
    matrix = compose_matrices(state.untracked_camera_matrix, frame.camera.matrix)
    if skipped and history:
        last, step_count = history[-1], len(skipped) + 1
        rows, end_boxes = find_rows(last.keys, predicted.keys), last.boxes.copy()
        end_boxes[rows >= 0] = predicted.boxes[rows[rows >= 0]]
        if last.thumbnail and last.thumbnail.size == resolutions.gray_thumbnail.size:
            matrix = IDENTITY + (matrix - IDENTITY) / step_count
            for step, (frame_id, images) in enumerate(skipped, 1):
                skipped_frame = PastFrame(
                    frame_id,
                    last.time + (frame.clock.now - last.time) * step / step_count,
                    last.keys,
                    last.boxes + (end_boxes - last.boxes) * (step / step_count),
                    matrix,
                    images.thumbnail,
                    images.high_resolution_image,
                )
                history = append_frame(history, skipped_frame, high_resolution_count)
    current_frame = PastFrame(
        frame.frame_id,
        frame.clock.now,
        predicted.keys,
        predicted.boxes,
        matrix,
        resolutions.thumbnail,
        resolutions.high_resolution_image,
    )
    return append_frame(history, current_frame, high_resolution_count)
