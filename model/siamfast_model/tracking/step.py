"""One tracking step for a batch of sessions."""

import time
from collections import defaultdict
from collections.abc import Sequence

from siamfast_core.errors import SiamFastError
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.settings import TrackingSettings
from siamfast_model.tracking.job import Job, Outcome
from siamfast_model.tracking.phases.associate import associate_detections
from siamfast_model.tracking.phases.plan import plan_queries
from siamfast_model.tracking.phases.predict import predict_tracks
from siamfast_model.tracking.phases.prepare import PreparedFrame, prepare_frames
from siamfast_model.tracking.phases.propagate import propagate_delayed_tracks
from siamfast_model.tracking.phases.result import build_result
from siamfast_model.tracking.phases.update import split_sessions, update_tracks
from siamfast_model.tracking.queries import QueryExecutor


class StageTimer:
    """Adds the wall time of consecutive stages to `stage_seconds`."""

    def __init__(self, stage_seconds: defaultdict[str, float]) -> None:
        self._stage_seconds, self._start_time = stage_seconds, time.perf_counter()

    def end_stage(self, stage: str) -> None:
        now = time.perf_counter()
        self._stage_seconds[stage] += now - self._start_time
        self._start_time = now


def run_step(
    runner: ModelRunner, settings: TrackingSettings, jobs: Sequence[Job], timer: StageTimer
) -> list[Outcome | SiamFastError]:
    """Return each job's outcome, or the error with which it was rejected."""
    prepared = prepare_frames(jobs, runner.executor)
    frames = [frame for frame in prepared if isinstance(frame, PreparedFrame)]
    timer.end_stage("camera")

    predicted = predict_tracks([frame.transition for frame in frames if frame.transition], settings)
    plan = plan_queries(frames, predicted, runner.config, settings)
    timer.end_stage("plan")

    # On exit, the executor frees the new template slots that no returned state has retained.
    with QueryExecutor(runner) as executor:
        outputs = executor.execute_queries(plan.frames, plan.queries)
        tracks = update_tracks(predicted, plan.search, outputs, settings)
        timer.end_stage("search")

        sessions = split_sessions(plan, tracks, outputs)
        sessions = [associate_detections(session, outputs, settings) for session in sessions]
        sessions = propagate_delayed_tracks(sessions, executor, runner.config, settings)
        outcomes = iter([build_result(item, runner.template_pool, settings) for item in sessions])
    timer.end_stage("life_cycle")
    return [next(outcomes) if isinstance(item, PreparedFrame) else item for item in prepared]
