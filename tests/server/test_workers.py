"""A server with worker processes behaves like a single-process server."""

import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from siamfast_client import Client, Detections, InvalidInput, Overloaded, Unavailable
from siamfast_core.wire import MAX_IN_FLIGHT_REQUESTS
from siamfast_server.resources.budget import BASE_BYTES, WORKER_BYTES
from siamfast_testing.polling import wait_until
from siamfast_testing.server_process import ServerProcess
from tests.client import test_session, test_track_stream, test_track_video
from tests.server import test_requests, test_sessions
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    RunningServer,
    assert_same_targets,
    create_new_targets,
    create_raw_image,
    create_reference_tracker,
    expect_rpc_error,
    get_real_engine,
    pb,
    run_on_loop,
)
from tests.video_files import SCENE as VIDEO_SCENE
from tests.video_files import encode_video

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
GIB = 2**30
MAX_SESSIONS, MAX_TARGETS = 6, 100


@pytest.fixture(scope="module")
def shared_server():
    limits = {"max_sessions": MAX_SESSIONS, "max_total_targets": MAX_TARGETS, "reattach_s": 60}
    running_server = RunningServer(workers=2, worker_timeout_s=60, **limits)
    yield running_server
    running_server.close()


@pytest.fixture
def server(shared_server):
    """Workers take seconds to start, so the tests share them, and each must release everything."""
    yield shared_server
    shared_server.disconnect()

    def is_empty():
        run_on_loop(shared_server.server.backend._evict_sessions()).result()
        return not any(get_worker_loads(shared_server)) and not shared_server.get_metric("sessions")

    wait_until(is_empty, "the sessions to end", 30)
    shared_server.wait_until_empty()


def get_worker_loads(server):
    return [supervisor.proxy.load for supervisor in server.server.backend._supervisors]


@pytest.mark.parametrize(
    "single_process_test",
    [
        test_sessions.test_a_session_from_init_targets_outlives_its_streams,
        test_sessions.test_a_session_from_a_stream_ends_with_it,
        test_sessions.test_half_closed_stream_gets_every_response,
        test_sessions.test_rejected_init_targets_creates_no_session,
        test_sessions.test_closing_a_session_ends_its_stream,
        test_sessions.test_request_is_atomic,
        test_requests.test_invalid_request_is_rejected_in_band_and_changes_nothing,
        test_requests.test_malformed_message_ends_only_its_stream,
        test_session.test_targets_persist_from_raw_1080p_to_4k_with_default_limits,
        test_session.test_late_detections_apply_and_expired_ones_do_not_reject_the_frame,
        test_session.test_a_session_that_is_taken_over_is_lost,
        test_track_stream.test_edits_apply_in_call_order_while_frames_are_in_flight,
    ],
    ids=lambda single_process_test: single_process_test.__name__,
)
def test_single_process_test_passes_with_workers(server, single_process_test):
    single_process_test(server)


def test_video_is_decoded_in_the_workers(server, tmp_path):
    clip = encode_video(tmp_path / "a.mp4", VIDEO_SCENE.render_frames(test_track_video.FRAME_COUNT))
    test_track_video.assert_tracks_scene(
        list(server.open_session().track_video(clip, VIDEO_SCENE.get_boxes(0)))
    )


def test_streams_of_one_connection_are_balanced_and_equal_in_process_results(server):
    client, tracked = server.create_client(), server.get_metric("frames_total", outcome="tracked")
    sessions = [client.session() for _ in range(MAX_SESSIONS)]
    assert get_worker_loads(server) == [3, 3]

    def track_scene(tracker_or_session, first):
        tracker_or_session.init_targets(SCENE.render_frame(first), SCENE.get_boxes(first))
        return list(
            tracker_or_session.track_stream(
                SCENE.render_frame(first + frame) for frame in range(12)
            )
        )

    with ThreadPoolExecutor(len(sessions)) as threads:
        server_results = list(threads.map(track_scene, sessions, range(len(sessions))))
    for first, results in enumerate(server_results):
        for result, expected in zip(
            results, track_scene(create_reference_tracker(), first), strict=True
        ):
            assert_same_targets(result, expected)
    assert server.get_metric("frames_total", outcome="tracked") == tracked + 12 * len(sessions)
    assert (server.get_metric("sessions"), server.get_metric("targets")) == (6, 12)


