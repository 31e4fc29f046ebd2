"""The whole-frame model behind worker processes."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from siamfast_model import Tracker
from siamfast_model.runtime.ipc import server
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene
from tests.model.fpn_models import create_sample_frame, create_tiny_engine, execute_samples
from tests.model.test_runner_ipc import create_clients
from tests.server.harness import InstrumentedEngine, RunningServer, assert_same_targets

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def test_a_batch_larger_than_the_shared_memory_equals_a_local_run(monkeypatch):
    monkeypatch.setattr(server, "SHARED_MEMORY_BYTES", 1)
    engine = create_tiny_engine()
    _, [client] = create_clients(engine, 1)
    sizes = [(1280, 720), (320, 240), (640, 480), (100, 90), (320, 240)]
    samples = [create_sample_frame(*size, index + 1, index) for index, size in enumerate(sizes)]
    actual, expected = (execute_samples(item.runner, samples) for item in (client, engine))
    np.testing.assert_allclose(np.concatenate(actual), np.concatenate(expected), atol=2e-3)


def test_pending_frames_of_several_clients_share_one_call(monkeypatch):
    engine, steps_allowed, frame_counts = create_tiny_engine(), threading.Event(), []
    samples = [[create_sample_frame(160, 120, index + 1, index)] for index in range(4)]
    expected_tables = [execute_samples(engine.runner, batch) for batch in samples]
    engine.runner.steps_in_flight, execute_frames = 1, engine.runner.execute_frames
    runner_server, clients = create_clients(engine, len(samples))
    runners = [client.runner for client in clients]
    for runner in runners:
        runner.template_pool.reserve_capacity(256)

    def wait_and_execute(frames, queries, slots):
        frame_counts.append(len(frames))
        assert steps_allowed.wait(60)
        return execute_frames(frames, queries, slots)

    monkeypatch.setattr(engine.runner, "execute_frames", wait_and_execute)
    with ThreadPoolExecutor(len(clients)) as threads:
        first_future = threads.submit(execute_samples, runners[0], samples[0])
        wait_until(lambda: frame_counts, "the first step")
        other_tables = threads.map(execute_samples, runners[1:], samples[1:])
        wait_until(lambda: len(runner_server._selector.select(0)) == 3, "the other steps")
        steps_allowed.set()
    assert frame_counts[0] == 1 and frame_counts[1] >= 3
    for actual, expected in zip(
        [first_future.result(), *other_tables], expected_tables, strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_a_server_with_workers_tracks_like_a_local_tracker():
    engine = create_tiny_engine()
    running_server = RunningServer(InstrumentedEngine(engine), workers=2)
    try:
        scenes = [Scene(320, 240, 3, seed=1), Scene(400, 300, 2, seed=2)]
        sessions = [running_server.open_session() for _ in scenes]
        for session, scene in zip(sessions, scenes, strict=True):
            tracker = Tracker(engine=engine)
            for target in (session, tracker):
                target.init_targets(scene.render_frame(0), scene.get_boxes(0))
            for image in map(scene.render_frame, range(1, 4)):
                assert_same_targets(session.track(image), tracker.track(image))
    finally:
        running_server.close()
