"""Session semantics of the gRPC API."""

import pytest

from tests.server.harness import (
    BOXES,
    IMAGE,
    SMALL_IMAGE,
    create_new_targets,
    create_raw_image,
    expect_rpc_error,
    pb,
)


def init_targets(stub, boxes=BOXES, **session):
    request = pb.InitTargetsRequest(
        image=create_raw_image(IMAGE), targets=create_new_targets(boxes), **session
    )
    return stub.InitTargets(request)


def test_a_session_from_init_targets_outlives_its_streams(server):
    stub = server.create_stub()
    created = init_targets(stub, new_session={})
    assert list(created.ids) == [1, 2]
    for frame_id in (0, 1):
        stream = server.open_stream()
        response = stream.send_and_receive(
            session_id=created.session_id, image=create_raw_image(IMAGE)
        )
        assert (response.frame_id, list(response.targets.ids)) == (frame_id, [1, 2])
        stream.close()
        server.wait_for_metric("streams", 0)
    assert list(init_targets(stub, BOXES[:1], session_id=created.session_id).ids) == [3]
    stub.CloseSession(pb.CloseSessionRequest(session_id=created.session_id))
    server.wait_until_empty()


def test_a_session_from_a_stream_ends_with_it(server):
    stream = server.open_session_stream(session_id="door")
    assert list(
        stream.send_and_receive(
            image=create_raw_image(IMAGE), add_targets=create_new_targets()
        ).added_ids
    ) == [1, 2]
    assert server.get_metric("targets") == 2
    stream.close()
    server.wait_until_empty()


def test_half_closed_stream_gets_every_response(server):
    requests = [pb.TrackRequest(new_session={})] + [
        pb.TrackRequest(image=create_raw_image(SMALL_IMAGE))
    ] * 20
    responses = list(server.create_stub().Track(iter(requests)))
    assert [response.frame_id for response in responses[1:]] == list(range(20))
    assert [response.HasField("server") for response in responses] == [True] + [False] * 20


def test_duplicate_and_unknown_session_ids_are_rejected(server):
    stub = server.create_stub()
    init_targets(stub, new_session={"session_id": "door"})
    with expect_rpc_error("ALREADY_EXISTS"):
        init_targets(stub, new_session={"session_id": "door"})
    with expect_rpc_error("ALREADY_EXISTS"):
        server.open_stream().send_and_receive(new_session={"session_id": "door"})
    with expect_rpc_error("NOT_FOUND"):
        init_targets(stub, session_id="gate")
    with expect_rpc_error("NOT_FOUND"):
        server.open_stream().send_and_receive(session_id="gate")
    with expect_rpc_error("NOT_FOUND"):
        stub.CloseSession(pb.CloseSessionRequest(session_id="gate"))
    assert server.get_metric("targets") == 2


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ({}, "set new_session"),
        ({"new_session": {"session_id": "two\nlines"}}, "session id"),
        ({"session_id": "x" * 20_000}, "session id"),
        ({"new_session": {"options": {"match_iou": 7}}}, "match_iou"),
        ({"new_session": {"next_frame_id": -1}}, "negative"),
        ({"new_session": {"snapshot": b"not a snapshot"}}, "snapshot"),
    ],
)
def test_invalid_first_message_is_rejected(server, first, expected):
    with expect_rpc_error("INVALID_ARGUMENT", expected):
        server.open_stream().send_and_receive(**first)
    server.wait_until_empty()


def test_rejected_init_targets_creates_no_session(server):
    with expect_rpc_error("INVALID_ARGUMENT", "outside"):
        init_targets(server.create_stub(), [500, 500, 600, 600], new_session={})
    assert server.get_metric("sessions") == 0


def test_an_idle_session_expires_unless_it_has_a_stream(server):
    init_targets(server.create_stub(), new_session={"session_id": "idle"})
    attached = server.open_session_stream()
    server.clock_offset_s = 301
    with expect_rpc_error("NOT_FOUND", "expired"):
        server.open_stream().send_and_receive(session_id="idle", image=create_raw_image(IMAGE))
    server.wait_for_metric("sessions", 1)
    assert attached.send_and_receive(image=create_raw_image(SMALL_IMAGE)).next_frame_id == 1


def test_second_stream_replaces_the_first_and_gets_the_next_frame_id(server):
    first, second = server.open_session_stream(session_id="door"), server.open_stream()
    with server.engine.block_steps():
        for _ in range(3):
            first.send(image=create_raw_image(SMALL_IMAGE))
        server.wait_for_metric("queued_bytes", 3 * SMALL_IMAGE.nbytes)
        second.send(session_id="door")
        server.wait_for_metric("queued_bytes", SMALL_IMAGE.nbytes)
    assert second.receive().next_frame_id == 1
    codes = [first.receive().error.code for _ in range(3)]
    assert codes == [0, pb.ERROR_CODE_SESSION_LOST, pb.ERROR_CODE_SESSION_LOST]
    with expect_rpc_error("ABORTED", "took over"):
        first.receive()
    assert second.send_and_receive(image=create_raw_image(SMALL_IMAGE)).frame_id == 1
    second.close()
    server.wait_until_empty()


def test_closing_a_session_ends_its_stream(server):
    stream = server.open_session_stream(session_id="door")
    server.create_stub().CloseSession(pb.CloseSessionRequest(session_id="door"))
    with expect_rpc_error("NOT_FOUND", "closed"):
        stream.receive()


def test_disconnect_during_a_step_releases_every_reservation(server):
    stream = server.open_session_stream()
    with server.engine.block_steps():
        for _ in range(3):
            stream.send(image=create_raw_image(IMAGE), add_targets=create_new_targets())
        server.wait_for_metric("queued_bytes", 3 * IMAGE.nbytes)
        stream.close()
        server.wait_for_metric("sessions", 0)
    server.wait_until_empty()
    assert server.get_metric("frames_total", outcome="cancelled") == 2


def test_request_is_atomic(server):
    stream = server.open_session_stream()
    stream.send_and_receive(image=create_raw_image(IMAGE), add_targets=create_new_targets())
    out_of_frame_targets = create_new_targets([500, 500, 600, 600])
    assert stream.send_and_receive(
        image=create_raw_image(IMAGE), remove_ids=[1], add_targets=out_of_frame_targets
    ).HasField("error")
    response = stream.send_and_receive(
        image=create_raw_image(IMAGE), remove_ids=[1], add_targets=create_new_targets(BOXES[:1])
    )
    assert (response.frame_id, list(response.targets.ids)) == (1, [2, 3])