def test_calls_are_routed_to_their_session_and_ids_are_unique(server):
    names = [f"door-{index}" for index in range(4)]

    def create_session(name):
        try:
            return test_sessions.init_targets(
                server.create_stub(), new_session={"session_id": name}
            ).session_id
        except Exception as error:
            return error.code().name

    with ThreadPoolExecutor(12) as threads:
        assert sorted(threads.map(create_session, names * 3)) == ["ALREADY_EXISTS"] * 8 + names
    for name in reversed(names):
        assert list(
            server.open_stream()
            .send_and_receive(session_id=name, image=create_raw_image(IMAGE))
            .targets.ids
        ) == [1, 2]
        server.create_stub().CloseSession(pb.CloseSessionRequest(session_id=name))
        with expect_rpc_error("NOT_FOUND"):
            server.open_stream().send_and_receive(session_id=name)


def test_limits_apply_across_workers(server):
    sessions = [server.open_session() for _ in range(MAX_SESSIONS)]
    with pytest.raises(Overloaded, match="--max-sessions"):
        server.open_session()
    sessions[0].init_targets(IMAGE, [BOXES[0]] * (MAX_TARGETS - 1))
    for session in sessions[1:]:
        with pytest.raises(Overloaded, match="--max-total-targets"):
            session.init_targets(IMAGE, BOXES)
    detections = Detections(BOXES, [0.9, 0.9])
    with ThreadPoolExecutor(5) as threads:
        assert (
            sum(threads.map(lambda session: len(session.track(IMAGE, detections)), sessions[1:]))
            == 1
        )


def test_detached_session_is_resumed_or_evicted_on_any_worker(server):
    disconnected = server.open_session_stream(session_id="door", resumable=True)
    others = [server.open_session_stream() for _ in range(MAX_SESSIONS - 1)]
    last = disconnected.send_and_receive(
        image=create_raw_image(IMAGE), add_targets=create_new_targets()
    )
    disconnected.close()
    server.wait_for_metric("streams", MAX_SESSIONS - 1)
    resumed = server.open_stream()
    response = resumed.send_and_receive(
        session_id="door", resume_after=last.sequence, image=create_raw_image(IMAGE)
    )
    assert (response.frame_id, list(response.targets.ids)) == (1, [1, 2])
    # Two streams of the other worker also disconnect, so it gets the next session.
    for stream in (others[0], others[2], resumed):
        stream.close()
    server.wait_for_metric("sessions", MAX_SESSIONS - 2)
    for _ in range(3):
        server.open_session_stream()
    with expect_rpc_error("NOT_FOUND"):
        server.open_stream().send_and_receive(session_id="door")


def test_non_reading_client_gets_backpressure(server):
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    non_reading_stream, before = (
        server.open_stream(options=options),
        server.get_metric("frames_total", outcome="tracked"),
    )
    non_reading_stream.send(
        new_session={},
        image=create_raw_image(IMAGE),
        add_targets=create_new_targets([BOXES[0]] * MAX_TARGETS),
    )
    for _ in range(10 * MAX_IN_FLIGHT_REQUESTS):
        non_reading_stream.send()
    for _ in range(20):
        non_reading_stream.send(image=create_raw_image(SMALL_IMAGE))
    other = server.open_session_stream()
    assert [
        other.send_and_receive(image=create_raw_image(SMALL_IMAGE)).frame_id for _ in range(200)
    ] == list(range(200))
    assert server.get_metric("frames_total", outcome="tracked") == before + 201
    assert [non_reading_stream.receive().sequence for _ in range(660)] == list(range(1, 661))


