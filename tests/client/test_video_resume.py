"""The server tracks exactly FFmpeg's frames, once each and in order, across a restart."""

from contextlib import ExitStack

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from siamfast_client.protocol import packet_log
from siamfast_client.transport.spill_file import SpillFile
from siamfast_core.video import Video
from siamfast_model import Tracker
from tests.client.test_resume import replace_server
from tests.server.harness import InstrumentedEngine, RunningServer, create_reference_tracker
from tests.streams import (
    FRAME_COUNT,
    SCENE,
    STREAM_SPECS,
    StreamSpec,
    assert_same_frames,
    decode_with_ffmpeg,
    write_field_coded_stream,
    write_stream,
)
from tests.video_files import SCENE as LARGE_SCENE
from tests.video_files import corrupt_packet, encode_video


def create_recording_engine():
    """Return an engine, and by frame id the pixels that it last received."""
    engine, pixels_by_frame_id = InstrumentedEngine(), {}
    engine.before_step = lambda jobs: pixels_by_frame_id.update(
        (job.request.frame_id, job.image.thumbnail.pixels) for job in jobs if job.request.track
    )
    return engine, pixels_by_frame_id


def track_with_restart(video, restart_index, crash=True):
    (engine, pixels_by_frame_id), results = create_recording_engine(), []
    with ExitStack() as stack:

        def serve(**settings):
            stack.callback((server := RunningServer(engine, **settings)).close)
            return server

        server = serve()
        for result in server.open_session().track_video(video, SCENE.get_boxes(0), images=True):
            results.append(result)
            if result.frame_id == restart_index:
                replace_server(serve, server, crash)
    assert [result.frame_id for result in results] == list(range(len(results)))
    return results, pixels_by_frame_id


def assert_tracks_ffmpegs_frames(path, start, restart_index, crash=True):
    expected_images = decode_with_ffmpeg(path)[0][start:]
    results, pixels_by_frame_id = track_with_restart(Video(path, start), restart_index, crash)
    assert not any(result.error or result.corrupt for result in results)
    assert all(result.ids.tolist() == [1] for result in results)
    assert_same_frames([result.image for result in results], expected_images)
    # The engine's conversion to BGR is not FFmpeg's, so a run with no restart is the reference.
    engine, expected_pixels = create_recording_engine()
    assert len(list(Tracker(engine=engine).track_video(Video(path, start)))) == len(results)
    assert_same_frames([pixels_by_frame_id[index] for index in expected_pixels], expected_pixels)


@settings(max_examples=24)
@given(STREAM_SPECS, st.integers(0, 30), st.integers(0, FRAME_COUNT - 10), st.booleans())
@example(StreamSpec("libx264", "open", "mp4", "restart"), 0, 53, True)
@example(StreamSpec("libx264", "intra refresh", "mkv", "constant"), 0, 36, False)
@example(StreamSpec("libx265", "open", "ts", "repeated", is_cut=True), 11, 14, False)
def test_ffmpegs_frames_are_tracked_once_and_in_order(
    tmp_path_factory, spec, start, restart_index, crash
):
    path = write_stream(tmp_path_factory.mktemp("stream"), spec)
    frame_count = len(decode_with_ffmpeg(path)[0])
    start %= frame_count
    assert_tracks_ffmpegs_frames(path, start, restart_index % (frame_count - start), crash)


def test_field_coded_video_resumes(tmp_path):
    assert_tracks_ffmpegs_frames(write_field_coded_stream(tmp_path / "a.ts", 36), 0, 27)


@pytest.mark.parametrize("crash", [False, True], ids=["drain", "crash"])
def test_gop_over_the_memory_limit_resumes_from_disk(tmp_path, monkeypatch, crash):
    monkeypatch.setattr(packet_log, "MAX_MEMORY_BYTES", 1000)
    spilled_sizes, append = [], SpillFile.append
    monkeypatch.setattr(
        SpillFile,
        "append",
        lambda file, data: spilled_sizes.append(len(data)) or append(file, data),
    )
    path = write_stream(tmp_path, StreamSpec(gop="one keyframe"))
    assert_tracks_ffmpegs_frames(path, 0, 52, crash)
    assert len(spilled_sizes) == FRAME_COUNT


def test_gop_over_the_log_limit_still_gets_one_result_per_frame(tmp_path, monkeypatch):
    monkeypatch.setattr(packet_log, "MAX_LOG_PACKETS", 20)
    path = write_stream(tmp_path, StreamSpec(gop="one keyframe"))
    results, _ = track_with_restart(Video(path), 30, crash=False)
    assert [result.timestamp_s for result in results] == pytest.approx(np.arange(FRAME_COUNT) / 25)
    assert results[30].error is None and "no keyframe" in str(results[-1].error)


def test_corrupt_frames_are_tracked_and_marked_across_a_restart(tmp_path):
    path = encode_video(tmp_path / "a.mp4", LARGE_SCENE.render_frames(30), thread_count=1)
    corrupt_packet(path, 12, start_fraction=0.5)
    for results in (
        track_with_restart(Video(path), 13, crash=False)[0],
        list(create_reference_tracker().track_video(path, SCENE.get_boxes(0))),
    ):
        assert [result.corrupt for result in results] == [12 <= i < 24 for i in range(30)]
        assert all(result.error is None and len(result) == 1 for result in results)
