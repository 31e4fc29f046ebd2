"""Outputs survive later failures and wrong timestamps, and keep an older file's attributes."""

import json
import os
import socket
import stat
import threading
from contextlib import closing, suppress
from fractions import Fraction

import av
import numpy as np
import pytest

from siamfast_cli.main import main
from siamfast_core.errors import Unavailable
from siamfast_core.outputs import atomic_write
from siamfast_core.types import TrackResult
from siamfast_core.video import CODECS_BY_SUFFIX, open_video_writer
from siamfast_core.video.writer import VideoEncoder
from siamfast_model import Tracker
from tests.cli.helpers import (
    format_box_flags,
    run_track_with_file_size_limit,
)
from tests.video_files import SCENE, encode_video

BOX_FLAGS = format_box_flags(SCENE.get_boxes(0))
INDICES = np.arange(20)
EVEN_TIMESTAMPS = 30 + INDICES / 25
TIMESTAMP_PATTERNS = {
    "outlier": np.where(INDICES == 9, 36_000, EVEN_TIMESTAMPS),
    "zero": np.where(INDICES == 9, 0, EVEN_TIMESTAMPS),
    "last outlier": np.where(INDICES == 19, 4e18, EVEN_TIMESTAMPS),
    "reset": EVEN_TIMESTAMPS - 30 * (INDICES >= 9),
    "step": EVEN_TIMESTAMPS + 36_000 * (INDICES >= 9),
    "bursts": INDICES // 5 * 0.2 + INDICES % 5 * 0.001,
    "constant": np.zeros(20),
}


def read_frame_times(path):
    """Return the times of the frames before the first undecodable packet."""
    times = []
    with av.open(str(path)) as container, suppress(av.InvalidDataError):
        for frame in container.decode(video=0):
            times.append(frame.time)
    return times


def read_frame_ids(path):
    return [json.loads(line)["frame"] for line in path.read_text().splitlines()]


@pytest.mark.parametrize("suffix", CODECS_BY_SUFFIX)
@pytest.mark.parametrize("pattern", TIMESTAMP_PATTERNS)
def test_video_has_every_frame_evenly_spaced_despite_wrong_timestamps(tmp_path, suffix, pattern):
    with open_video_writer(path := tmp_path / f"out{suffix}", 25) as write_frame:
        for index, timestamp_s in enumerate(TIMESTAMP_PATTERNS[pattern].tolist()):
            write_frame(np.full((48, 64, 3), 10 * index, np.uint8), timestamp_s)
    assert read_frame_times(path) == pytest.approx(INDICES / 25, abs=1e-3)


def test_mp4_keeps_variable_timing_across_fragments_and_has_its_index_first(tmp_path):
    timestamps = np.cumsum([0, *np.random.default_rng(0).choice([0.01, 0.04, 0.3, 20], 59)])
    with open_video_writer(path := tmp_path / "out.mp4", 25) as write_frame:
        for image, timestamp_s in zip(SCENE.render_frames(60), timestamps.tolist(), strict=True):
            write_frame(image, timestamp_s)
    assert read_frame_times(path) == pytest.approx(timestamps, abs=1e-4)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


@pytest.mark.parametrize("suffix", CODECS_BY_SUFFIX)
def test_video_keeps_the_sample_aspect_ratio(tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    with closing(VideoEncoder(path, path, 25, Fraction(4, 3))) as encoder:
        encoder.write(np.zeros((48, 96, 3), np.uint8))
        encoder.finish()
    with av.open(str(path)) as container:
        assert float(container.streams.video[0].sample_aspect_ratio) == pytest.approx(4 / 3)


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444])
def test_replaced_file_keeps_its_mode_and_symbolic_link(tmp_path, mode):
    target, link = tmp_path / "target", tmp_path / "link.txt"
    target.write_text("older")
    target.chmod(mode)
    link.symlink_to("target")
    with atomic_write(link) as temporary_path:
        assert stat.S_IMODE(temporary_path.stat().st_mode) == 0o600
        temporary_path.write_text("newer")
    assert link.is_symlink() and target.read_text() == "newer"
    assert stat.S_IMODE(target.stat().st_mode) == mode and len(os.listdir(tmp_path)) == 2


