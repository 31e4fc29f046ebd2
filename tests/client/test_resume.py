"""A server or connection failure does not change a session's results."""

import socket
import threading
import time
from contextlib import suppress

import numpy as np
import pytest

from siamfast_client import Client, Detections, Frame, SessionLost, TargetState, Unavailable
from siamfast_model import Engine
from siamfast_testing.panning_scene import SESSION_OPTIONS, PanningScene
from siamfast_testing.scenes import Scene
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    InstrumentedEngine,
    assert_same_targets,
    create_reference_tracker,
)

PANNING_SCENE = PanningScene()


def replace_server(serve, old_server, crash=False, **settings):
    if crash:
        old_server.simulate_crash()
    old_server.drain().result(60)
    return serve(listen=old_server.address, **settings)


def track_frame(tracker, frame):
    return tracker.track(frame.image, frame.detections, timestamp_s=frame.timestamp_s)


@pytest.mark.parametrize("crash", [False, True], ids=["drain", "crash"])
def test_restarts_change_nothing_for_lost_targets_under_a_panning_camera(serve, crash):
    server = serve()
    session, tracker, states = (
        server.open_session(options=SESSION_OPTIONS),
        create_reference_tracker(options=SESSION_OPTIONS),
        [],
    )
    for index in range(110):
        if index in (3, 30, 47, 62, 105):
            server = replace_server(serve, server, crash)
        result = track_frame(session, PANNING_SCENE.render_frame(index))
        assert_same_targets(result, track_frame(tracker, PANNING_SCENE.render_frame(index)))
        states.append(result.states[0])
    assert (states[47], states[62], states[105]) == tuple(map(TargetState, (2, 1, 2)))


def test_many_targets_that_were_lost_at_different_times_stay_lost_through_a_crash(serve):
    server = serve()
    session, rng = server.open_session(), np.random.default_rng(0)
    background = Scene(160, 120, 0).render_frame(0)
    for _ in range(12):
        image = background.copy()
        image[40:70, 60:90] = rng.integers(0, 255, (5, 5, 3)).repeat(6, 0).repeat(6, 1)
        session.init_targets(image, [[60, 40, 90, 70]])
        *_, before = session.track_stream([background] * 10)
    replace_server(serve, server, crash=True)
    *_, after = session.track_stream([background] * 3)
    assert before.states.tolist() == after.states.tolist() == [TargetState.LOST] * 12


def test_targets_that_late_detections_started_survive_a_crash(serve):
    server = serve()
    session, tracker = server.open_session(), create_reference_tracker()
    frames = [Frame(image) for image in SCENE.render_frames(62)]
    late_detections = Detections(SCENE.get_boxes(45), [0.9, 0.9], frame_id=45)
    frames[52] = Frame(SCENE.render_frame(52), detections=late_detections)
    for index, frame in enumerate(frames):
        if index == 55:
            replace_server(serve, server, crash=True)
        assert_same_targets(result := track_frame(session, frame), track_frame(tracker, frame))
    assert result.ids.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("crash", "has_target"), [(False, True), (True, True), (True, False)], ids=str
)
def test_late_detections_from_before_a_restart_start_their_targets(serve, crash, has_target):
    server = serve()
    session = server.open_session()
    if has_target:
        session.init_targets(IMAGE, BOXES[0])
    assert len(list(session.track_stream(SCENE.render_frames(64)))) == 64
    replace_server(serve, server, crash)
    result = session.track(
        SCENE.render_frame(64), Detections(SCENE.get_boxes(40), [0.9, 0.9], frame_id=40)
    )
    assert result.detections_error is None and result.detection_ids.tolist() == [1, 2]
    np.testing.assert_allclose(result.boxes, SCENE.get_boxes(64), atol=5)
    oldest = session.track(
        SCENE.render_frame(65), Detections(SCENE.get_boxes(5), [0.9, 0.9], frame_id=5)
    )
    assert oldest.detections_error is None and oldest.ids.tolist() == [1, 2]


def test_targets_keep_ids_and_classes_on_a_server_with_different_weights(serve):
    old_server, other_engine = serve(), InstrumentedEngine(Engine("siammt", "cpu"))
    session = old_server.open_session()
    session.track(IMAGE, Detections(BOXES, [0.9, 0.9], [4, 5]))
    session.remove_targets(session.init_targets(IMAGE, [5, 5, 30, 30]))
    before = session.track(SCENE.render_frame(1))
    replace_server(serve, old_server, engine=other_engine)
    after = session.track(SCENE.render_frame(2))
    assert (after.frame_id, session.server.model_name) == (2, "siammt")
    assert_same_targets(after, before, atol=4)
    assert session.init_targets(IMAGE, BOXES[0]).tolist() == [4]


