"""`Video` yields FFmpeg's frames, and reports damage accurately."""

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamfast_core.video import Video
from siamfast_core.video.decoder import Decoder
from siamfast_core.video.seeking import hide_first_frames
from tests.streams import (
    STREAM_SPECS,
    StreamSpec,
    assert_same_frames,
    decode_with_ffmpeg,
    write_field_coded_stream,
    write_stream,
)
from tests.video_files import SCENE, corrupt_packet, encode_video

ENCODERS = ["libx264", "libx265"]


def assert_reads_intact(path, start=0):
    frames = list(Video(path, start).read_frames())
    assert not any(frame.error or frame.corrupt for frame in frames)
    assert_same_frames([frame.to_bgr() for frame in frames], decode_with_ffmpeg(path)[0][start:])
    return np.array([frame.timestamp_s for frame in frames])


def decode_packets(packets):
    decoder = Decoder()
    frames = [frame for packet in packets for frame in decoder.decode(packet, None)]
    return [frame for frame, _ in frames + decoder.flush()]


def read_packets(directory, *spec):
    return list(filter(None, Video(write_stream(directory, StreamSpec(*spec))).read_packets()))


@settings(max_examples=60)
@given(STREAM_SPECS, st.integers(0, 63))
def test_frames_and_their_times_are_ffmpegs_from_any_start(tmp_path_factory, spec, start):
    path = write_stream(tmp_path_factory.mktemp("stream"), spec)
    expected_times = decode_with_ffmpeg(path)[1]
    start %= len(expected_times)
    times = assert_reads_intact(path, start)
    np.testing.assert_allclose(np.diff(times), np.diff(expected_times[start:]), atol=1e-3)


@pytest.mark.parametrize("start", [0, 9])
@pytest.mark.parametrize("suffix", [".asf", ".mpg", ".avi", ".flv"])
def test_b_frames_in_containers_without_display_times(tmp_path, suffix, start):
    times = assert_reads_intact(
        encode_video(tmp_path / f"a{suffix}", SCENE.render_frames(50)), start
    )
    assert (np.diff(times) > 0).all()
    assert times[-1] - times[0] == pytest.approx((49 - start) / 25, abs=0.15)


@pytest.mark.parametrize("start", [0, 3])
def test_two_fields_are_one_frame(tmp_path, start):
    times = assert_reads_intact(write_field_coded_stream(tmp_path / "a.ts", 8), start)
    assert times == pytest.approx(np.arange(start, 8) / 25)


@pytest.mark.parametrize("start", [0, 70])
@pytest.mark.parametrize("encoder", ENCODERS)
def test_concatenated_transport_streams(tmp_path, encoder, start):
    path = write_stream(tmp_path, StreamSpec(encoder, "open", "ts"))
    path.write_bytes(2 * path.read_bytes())
    assert len(assert_reads_intact(path, start)) == 128 - start


@pytest.mark.parametrize("gop", ["open", "intra refresh"])
@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_decoding_can_start_at_every_keyframe(tmp_path, gop, container):
    packets = read_packets(tmp_path, "libx264", gop, container)
    indices = [index for index, packet in enumerate(packets[:40]) if packet.keyframe]
    assert len(indices) == 4
    for index in indices:
        assert not any(
            frame.error or frame.corrupt for frame in decode_packets(packets[index:])[12:]
        )


