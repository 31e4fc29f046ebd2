"""Live mode."""

import numpy as np

from siamfast_core.wire import result_from_proto
from tests.server.harness import (
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    create_new_targets,
    create_raw_image,
    get_boxes,
)


def send_while_blocked(server, stream, requests, queued_frame_count):
    """Send while the engine is blocked on the first request, and return the responses."""
    with server.engine.block_steps():
        stream.send(**requests[0])
        assert server.engine.step_blocked.wait(60)
        for request in requests[1:]:
            stream.send(**request)
        server.wait_until_decoded(len(requests))
        assert server.get_metric("queued_bytes") == queued_frame_count * IMAGE.nbytes
    return [stream.receive() for _ in requests]


def create_requests(count):
    return [{"image": create_raw_image(SCENE.render_frame(frame))} for frame in range(count)]


def test_session_with_a_backlog_skips_to_its_newest_frame(server):
    stream, jobs = server.open_session_stream(drop_late=True), []
    stream.send_and_receive(
        image=create_raw_image(IMAGE), add_targets=create_new_targets(), skip_tracking=True
    )
    server.engine.before_step = jobs.extend
    responses = send_while_blocked(server, stream, create_requests(8), queued_frame_count=2)
    assert [response.frame_id for response in responses] == list(range(8))
    assert [response.skipped for response in responses] == [False] + [True] * 6 + [False]
    assert (get_boxes(responses[6]) == get_boxes(responses[0])).all()
    assert [(job.request.frame_id, len(job.skipped_frames)) for job in jobs] == [(0, 0), (7, 6)]
    assert server.get_metric("frames_total", outcome="skipped") == 6


def test_by_default_no_frame_is_skipped(server):
    responses = send_while_blocked(
        server, server.open_session_stream(), create_requests(4), queued_frame_count=4
    )
    assert not any(response.skipped for response in responses)


def test_a_frame_that_adds_targets_is_never_skipped(server):
    requests = create_requests(4)
    requests[1]["add_targets"] = create_new_targets()
    responses = send_while_blocked(
        server, server.open_session_stream(drop_late=True), requests, queued_frame_count=3
    )
    assert [response.skipped for response in responses] == [False, False, True, False]
    assert list(responses[3].targets.ids) == [1, 2]


def create_detections(frame, **fields):
    return {"boxes_px": SCENE.get_boxes(frame).ravel().tolist(), "scores": [0.9, 0.9], **fields}


def test_detections_are_skipped_only_for_newer_ones(server):
    requests = create_requests(6)
    for frame in (1, 3):
        requests[frame]["detections"] = create_detections(frame)
    responses = send_while_blocked(
        server, server.open_session_stream(drop_late=True), requests, queued_frame_count=3
    )
    assert [response.skipped for response in responses] == [False, True, True, False, True, False]
    assert [list(responses[frame].detection_ids) for frame in (1, 3)] == [[-1, -1], [1, 2]]
    assert list(responses[-1].targets.ids) == [1, 2]


def test_late_detections_for_a_skipped_frame_start_their_targets_in_that_frame(server):
    stream = server.open_session_stream(drop_late=True)
    send_while_blocked(server, stream, create_requests(10), queued_frame_count=2)
    result = result_from_proto(
        stream.send_and_receive(
            image=create_raw_image(SCENE.render_frame(10)),
            detections=create_detections(5, frame_id=5),
        )
    )
    assert result.detection_ids.tolist() == result.ids.tolist() == [1, 2]
    np.testing.assert_allclose(result.boxes, SCENE.get_boxes(10), atol=3)


def test_first_frame_is_never_skipped(server):
    stream, other = server.open_session_stream(drop_late=True), server.open_session_stream()
    with server.engine.block_steps():
        other.send()
        assert server.engine.step_blocked.wait(60)
        for request in [*create_requests(3), {"image": create_raw_image(SMALL_IMAGE)}]:
            stream.send(**request)
        server.wait_for_metric("queued_bytes", IMAGE.nbytes + SMALL_IMAGE.nbytes)
    assert [stream.receive().skipped for _ in range(4)] == [False, True, True, False]
