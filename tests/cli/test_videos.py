"""`siamfast track` on video files with varied properties, and with failing outputs."""

import os
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest

from siamfast_core.video import Video
from siamfast_testing.scenes import Scene
from tests.cli.helpers import (
    TRACK_COMMAND,
    format_box_flags,
    parse_json_lines,
    run_track_with_file_size_limit,
)
from tests.video_files import SCENE, corrupt_packet, encode_video


@pytest.fixture
def clip(tmp_path):
    return encode_video(tmp_path / "clip.mp4", SCENE.render_frames(30))


def test_json_lines_have_every_field_with_a_start_offset(run_cli, clip):
    captured = run_cli(
        "track", clip, *format_box_flags(SCENE.get_boxes(17)), "--start", 17, "--jsonl", "-"
    )
    first_row, *_, last_row = parse_json_lines(captured.out)
    assert (first_row["frame"], first_row["time"], first_row["id"]) == (17, 0.68, 1)
    assert (last_row["frame"], last_row["state"], last_row["class"]) == (29, "TRACKED", None)
    assert last_row["score"] > 0.5 and last_row["box"] == pytest.approx(
        SCENE.get_boxes(29)[1], abs=4
    )


def test_each_source_has_separate_outputs(run_cli, clip, tmp_path, server_address):
    second_scene = Scene(200, 200, 1, object_size=30, seed=5)
    sources = clip, encode_video(tmp_path / "other.mkv", second_scene.render_frames(10))
    boxes = (
        *format_box_flags(SCENE.get_boxes(0), "1:"),
        *format_box_flags(second_scene.get_boxes(0), "2:"),
    )
    outputs = "--jsonl", tmp_path / "{n}.jsonl", "--output", tmp_path / "{n}.mp4"
    run_cli("track", *sources, *boxes, *outputs, "--server", server_address)
    assert [
        len(parse_json_lines((tmp_path / f"{source_number}.jsonl").read_text()))
        for source_number in (1, 2)
    ] == [60, 10]
    assert [len(list(Video(tmp_path / f"{source_number}.mp4"))) for source_number in (1, 2)] == [
        30,
        10,
    ]


def test_damaged_packet_is_reported_and_tracking_continues(run_cli, clip):
    corrupt_packet(clip, 15)
    captured = run_cli("track", clip, *format_box_flags(SCENE.get_boxes(0)), "--jsonl", "-")
    assert "damaged" in captured.err and parse_json_lines(captured.out)[-1]["frame"] == 29


def test_json_lines_mark_frames_with_concealed_damage(run_cli, tmp_path):
    clip = encode_video(tmp_path / "clip.mp4", SCENE.render_frames(30), thread_count=1)
    corrupt_packet(clip, 12, start_fraction=0.5)
    captured = run_cli("track", clip, *format_box_flags(SCENE.get_boxes(0)[:1]), "--jsonl", "-")
    assert [row["corrupt"] for row in parse_json_lines(captured.out)] == [
        12 <= i < 24 for i in range(30)
    ]
    assert "12 were tracked with concealed damage" in captured.err


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".webm", ".avi"])
@pytest.mark.parametrize(("rotation", "expected"), [(0, 64 / 45), (90, 45 / 64)])
def test_output_keeps_the_sample_aspect_ratio(run_cli, tmp_path, suffix, rotation, expected):
    options = {"rotation": rotation, "sample_aspect_ratio": Fraction(64, 45)}
    source, output = (
        encode_video(tmp_path / "in.mp4", SCENE.render_frames(3), **options),
        tmp_path / f"o{suffix}",
    )
    run_cli("track", source, "--box", "10,10,50,50", "--output", output)
    with av.open(str(output)) as container:
        actual = container.streams.video[0].sample_aspect_ratio
    assert float(actual) == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("size", "options"),
    [
        ((256, 144), {"times_s": [0, 0.04, 0.05, 0.3, 0.34, 0.9]}),
        ((256, 144), {"rate": "119877/1000"}),
        ((321, 241), {"pixel_format": "yuv444p"}),
        ((256, 144), {"rotation": 90}),
    ],
    ids=["variable rate", "119.877 fps", "odd sides", "rotated"],
)
def test_output_preserves_timing_and_size_and_applies_rotation(run_cli, tmp_path, size, options):
    source = encode_video(tmp_path / "in.mp4", Scene(*size, 1).render_frames(6), **options)
    run_cli("track", source, "--box", "10,10,50,50", "--output", tmp_path / "out.mp4")
    with (
        av.open(str(source)) as source_container,
        av.open(str(tmp_path / "out.mp4")) as output_container,
    ):
        pairs = list(
            zip(source_container.decode(video=0), output_container.decode(video=0), strict=True)
        )
    for source_frame, output_frame in pairs:
        upright = np.rot90(source_frame.to_ndarray(format="bgr24"), source_frame.rotation // 90)
        assert (
            output_frame.time == pytest.approx(source_frame.time, abs=1e-4)
            and not output_frame.rotation
        )
        assert np.median(np.abs(output_frame.to_ndarray(format="bgr24") - upright.astype(int))) < 5


@pytest.mark.parametrize(("flag", "name"), [("--output", "old.mp4"), ("--jsonl", "old.jsonl")])
def test_write_failure_prints_one_line_and_preserves_the_existing_output(
    clip, server_address, flag, name
):
    (existing_path := clip.with_name(name)).write_text("older")
    flags = *format_box_flags(SCENE.get_boxes(0)), flag, existing_path, "--server", server_address
    process = run_track_with_file_size_limit(2000, clip, *flags)
    [line] = process.stderr.splitlines()
    assert process.returncode == 2 and f"cannot write {existing_path}" in line
    assert existing_path.read_text() == "older"
    partial_outputs = {path for path in clip.parent.glob("old.partial.*") if str(path) in line}
    assert set(clip.parent.iterdir()) == {clip, existing_path, *partial_outputs}


def test_closed_stdout_exits_with_0_and_no_message(clip, server_address):
    read_fd, write_fd = os.pipe()
    os.close(read_fd)
    command = [
        *TRACK_COMMAND,
        clip,
        *format_box_flags(SCENE.get_boxes(0)),
        "--server",
        server_address,
    ]
    process = subprocess.run(command, stdout=write_fd, stderr=subprocess.PIPE)
    os.close(write_fd)
    assert (process.returncode, process.stderr) == (0, b"")


def test_latin_1_file_names_are_read_and_written(clip, server_address):
    source, output = (clip.with_name(os.fsdecode(name)) for name in (b"\xe9.mp4", b"\xe8.mp4"))
    flags = "--output", output, "--jsonl", "-", "--server", server_address
    command = [*TRACK_COMMAND, clip.rename(source), *format_box_flags(SCENE.get_boxes(0)), *flags]
    assert (
        len(parse_json_lines(subprocess.check_output(command)))
        == 2 * len(list(Video(output)))
        == 60
    )
