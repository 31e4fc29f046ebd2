"""Time the engine alone. Each step tracks one frame of every stream, with no rate limit."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.measurements import (
    MEGABYTE,
    PeakMemorySampler,
    compute_latency_percentiles,
)
from siamfast_cli.benchmarking.workload import WARM_UP_FRAMES, Case, Clip, cycle_ping_pong
from siamfast_cli.report import Row
from siamfast_core.errors import SiamFastError
from siamfast_core.types import TargetState, TrackResult
from siamfast_model import Engine, Job, Request

MIN_STEPS = 3


class LockstepSessions:
    """Sessions that play one clip in lockstep."""

    def __init__(self, engine: Engine, clip: Clip, count: int) -> None:
        self._engine = engine
        self._images = cycle_ping_pong(clip.frames)
        add_request = Request.from_new_targets(clip.boxes)
        self._run_step(
            [Job(engine.create_session(), add_request, clip.frames[0]) for _ in range(count)]
        )

    def track_next_frame(self) -> list[TrackResult]:
        image = next(self._images)
        return self._run_step([Job(state, Request(track=True), image) for state in self._states])

    def _run_step(self, jobs: list[Job]) -> list[TrackResult]:
        outcomes = []
        for outcome in self._engine.step(jobs):
            if isinstance(outcome, SiamFastError):
                raise outcome
            outcomes.append(outcome)
        self._states = [outcome.state for outcome in outcomes]
        return [outcome.result for outcome in outcomes]


def _measure_in_process(case: Case, model: ModelChoice, seconds: float) -> Row:
    clip, engine = case.load_clip(), model.load()
    engine.warm_up(case.targets * case.streams)
    streams = LockstepSessions(engine, clip, case.streams)
    for _ in range(WARM_UP_FRAMES):
        streams.track_next_frame()
    stages_before = dict(engine.stage_seconds)
    step_durations_s: list[float] = []
    with PeakMemorySampler() as memory:
        deadline = time.perf_counter() + seconds
        while (start_time := time.perf_counter()) < deadline or len(step_durations_s) < MIN_STEPS:
            results = streams.track_next_frame()
            step_durations_s.append(time.perf_counter() - start_time)
    frame_count = len(step_durations_s) * case.streams
    return {
        "path": "engine",
        **case.describe(),
        "device": f"{engine.info.device} {engine.info.precision}",
        "frames": frame_count,
        "fps": frame_count / sum(step_durations_s),
        **compute_latency_percentiles(step_durations_s),
        "tracked_percent": 100 * float(np.mean(results[0].states == TargetState.TRACKED)),
        "memory_mb": (memory.peak_bytes - sum(image.nbytes for image in clip.frames)) / MEGABYTE,
        "device_mb": engine.get_device_memory_bytes() / MEGABYTE or None,
        "stage_ms": {
            stage: 1000 * (total - stages_before.get(stage, 0)) / frame_count
            for stage, total in engine.stage_seconds.items()
        },
    }


def measure_engine(case: Case, model: ModelChoice, seconds: float) -> Row:
    """Measure `case` in a new process, so that earlier cases do not affect its memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        return executor.submit(_measure_in_process, case, model, seconds).result()