@pytest.mark.parametrize(
    ("exception_type", "error"), [(MemoryError, Overloaded), (RuntimeError, Unavailable)]
)
def test_device_error_fails_only_one_frame(server, monkeypatch, exception_type, error):
    def raise_error(*_):
        raise exception_type("injected")

    session = server.open_session(resume=False)
    session.init_targets(IMAGE, BOXES)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(get_real_engine().runner, "execute_tiles", raise_error)
        session.track(IMAGE)
    assert session.track(IMAGE).ids.tolist() == [1, 2]


def test_session_resumes_and_workers_exit_after_sigterm_or_sigkill():
    tracker = create_reference_tracker()
    with ServerProcess(["--workers", "2"]) as replica, Client(replica.address) as client:
        session = client.session()
        for tracker_or_session in (session, tracker):
            tracker_or_session.init_targets(IMAGE, BOXES)
        for frame, (signaled, signal_number, exit_code) in enumerate(
            [
                (slice(3), signal.SIGTERM, 0),
                (slice(1), signal.SIGKILL, -9),
                (slice(1), signal.SIGINT, 0),
            ]
        ):
            if frame:
                replica.start()
            image = SCENE.render_frame(frame)
            assert_same_targets(session.track(image), tracker.track(image))
            main = psutil.Process(replica.process.pid)
            processes = [main, *main.children()]
            assert len(processes) == 3
            for process in processes[signaled]:
                process.send_signal(signal_number)
            assert replica.process.wait(60) == exit_code
            wait_until(lambda: not any(map(is_alive, processes)), "the workers to end")  # noqa: B023
            assert len(replica.read_events()) == len(replica.read_log().splitlines())


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_large_reads_wait_while_every_worker_has_a_backlog(server):
    streams = [server.open_session_stream() for _ in range(2)]
    large_image, supervisors = (
        create_raw_image(np.tile(IMAGE, (16, 16, 1))),
        server.server.backend._supervisors,
    )
    for stream in streams:
        stream.send_and_receive(image=large_image)
    for supervisor in supervisors:
        supervisor.process.send_signal(signal.SIGSTOP)
    try:
        for stream in streams:
            stream.send(image=large_image)
        drained = [supervisor.proxy.channel.drained for supervisor in supervisors]
        wait_until(lambda: not any(event.is_set() for event in drained), "a backlog")
        pending_stream = server.open_stream()
        pending_stream.send(new_session={})
        assert server.is_healthy()
        time.sleep(0.2)
        assert sum(get_worker_loads(server)) == len(streams)
    finally:
        for supervisor in supervisors:
            supervisor.process.send_signal(signal.SIGCONT)
    assert [stream.receive().frame_id for stream in streams] == [1, 1]
    assert pending_stream.receive().session_id


def test_a_hung_device_is_fatal(serve, monkeypatch):
    server, release = serve(workers=2, step_timeout_s=0.5), threading.Event()
    monkeypatch.setattr(get_real_engine().runner, "execute_tiles", lambda *_: release.wait())
    try:
        server.open_session_stream().send(
            image=create_raw_image(IMAGE), add_targets=create_new_targets()
        )
        assert "--step-timeout-s" in server.watchdog.result(60)
    finally:
        release.set()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_int8_processes_load_no_torch_and_are_within_their_memory_estimates(worker_count):
    flags = ["--device", "cpu", "--workers", str(worker_count)]
    environment = {**os.environ, "OMP_NUM_THREADS": "2"}
    with (
        ServerProcess(flags, environment=environment) as replica,
        Client(replica.address) as client,
    ):
        session = client.session()
        session.init_targets(IMAGE, BOXES)
        session.track(IMAGE)
        main = psutil.Process(replica.process.pid)
        for process in [main, *main.children()]:
            estimates = BASE_BYTES if process is main else WORKER_BYTES
            assert not any("libtorch" in mapping.path for mapping in process.memory_maps())
            assert process.memory_info().rss < estimates["cpu"]


def test_workers_over_the_memory_limit_are_rejected(serve):
    with pytest.raises(InvalidInput, match=r"--max-memory-bytes.*4 workers"):
        serve(workers=4, max_memory_bytes=GIB)
