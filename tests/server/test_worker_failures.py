"""A worker that exits or hangs is replaced, and only its own sessions have to resume."""

import gc
import signal
import sys

import numpy as np
import pytest

from siamfast_client import SiamFastError
from siamfast_testing.polling import wait_until
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    assert_same_targets,
    create_raw_image,
    create_reference_tracker,
    get_real_engine,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")


def get_supervisors(server):
    return server.server.backend._supervisors


def wait_for_replacement(supervisor, process):
    wait_until(lambda: supervisor.process is not process and supervisor.is_responsive, "a worker")
    assert process.returncode == -signal.SIGKILL


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_sessions_of_a_failed_worker_resume_at_the_session_limit(serve, signal_number):
    server, tracker = serve(workers=2, max_sessions=2), create_reference_tracker()
    # The second session cannot resume, so it would fail if its stream were interrupted.
    sessions = [server.open_session(), server.open_session(resume=False)]
    supervisor = get_supervisors(server)[0]
    for tracker_or_session in (tracker, *sessions):
        tracker_or_session.init_targets(IMAGE, BOXES)

    def track_frames(frames):
        for image in map(SCENE.render_frame, frames):
            expected = tracker.track(image)
            for session in sessions:
                assert_same_targets(session.track(image), expected)

    track_frames(range(3))
    assert server.get_metric("frames_total", outcome="tracked") == 6
    process = supervisor.process
    process.send_signal(signal_number)
    track_frames(range(3, 6))
    wait_for_replacement(supervisor, process)
    assert server.get_metric("frames_total", outcome="tracked") >= 12
    metrics = [server.get_metric(name) for name in ("worker_failures_total", "sessions", "targets")]
    assert metrics == [1, 2, 2 * len(BOXES)]
    assert not server.watchdog.done()


def test_a_hung_worker_with_a_backlog_delays_no_other_session(serve):
    server = serve(workers=2, worker_timeout_s=600)
    blocked, other = (server.open_session_stream() for _ in range(2))
    large_image, supervisor = (
        create_raw_image(np.tile(IMAGE, (16, 16, 1))),
        get_supervisors(server)[0],
    )
    for stream in (blocked, other):
        stream.send_and_receive(image=large_image)
    supervisor.process.send_signal(signal.SIGSTOP)
    blocked.send(image=large_image)
    wait_until(lambda: not supervisor.proxy.channel.drained.is_set(), "a backlog")
    assert [other.send_and_receive(image=large_image).frame_id for _ in range(3)] == [1, 2, 3]
    for _ in range(3):
        assert server.open_session_stream().send_and_receive(image=large_image).frame_id == 0
    assert server.get_metric("sessions") == 5


def test_all_workers_are_replaced_at_once_and_their_templates_are_freed(serve):
    server, pool = serve(workers=2), get_real_engine().runner.template_pool
    sessions = [server.open_session(resume=False) for _ in range(2)]
    for session in sessions:
        session.init_targets(IMAGE, BOXES)
    gc.collect()
    lease_count = len(pool._leases)
    processes = [supervisor.process for supervisor in get_supervisors(server)]
    for process in processes:
        process.kill()
    for session in sessions:
        with pytest.raises(SiamFastError):
            session.track(IMAGE)
    for supervisor, process in zip(get_supervisors(server), processes, strict=True):
        wait_for_replacement(supervisor, process)
    for session in [server.open_session() for _ in range(2)]:
        session.init_targets(IMAGE, BOXES)
        assert session.track(IMAGE).ids.tolist() == [1, 2]
    gc.collect()
    assert len(pool._leases) <= lease_count


def test_a_replacement_that_cannot_start_is_fatal(serve, monkeypatch):
    server = serve(workers=2)
    monkeypatch.setattr(sys, "executable", "false")
    get_supervisors(server)[1].process.kill()
    assert "could not be replaced" in server.watchdog.result(60)
