"""Batching of several streams, and failed steps."""

import numpy as np
import pytest

from siamfast_core.errors import Unavailable
from siamfast_core.wire import result_from_proto
from siamfast_testing.scenes import Scene
from tests.server.harness import (
    IMAGE,
    SMALL_IMAGE,
    assert_same_targets,
    create_new_targets,
    create_raw_image,
    create_reference_tracker,
    pb,
)


def send_in_one_batch(server, streams, images):
    """Send one frame per stream while the engine is blocked in another stream's step."""
    blocking_stream = server.open_session_stream()
    with server.engine.block_steps():
        blocking_stream.send()
        assert server.engine.step_blocked.wait(60)
        for stream, image in zip(streams, images, strict=True):
            stream.send(image=create_raw_image(image))
        server.wait_for_metric("queued_bytes", sum(image.nbytes for image in images))
        server.wait_until_decoded()
    return [stream.receive() for stream in streams]


def test_batched_streams_of_two_sizes_equal_their_in_process_results(server):
    sizes = [(160, 120), (131, 177)] * 4
    scenes = [Scene(*size, 2, object_size=26, seed=seed) for seed, size in enumerate(sizes)]
    streams, trackers = [], []
    for scene, (width, height) in zip(scenes, sizes, strict=True):
        edge_box = [width - 24, height - 20, width, height]
        boxes = np.vstack([scene.get_boxes(0), edge_box])
        streams.append(server.open_session_stream())
        streams[-1].send_and_receive(
            image=create_raw_image(scene.render_frame(0)),
            add_targets=create_new_targets(boxes),
            skip_tracking=True,
        )
        trackers.append(create_reference_tracker())
        trackers[-1].init_targets(scene.render_frame(0), boxes)

    for frame in (1, 2, 3):
        images = [scene.render_frame(frame) for scene in scenes]
        responses = send_in_one_batch(server, streams, images)
        for response, tracker, image in zip(responses, trackers, images, strict=True):
            assert list(response.targets.ids) == [1, 2, 3]
            assert_same_targets(result_from_proto(response), tracker.track(image))
    assert [frames for frames in server.engine.batch_frame_counts if frames] == [8, 8, 8]
    assert (server.get_metric("batch_frames_sum"), server.get_metric("batch_frames_count")) == (
        24,
        3,
    )


def test_a_batch_stays_within_its_pixel_budget(serve):
    server = serve(batch_pixels=2 * 64 * 48)
    send_in_one_batch(server, [server.open_session_stream() for _ in range(5)], [SMALL_IMAGE] * 5)
    assert [frames for frames in server.engine.batch_frame_counts if frames] == [2, 2, 1]


@pytest.mark.parametrize(
    ("exception_type", "code"),
    [(MemoryError, pb.ERROR_CODE_OVERLOADED), (RuntimeError, pb.ERROR_CODE_UNAVAILABLE)],
)
def test_failed_batch_returns_an_error_only_to_the_failing_session(server, exception_type, code):
    def fail_on_large_frames(jobs):
        if any(
            job.image is not None and job.image.full.pixels.size > SMALL_IMAGE.size for job in jobs
        ):
            raise exception_type("injected")

    server.engine.before_step = fail_on_large_frames
    streams = [server.open_session_stream() for _ in range(3)]
    responses = send_in_one_batch(server, streams, [SMALL_IMAGE, IMAGE, SMALL_IMAGE])
    assert [response.error.code for response in responses] == [0, code, 0]
    assert streams[1].send_and_receive(image=create_raw_image(SMALL_IMAGE)).next_frame_id == 1
    assert not server.watchdog.done()


def test_an_unusable_device_is_fatal(server):
    def raise_error(*_):
        raise RuntimeError("injected")

    def check_device():
        raise Unavailable("the device is unusable")

    stream = server.open_session_stream()
    server.engine.before_step, server.engine.check_device = raise_error, check_device
    stream.send(image=create_raw_image(SMALL_IMAGE))
    assert server.watchdog.result(60) == "the device is unusable"


def test_a_hung_device_is_fatal(serve):
    server = serve(step_timeout_s=0.5)
    with server.engine.block_steps():
        server.open_stream().send(new_session={})
        assert "--step-timeout-s" in server.watchdog.result(60)
