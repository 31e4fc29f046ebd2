import itertools
import queue

import numpy as np
import pytest

from siamfast_client import Frame, InvalidInput
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    assert_same_targets,
    create_reference_tracker,
)


def test_results_are_in_order_and_copy_a_reused_buffer(server):
    session, tracker = server.open_session(), create_reference_tracker()
    for backend in (session, tracker):
        backend.init_targets(IMAGE, BOXES)

    def generate_frames():
        buffer = np.empty_like(IMAGE)
        for image in SCENE.render_frames(8):
            buffer[:] = image
            yield buffer

    results = list(session.track_stream(generate_frames()))
    assert [result.frame_id for result in results] == list(range(8))
    for result, image in zip(results, SCENE.render_frames(8), strict=True):
        assert result.image.flags.writeable and (result.image == image).all()
        assert_same_targets(result, tracker.track(image))


def test_frames_are_pipelined_up_to_max_queued_frames(server):
    session, read_counter = server.open_session(), itertools.count()

    def generate_frames():
        while True:
            next(read_counter)
            yield SMALL_IMAGE

    results = session.track_stream(generate_frames())
    next(results)
    server.wait_for_metric("frames_total", 4, outcome="tracked")
    results.close()
    assert (next(read_counter), session.track(SMALL_IMAGE).frame_id) == (4, 4)


def test_a_result_does_not_wait_for_the_next_frame(server):
    source = queue.SimpleQueue()
    source.put(SMALL_IMAGE)
    frame_ids = []

    def generate_frames():
        while (image := source.get(timeout=60)) is not None:
            yield image

    for result in server.open_session().track_stream(generate_frames()):
        frame_ids.append(result.frame_id)
        source.put(SMALL_IMAGE if result.frame_id < 2 else None)
    assert frame_ids == [0, 1, 2]


def test_invalid_frame_yields_the_same_error_as_in_process(server):
    frames = [
        SMALL_IMAGE,
        b"garbage",
        None,
        Frame(SMALL_IMAGE, 7),
        Frame(SMALL_IMAGE.astype(float), 20),
        SMALL_IMAGE,
    ]
    for tracker in (server.open_session(), create_reference_tracker()):
        results = list(tracker.track_stream(frames))
        assert [result.frame_id for result in results] == [0, 1, 1, 7, 20, 8]
        is_rejected = [isinstance(result.error, InvalidInput) for result in results]
        assert is_rejected == [False, True, True, False, True, False]


def test_source_exception_is_raised_after_earlier_results(server):
    def generate_frames():
        yield SMALL_IMAGE
        raise OSError("unplugged")

    results = server.open_session().track_stream(generate_frames())
    assert next(results).frame_id == 0
    with pytest.raises(OSError, match="unplugged"):
        next(results)


def test_edits_apply_in_call_order_while_frames_are_in_flight(server):
    session, tracker = server.open_session(), create_reference_tracker()

    def generate_frames(backend):
        backend.init_targets(IMAGE, BOXES[0])
        for frame, image in enumerate(SCENE.render_frames(6)):
            yield image
            if frame == 1:
                backend.init_targets(image, SCENE.get_boxes(1)[1])
            if frame == 3:
                backend.remove_targets([2])

    results = list(session.track_stream(generate_frames(session)))
    assert [len(result) for result in results] == [1, 1, 2, 2, 1, 1]
    for result, expected in zip(
        results, tracker.track_stream(generate_frames(tracker)), strict=True
    ):
        assert_same_targets(result, expected)


def test_repeated_early_exit_leaks_no_session(server):
    client = server.create_client()
    for _ in range(100):
        with client.session() as session:
            for result in session.track_stream(itertools.repeat(SMALL_IMAGE)):
                assert result.frame_id == 0
                break
    server.wait_until_empty()


def test_live_mode_sends_ahead_so_that_the_server_can_skip(server):
    session = server.open_session(drop_late=True)

    def generate_frames():
        with server.engine.block_steps():
            yield SMALL_IMAGE
            assert server.engine.step_blocked.wait(60)
            yield from [SMALL_IMAGE] * 18
            yield IMAGE
            server.wait_for_metric("queued_bytes", SMALL_IMAGE.nbytes + IMAGE.nbytes)

    skipped = [result.skipped for result in session.track_stream(generate_frames())]
    assert skipped == [False] + [True] * 18 + [False]
