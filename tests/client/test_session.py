"""The blocking SDK against a real server."""

import gc
import signal
import socket
import subprocess
import sys

import cv2
import numpy as np
import pytest

from siamfast_client import (
    Client,
    Detections,
    InvalidInput,
    SessionLost,
    SessionOptions,
    Unavailable,
)
from tests.core.test_images import BGR, FILES
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    assert_same_targets,
    create_reference_tracker,
    pb,
)


def test_the_sdk_imports_no_torch():
    script = "import sys, siamfast_client; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize(("encoding", "atol"), [("raw", 0.05), ("png", 0.05), ("jpeg", 2)])
def test_session_matches_the_in_process_tracker(server, encoding, atol):
    session, tracker = server.create_client(encoding=encoding).session(), create_reference_tracker()
    assert (
        session.init_targets(IMAGE, BOXES).tolist() == tracker.init_targets(IMAGE, BOXES).tolist()
    )
    for frame_id, image in enumerate(SCENE.render_frames(3)):
        result = session.track(image)
        assert result.frame_id == frame_id
        assert_same_targets(result, tracker.track(image), atol)
    session.remove_targets([1])
    assert session.track(IMAGE).ids.tolist() == [2]


@pytest.mark.parametrize(
    ("address", "encoding"),
    [
        ("localhost:1", "raw"),
        ("[::1]:1", "raw"),
        ("127.0.0.2:1", "raw"),
        ("host.invalid:1", "jpeg"),
    ],
)
def test_auto_encoding_is_raw_only_for_loopback(address, encoding):
    with Client(address) as client:  # It connects on its first call, and none is made.
        assert client.encoding == encoding


def test_empty_result_has_the_documented_shapes_and_dtypes(server):
    session = server.open_session()
    assert session.init_targets(SMALL_IMAGE, []).shape == (0,)
    result = session.track(SMALL_IMAGE)
    assert (result.ids.shape, result.boxes.shape, result.states.shape) == ((0,), (0, 4), (0,))
    assert (result.ids.dtype, result.boxes.dtype) == (np.int64, np.float32)


def test_extreme_boxes_are_tracked(server):
    session = server.open_session()
    boxes = [[5, 5, 155, 9], [9.5, 9.25, 40.1, 41], [60, 60, 64, 64], [0, 0, 160, 120]]
    boxes += [[-20, -20, 30, 30], [-122.5, 50.5, 0.5, 109.5]]
    session.init_targets(IMAGE, boxes)
    result = session.track(IMAGE)
    assert len(result) == 6 and np.isfinite(result.boxes).all()


def test_every_image_format_matches_the_in_process_tracker(server):
    gray_image = cv2.cvtColor(BGR, cv2.COLOR_BGR2GRAY)
    arrays = [gray_image, np.dstack([BGR, gray_image]), BGR[::-1, 3:], BGR.transpose(1, 0, 2)]
    client = server.create_client()
    for image in [*arrays, *FILES.values()]:
        with client.session() as session:
            results = []
            for tracker in (session, create_reference_tracker()):
                tracker.init_targets(image, [10, 10, 36, 34])
                results.append(tracker.track(image))
        assert_same_targets(*results)


def test_targets_persist_from_raw_1080p_to_4k_with_default_limits(server):
    session = server.open_session()
    full_hd, ultra_hd = (cv2.resize(IMAGE, (1920 * scale, 1080 * scale)) for scale in (1, 2))
    session.init_targets(full_hd, BOXES[0] * [12, 9, 12, 9])
    before, after = session.track(full_hd), session.track(ultra_hd)
    side = (after.boxes[0, 2:] - after.boxes[0, :2]).min()
    np.testing.assert_allclose(after.boxes, 2 * before.boxes, atol=0.2 * side)