def test_write_failure_on_a_camera_keeps_whole_rows(tmp_path, server_address):
    data = encode_video(tmp_path / "camera.ts", SCENE.render_frames(200)).read_bytes()
    finished = threading.Event()

    def serve_stream(listener):
        with listener.accept()[0] as connection, suppress(OSError):
            for offset in range(0, len(data), 376):
                connection.sendall(data[offset : offset + 376])
                finished.wait(0.005)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve_stream, args=(listener,), daemon=True).start()
        url, output = f"tcp://127.0.0.1:{listener.getsockname()[1]}", tmp_path / "out.jsonl"
        process = run_track_with_file_size_limit(
            900, url, *BOX_FLAGS, "--jsonl", output, "--server", server_address
        )
        finished.set()
    assert process.returncode == 2 and f"cannot write {output}" in process.stderr
    assert len(read_frame_ids(output)) == 4


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_video_at_file_size_limit_is_decodable_and_preserves_the_existing_output(
    tmp_path, server_address, suffix
):
    clip, output = (
        encode_video(tmp_path / "clip.mp4", SCENE.render_frames(150)),
        tmp_path / f"out{suffix}",
    )
    flags = [str(clip), "--output", str(output), "--server", server_address]
    assert main(["track", *flags, *BOX_FLAGS]) == 0
    previous_bytes = output.read_bytes()
    process = run_track_with_file_size_limit(len(previous_bytes) * 2 // 3, *flags, *BOX_FLAGS)
    partial = tmp_path / f"out.partial{suffix}"
    assert process.returncode == 2 and str(partial) in process.stderr
    assert output.read_bytes() == previous_bytes and 25 <= len(read_frame_times(partial)) < 150
    assert set(tmp_path.iterdir()) == {clip, output, partial}


def test_later_error_on_a_file_keeps_every_output(run_cli, tmp_path, monkeypatch):
    track_video = Tracker.track_video

    def fail_on_frame_6(*args, **kwargs):
        for result in track_video(*args, **kwargs):
            if result.frame_id == 6:
                raise Unavailable("injected")
            yield result

    monkeypatch.setattr(Tracker, "track_video", fail_on_frame_6)
    clip = encode_video(tmp_path / "clip.mp4", SCENE.render_frames(10))
    flags = "--jsonl", tmp_path / "out.jsonl", "--output", tmp_path / "out.mp4"
    for stem in ("out", "out.partial", "out.partial-2"):
        assert f"{stem}.jsonl" in run_cli("track", clip, *BOX_FLAGS, *flags, exit_code=2).err
        assert read_frame_ids(tmp_path / f"{stem}.jsonl") == sorted([*range(6)] * 2)
        assert len(read_frame_times(tmp_path / f"{stem}.mp4")) == 6


def test_result_with_an_error_is_counted_and_the_run_continues(run_cli, tmp_path, monkeypatch):
    track_video = Tracker.track_video

    def damage_frame_6(*args, **kwargs):
        for result in track_video(*args, **kwargs):
            yield TrackResult(6, error=Unavailable("injected")) if result.frame_id == 6 else result

    monkeypatch.setattr(Tracker, "track_video", damage_frame_6)
    clip = encode_video(tmp_path / "clip.mp4", SCENE.render_frames(10))
    flags = "--jsonl", tmp_path / "out.jsonl", "--output", tmp_path / "out.mp4"
    assert "1 were damaged" in run_cli("track", clip, *BOX_FLAGS, *flags).err
    assert set(read_frame_ids(tmp_path / "out.jsonl")) == set(range(10)) - {6}
    assert len(read_frame_times(tmp_path / "out.mp4")) == 9