def test_a_snapshot_too_large_to_send_is_an_error_that_names_the_limit(serve):
    limit = {"max_message_bytes": 2 * SMALL_IMAGE.nbytes}
    old_server = serve(**limit)
    session = old_server.open_session()
    session.init_targets(SMALL_IMAGE, [[5, 5, 30, 30]] * 8)
    replace_server(serve, old_server, **limit)
    with pytest.raises(SessionLost, match="--max-message-bytes"):
        session.track(SMALL_IMAGE)


def test_frames_in_flight_during_a_restart_apply_exactly_once(serve):
    old_server, tracker = serve(drain_timeout_s=0.01), create_reference_tracker()
    session = old_server.open_session()

    def generate_frames():
        yield IMAGE
        old_server.wait_for_metric("frames_total", 1, outcome="tracked")
        with old_server.engine.block_steps():
            yield from [SCENE.render_frame(1), SCENE.render_frame(2)]
            assert old_server.engine.step_blocked.wait(60)
            replace_server(serve, old_server)
        yield SCENE.render_frame(3)

    for backend in (session, tracker):
        backend.init_targets(IMAGE, BOXES)
    results = list(session.track_stream(generate_frames()))
    assert [result.frame_id for result in results] == [0, 1, 2, 3]
    for result, expected_result in zip(
        results, tracker.track_stream(SCENE.render_frames(4)), strict=True
    ):
        assert_same_targets(result, expected_result)


def test_session_retains_all_state_after_a_timeout(server):
    session, tracker = server.create_client(timeout_s=1).session(), create_reference_tracker()
    for backend in (session, tracker):
        list(backend.track_stream(SCENE.render_frames(6)))
    first_id = session.id
    with server.engine.block_steps(), pytest.raises(Unavailable, match="within 1 s"):
        session.init_targets(IMAGE, BOXES)
    # Only the original server-side session has the pixels of frame 2.
    late_detections = Detections(SCENE.get_boxes(2), [0.9, 0.9], frame_id=2)
    result = session.track(SCENE.render_frame(6), late_detections)
    assert_same_targets(result, tracker.track(SCENE.render_frame(6), late_detections))
    assert (result.frame_id, result.ids.tolist(), session.id) == (6, [1, 2], first_id)


def test_without_resume_a_restart_ends_the_session(serve):
    old_server = serve()
    session = old_server.open_session(resume=False)
    replace_server(serve, old_server)
    with pytest.raises(Unavailable, match="shutting down"):
        session.track(SMALL_IMAGE)


class TcpProxy:
    """Forwards connections to `port`. Those to an earlier port stay open and forward no data."""

    def __init__(self, port):
        self.port, self.listener = port, socket.create_server(("127.0.0.1", 0))
        self.sockets = [self.listener]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def _accept_connections(self):
        with suppress(OSError):
            while client_socket := self.listener.accept()[0]:
                server_socket = socket.create_connection(("127.0.0.1", port := self.port))
                self.sockets += [client_socket, server_socket]
                for endpoints in ((client_socket, server_socket), (server_socket, client_socket)):
                    threading.Thread(
                        target=self._forward_data, args=(*endpoints, port), daemon=True
                    ).start()

    def _forward_data(self, source, sink, port):
        with suppress(OSError):
            while (data := source.recv(2**16)) and port == self.port:
                sink.sendall(data)


def test_session_fails_over_from_an_unresponsive_server_within_the_timeout(serve):
    first_port, second_port = (int(serve().address.rpartition(":")[2]) for _ in range(2))
    proxy = TcpProxy(first_port)
    address = f"127.0.0.1:{proxy.listener.getsockname()[1]}"
    try:
        with Client(address, timeout_s=10) as client, client.session() as session:
            session.init_targets(IMAGE, BOXES)
            proxy.port, start_time = second_port, time.monotonic()
            assert session.track(SCENE.render_frame(1)).ids.tolist() == [1, 2]
            assert time.monotonic() - start_time < 10
    finally:
        for open_socket in proxy.sockets:
            open_socket.close()
