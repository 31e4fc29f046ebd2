"""Fairness between heavy and light sessions, and the memory limit."""

import numpy as np
import pytest

from siamfast_client import Detections, Overloaded
from siamfast_server.resources.budget import get_base_bytes, get_host_memory_bytes
from tests.server.harness import BOXES, IMAGE, SMALL_IMAGE, create_raw_image, get_real_engine

MIB = 2**20


def create_random_detections(count, score, **fields):
    corners = np.random.default_rng(0).uniform(0, 110, (count, 2))
    boxes = np.hstack([corners, corners + 8]).ravel().tolist()
    return {"boxes_px": boxes, "scores": [score] * count, **fields}


def test_light_session_waits_for_at_most_one_request_of_late_detections(serve):
    server, order = serve(max_targets=100, batch_targets=200), []
    light_stream, heavy_streams = (
        server.open_session_stream(),
        [server.open_session_stream() for _ in range(6)],
    )
    for stream in heavy_streams:
        stream.send_and_receive(image=create_raw_image(IMAGE))
    server.engine.before_step = lambda jobs: order.extend(job.request.detections for job in jobs)
    with server.engine.block_steps():
        for stream in heavy_streams:
            stream.send(
                image=create_raw_image(IMAGE),
                detections=create_random_detections(2000, 0.9, frame_id=0),
            )
        assert server.engine.step_blocked.wait(60)
        light_stream.send(image=create_raw_image(SMALL_IMAGE))
        server.wait_for_metric("queued_bytes", 6 * IMAGE.nbytes + SMALL_IMAGE.nbytes)
        server.wait_until_decoded()
    assert not any(stream.receive().HasField("error") for stream in [light_stream, *heavy_streams])
    assert [detections is None for detections in order].index(True) == 1


def test_low_score_detections_reserve_no_target_capacity(serve):
    server = serve(max_total_targets=100)
    light_stream, heavy_streams = (
        server.open_session_stream(),
        [server.open_session_stream() for _ in range(30)],
    )
    with server.engine.block_steps():
        for stream in heavy_streams:
            stream.send(
                image=create_raw_image(IMAGE), detections=create_random_detections(5000, 0.01)
            )
        light_stream.send(
            image=create_raw_image(IMAGE),
            detections={"boxes_px": BOXES.ravel(), "scores": [0.9, 0.9]},
        )
        server.wait_for_metric("queued_bytes", 31 * IMAGE.nbytes)
    assert list(light_stream.receive().targets.ids) == [1, 2]
    assert not any(stream.receive().targets.ids for stream in heavy_streams)


def test_default_memory_limit_is_below_host_memory(server):
    assert (
        0 < server.create_client().server_info().limits.max_memory_bytes < get_host_memory_bytes()
    )


def test_session_over_the_memory_limit_is_rejected_and_others_continue(serve):
    get_real_engine()  # Loading it may import torch, which changes the base memory.
    server, sessions = serve(max_memory_bytes=get_base_bytes("cpu") + 200 * MIB), []
    with pytest.raises(Overloaded, match="--max-memory-bytes"):
        for _ in range(20):
            sessions.append(server.open_session())
    assert len(sessions[0].track(IMAGE, Detections(BOXES, [0.9, 0.9]))) == 2
    sessions.pop().close()
    assert server.open_session().id


def test_a_session_with_no_detector_keeps_only_thumbnails(server):
    session, states = server.open_session(), []
    image = np.zeros((1080, 1920, 3), np.uint8)
    session.init_targets(image, [[10, 10, 50, 50]])
    server.engine.before_step = lambda jobs: states.append(jobs[0].state)
    list(session.track_stream([image] * 70))
    history_bytes = sum(frame.image.pixels.nbytes for frame in states[-1].history)
    assert history_bytes <= server.get_metric("session_bytes") < 14 * MIB
