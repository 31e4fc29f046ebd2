"""A request over a limit is rejected immediately with the flag's name, and queues are bounded."""

import numpy as np
import pytest

from siamfast_client import Detections, InvalidInput, Overloaded
from siamfast_core.wire import MAX_IN_FLIGHT_REQUESTS
from siamfast_testing.polling import wait_until
from tests.server.harness import (
    BOXES,
    IMAGE,
    SMALL_IMAGE,
    InstrumentedEngine,
    create_raw_image,
    encode_image,
    expect_rpc_error,
    pb,
)


def test_server_info_reports_the_limits(serve):
    info = serve(max_targets=7, idle_timeout_s=9).create_client().server_info()
    assert (info.limits.max_targets, info.limits.idle_timeout_s, info.device) == (7, 9, "cpu")
    assert len(info.limits.ListFields()) == len(info.limits.DESCRIPTOR.fields)


def test_session_over_max_sessions_is_rejected(serve):
    client = serve(max_sessions=1).create_client()
    with client.session(), pytest.raises(Overloaded, match=r"1 \(--max-sessions"):
        client.session()
    assert client.session().track(SMALL_IMAGE).frame_id == 0


def test_target_over_max_targets_is_rejected(serve):
    session = serve(max_targets=2).open_session()
    with pytest.raises(Overloaded, match=r"2 \(--max-targets"):
        session.init_targets(IMAGE, [*BOXES, BOXES[0]])
    session.init_targets(IMAGE, BOXES)
    with pytest.raises(Overloaded, match=r"2 \(--max-targets"):
        session.init_targets(IMAGE, BOXES[0])
    assert session.init_targets(IMAGE, BOXES[0], ids=[2]).tolist() == [2]


def test_target_over_max_total_targets_is_rejected(serve):
    server = serve(max_total_targets=3)
    first, second = server.open_session(), server.open_session()
    first.init_targets(IMAGE, BOXES)
    with pytest.raises(Overloaded, match=r"3 \(--max-total-targets"):
        second.init_targets(IMAGE, BOXES)
    assert len(second.track(IMAGE, Detections(BOXES, [0.9, 0.9]))) == 1
    first.close()
    assert len(second.init_targets(IMAGE, BOXES)) == 2


def test_request_over_max_detections_is_rejected(serve):
    with pytest.raises(Overloaded, match="--max-detections"):
        serve(max_detections=1).open_session().track(IMAGE, Detections(BOXES, [0.9, 0.9]))


@pytest.mark.parametrize("convert_image", [np.array, encode_image])
def test_frame_over_max_frame_pixels_is_rejected(serve, convert_image):
    session = serve(max_frame_pixels=64 * 48).open_session()
    with pytest.raises(InvalidInput, match="--max-frame-pixels"):
        session.track(convert_image(IMAGE[:7, :1].repeat(439, 1)))
    assert session.track(convert_image(SMALL_IMAGE)).frame_id == 0


def test_sdk_rejects_an_oversized_message_and_keeps_its_stream(serve):
    server = serve(max_message_bytes=IMAGE.nbytes)
    session = server.open_session()
    session_id = session.id
    with pytest.raises(InvalidInput, match="--max-message-bytes"):
        session.track(IMAGE)
    assert (session.track(SMALL_IMAGE).frame_id, session.id) == (0, session_id)
    with expect_rpc_error("RESOURCE_EXHAUSTED"):
        server.open_session_stream().send_and_receive(image=create_raw_image(IMAGE))


def test_request_over_max_queued_bytes_is_rejected(serve):
    server = serve(max_queued_bytes=2 * SMALL_IMAGE.nbytes - 1)
    first, second = server.open_session_stream(), server.open_session_stream()
    with server.engine.block_steps():
        first.send(image=create_raw_image(SMALL_IMAGE))
        assert server.engine.step_blocked.wait(60)
        error = second.send_and_receive(image=create_raw_image(SMALL_IMAGE)).error
        assert (error.code, "--max-queued-bytes" in error.message) == (
            pb.ERROR_CODE_OVERLOADED,
            True,
        )
    first.receive()
    assert not second.send_and_receive(image=create_raw_image(SMALL_IMAGE)).HasField("error")


@pytest.mark.parametrize(
    ("settings", "queued_frame_count"), [({}, 4), ({"max_queued_bytes": 4 * SMALL_IMAGE.nbytes}, 2)]
)
def test_busy_stream_gets_backpressure_and_does_not_starve_another(
    serve, settings, queued_frame_count
):
    server = serve(batch_pixels=1, **settings)
    busy_stream, other = server.open_session_stream(), server.open_session_stream()
    order = []
    server.engine.before_step = lambda jobs: order.append(jobs[0].request.frame_id)
    with server.engine.block_steps():
        for _ in range(30):
            busy_stream.send(image=create_raw_image(SMALL_IMAGE))
        server.wait_for_metric("queued_bytes", queued_frame_count * SMALL_IMAGE.nbytes)
        assert server.is_healthy()
        other.send(image=create_raw_image(SMALL_IMAGE), frame_id=1000)
        server.wait_for_metric("queued_bytes", (queued_frame_count + 1) * SMALL_IMAGE.nbytes)
        server.wait_until_decoded()
    assert [busy_stream.receive().next_frame_id for _ in range(30)] == list(range(1, 31))
    assert order.index(1000) == 1


def test_the_server_stops_reading_a_client_that_never_reads(serve):
    engine = InstrumentedEngine()
    # The first response then fills the client's flow-control window by itself.
    engine.info = engine.info._replace(name="x" * 3_000_000)
    server = serve(engine=engine)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    non_reading_stream = server.open_stream(options=options)
    non_reading_stream.send(new_session={})
    for _ in range(3 * MAX_IN_FLIGHT_REQUESTS):
        non_reading_stream.send(image=create_raw_image(SMALL_IMAGE))
    wait_until(
        lambda: server.get_metric("frames_total", outcome="tracked") >= MAX_IN_FLIGHT_REQUESTS,
        "frames",
    )
    other = server.open_session_stream()
    assert [
        other.send_and_receive(image=create_raw_image(SMALL_IMAGE)).frame_id for _ in range(20)
    ] == list(range(20))
    assert server.get_metric("frames_total", outcome="tracked") <= MAX_IN_FLIGHT_REQUESTS + 22
    non_reading_stream.close()
    other.close()
    server.wait_until_empty()