@pytest.mark.parametrize("gop", ["no B-frames", "closed", "open"])
@pytest.mark.parametrize("encoder", ENCODERS)
@pytest.mark.parametrize("remaining_fraction", [0, 0.6])
def test_every_wrong_frame_is_marked_and_later_gops_are_not(
    tmp_path, encoder, gop, remaining_fraction
):
    packets = read_packets(tmp_path, encoder, gop)
    expected = decode_packets(packets)
    sizes = [len(packet.data) for packet in packets]
    # FFmpeg does not always detect the truncation of a small H.265 picture.
    largest_count = 2 if encoder == "libx264" else 1
    indices = (
        np.argsort(sizes[12:24])[-largest_count:] + 12 if remaining_fraction else range(12, 24)
    )
    for index in indices:
        data = packets[index].data[: int(remaining_fraction * sizes[index])]
        frames = decode_packets(
            [*packets[:index], packets[index]._replace(data=data), *packets[index + 1 :]]
        )
        assert [frame.timestamp_s for frame in frames] == [frame.timestamp_s for frame in expected]
        is_marked = [bool(frame.error or frame.corrupt) for frame in frames]
        assert any(is_marked) and not any(is_marked[:9] + is_marked[36:]), index
        for frame, intact, marked in zip(frames, expected, is_marked, strict=True):
            assert marked or np.array_equal(frame.to_bgr(), intact.to_bgr()), index


@pytest.mark.parametrize("suffix", [".mp4", ".avi"])
def test_damage_in_one_of_several_slices_is_marked(tmp_path, suffix):
    path = encode_video(
        tmp_path / f"a{suffix}", SCENE.render_frames(30), thread_count=3, thread_type="SLICE"
    )
    corrupt_packet(path, 12, start_fraction=0.9)
    frames = list(Video(path).read_frames())
    assert [frame.corrupt for frame in frames] == [12 <= index < 24 for index in range(30)]


def test_frames_after_a_missing_reference_are_corrupt(tmp_path):
    packets = read_packets(tmp_path, "libx264", "no B-frames")
    frames = decode_packets(packets[:15] + packets[16:])
    assert [i for i, frame in enumerate(frames) if frame.corrupt] == list(range(15, 23))


@pytest.mark.parametrize("index", [1, 10])
def test_intact_frames_before_a_long_loss_keep_their_positions(tmp_path, index):
    packets = read_packets(tmp_path, "libx265", "one keyframe")
    packets[index] = packets[index]._replace(data=b"")
    frames = decode_packets(hide_first_frames(packets, None))
    assert [bool(frame.error) for frame in frames] == [False] * index + [True] * (64 - index)


def test_malformed_sei_does_not_lose_an_hevc_frame(tmp_path):
    packets = read_packets(tmp_path, "libx265")
    sei = b"\0\0\1\x4e\1\5\xff\xf0\x80"
    frames = decode_packets([packet._replace(data=sei + packet.data) for packet in packets])
    assert [bool(frame.error or frame.corrupt) for frame in frames] == [False] * 64


def test_damaged_first_keyframe_does_not_shift_frames(tmp_path):
    corrupt_packet(path := encode_video(tmp_path / "a.mp4", SCENE.render_frames(30)), 0)
    frames = list(Video(path).read_frames())
    assert [bool(frame.error) for frame in frames] == [True] * 12 + [False] * 18


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_mirrored_display_matrix_is_applied(tmp_path, codec, degrees):
    stored = np.rot90(SCENE.render_frame(0)[:, ::-1], -degrees // 90)
    path = encode_video(tmp_path / "a.mp4", [stored], codec, rotation=degrees, mirrored=True)
    [image] = Video(path)
    assert cv2.absdiff(image, SCENE.render_frame(0)).mean() < 5


def test_unreadable_image_in_a_directory_is_one_lost_frame(tmp_path):
    for index in range(4):
        cv2.imwrite(str(tmp_path / f"{index}.png"), SCENE.render_frame(index))
    (tmp_path / "2.png").write_bytes(b"")
    errors = [frame.error for frame in Video(tmp_path).read_frames()]
    assert [bool(error) for error in errors] == [False, False, True, False]
    assert "2.png" in str(errors[2])


def test_stop_ends_the_reading_of_a_directory(tmp_path):
    for index in range(3):
        cv2.imwrite(str(tmp_path / f"{index}.png"), SCENE.render_frame(index))
    video = Video(tmp_path)
    frames = video.read_frames()
    next(frames)
    video.stop()
    assert list(frames) == []
