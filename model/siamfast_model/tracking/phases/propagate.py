"""Advances the tracks that detections started to the current frame, and inserts them."""

from collections.abc import Iterator, Sequence
from functools import reduce

from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.frames import FrameBuffer
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.association.creation import (
    PendingAssociation,
    assign_ids,
    get_detection_ids,
    insert_delayed_tracks,
)
from siamfast_model.tracking.job import MAX_PROPAGATION_STEPS
from siamfast_model.tracking.motion.camera import CameraMotion, compose_matrices
from siamfast_model.tracking.phases.plan import plan_track_search
from siamfast_model.tracking.phases.predict import FrameTransition, predict_tracks
from siamfast_model.tracking.phases.update import SessionUpdate, update_tracks
from siamfast_model.tracking.queries import QueryExecutor
from siamfast_model.tracking.state.history import History


def propagate_delayed_tracks(
    sessions: Sequence[SessionUpdate],
    executor: QueryExecutor,
    config: ArchitectureConfig,
    settings: TrackingSettings,
) -> list[SessionUpdate]:
    """Each propagation step is one runner call for all sessions."""
    delayed_tracks, schedules = {}, {}
    for index, session in enumerate(sessions):
        if association := session.association:
            delayed_tracks[index] = association.delayed_tracks
            schedules[index] = _schedule_steps(association, session.history)
    while steps := {index: step for index in schedules if (step := next(schedules[index], None))}:
        transitions = [FrameTransition(delayed_tracks[index], *steps[index]) for index in steps]
        predicted = predict_tracks(transitions, settings)
        search = plan_track_search(predicted, config, settings)
        frames = [transition.frame for transition in transitions]
        outputs = executor.execute_queries(frames, search.queries if search else None)
        tracks = update_tracks(predicted, search, outputs, settings)
        for index, rows in zip(steps, predicted.transition_rows, strict=True):
            delayed_tracks[index] = tracks[rows]
    return [
        _complete_association(session, session.association, delayed_tracks[index])
        if session.association
        else session
        for index, session in enumerate(sessions)
    ]


def _schedule_steps(
    association: PendingAssociation, history: History
) -> Iterator[tuple[FrameBuffer, CameraMotion, float]]:
    """Yield the frame, camera motion and elapsed time of evenly spaced steps."""
    delay = association.source.delay
    step_count = min(MAX_PROPAGATION_STEPS, delay) if len(association.delayed_tracks) else 0
    frames, start = history[-1 - delay :], 0
    for step in range(1, step_count + 1):
        end = step * delay // step_count
        matrices = [frame.camera_matrix for frame in frames[start + 1 : end + 1]]
        image = association.source.current_frame if end == delay else frames[end].image
        assert image is not None
        elapsed = frames[end].time - frames[start].time
        yield image, CameraMotion(reduce(compose_matrices, matrices)), elapsed
        start = end


def _complete_association(
    session: SessionUpdate, association: PendingAssociation, propagated: TrackTable
) -> SessionUpdate:
    tracks, history = insert_delayed_tracks(
        session.tracks, session.history, association, propagated
    )
    tracks, next_id = assign_ids(tracks, session.next_id)
    return session._replace(
        tracks=tracks,
        history=history,
        next_id=next_id,
        association=None,
        detection_ids=get_detection_ids(tracks, association.detection_keys),
    )