def test_rejected_call_leaves_the_session_unchanged(server):
    session = server.open_session()
    session.init_targets(IMAGE, BOXES)
    for image in (None, IMAGE.astype(float), IMAGE.transpose(2, 0, 1), b"", b"garbage"):
        with pytest.raises(InvalidInput):
            session.track(image)
    with pytest.raises(InvalidInput, match="outside"):
        session.init_targets(IMAGE, [BOXES[0], [500, 500, 600, 600]])
    with pytest.raises(InvalidInput, match="id 9"):
        session.remove_targets([1, 9])
    result = session.track(IMAGE)
    assert (result.frame_id, result.ids.tolist()) == (0, [1, 2])


def test_detections_start_and_retire_targets_by_the_sessions_options(server):
    options = SessionOptions(new_target_score=0.8, retire_after_frames=1)
    session, tracker = (
        server.open_session(options=options),
        create_reference_tracker(options=options),
    )
    empty_detections = Detections([], [])
    removed_ids = []
    for detections in (
        Detections(BOXES, [0.9, 0.7], [4, 5]),
        None,
        empty_detections,
        empty_detections,
        empty_detections,
    ):
        result = session.track(IMAGE, detections)
        assert_same_targets(result, tracker.track(IMAGE, detections))
        assert set(result.class_ids.tolist()) <= {4}
        removed_ids += result.removed_ids.tolist()
    assert removed_ids == [1]


def test_late_detections_apply_and_expired_ones_do_not_reject_the_frame(server):
    session = server.open_session()
    session.track(IMAGE, frame_id=100)
    late_result = session.track(SCENE.render_frame(1), Detections(BOXES, [0.9, 0.9], frame_id=100))
    assert (late_result.frame_id, len(late_result), late_result.detections_error) == (101, 2, None)
    expired_result = session.track(SCENE.render_frame(2), Detections(BOXES, [0.9, 0.9], frame_id=3))
    assert (expired_result.frame_id, len(expired_result)) == (102, 2)
    assert isinstance(expired_result.detections_error, InvalidInput)


def test_unreachable_server_error_names_the_address():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        with Client(address) as client, pytest.raises(Unavailable, match=address):
            client.session()


def test_closed_and_garbage_collected_sessions_end_on_the_server(server):
    client = server.create_client()
    closed_session, unreferenced_session, open_session = (
        client.session(),
        client.session(),
        client.session(),
    )
    closed_session.close()
    assert server.get_metric("sessions") == 2
    with pytest.raises(SessionLost, match="closed"):
        closed_session.track(SMALL_IMAGE)
    del unreferenced_session
    gc.collect()
    server.wait_for_metric("sessions", 1)
    client.close()
    server.wait_until_empty()
    with pytest.raises(SessionLost):
        open_session.track(SMALL_IMAGE)
    with pytest.raises(Unavailable, match="closed"):
        client.session()


@pytest.mark.parametrize("killed", [True, False])
def test_client_exit_without_close_leaks_no_session(server, killed):
    script = (
        "import sys, siamfast_client\n"
        "session = siamfast_client.Client(sys.argv[1]).session()\n"
        "print(flush=True); input()"
    )
    command = [sys.executable, "-c", script, server.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert server.get_metric("sessions") == 1
        if killed:
            process.kill()
        process.communicate(b"\n", timeout=60)
    assert process.returncode == (-signal.SIGKILL if killed else 0)
    server.wait_for_metric("streams", 0)
    server.clock_offset_s += 11
    server.wait_until_empty()


def test_a_session_that_is_taken_over_is_lost(server):
    session, second_stream = server.open_session(), server.open_stream()
    second_stream.send_and_receive(session_id=session.id)
    with pytest.raises(SessionLost, match="took over"):
        session.track(SMALL_IMAGE)
    assert second_stream.send_and_receive().next_frame_id == 0


@pytest.mark.parametrize(
    "arguments",
    [{"encoding": "webp"}, {"timeout_s": 0}, {"tls": "ca.pem"}, {"address": "http://localhost:1"}],
)
def test_invalid_client_argument_is_named_in_the_error(arguments):
    with pytest.raises(InvalidInput, match=next(iter(arguments))):
        Client(**arguments)


def test_proto_has_every_session_option():
    assert set(pb.SessionOptions.DESCRIPTOR.fields_by_name) == set(vars(SessionOptions()))
