"""Compressed video from an untrusted gRPC client."""

import random

import cv2
import numpy as np
import pytest

from siamfast_core.video import Video
from siamfast_core.video.bitstream import HeaderParser
from siamfast_core.wire import CODEC_NAMES, CODECS
from siamfast_server.decoding.sps import parse_sequence_parameter_sets
from tests.server.harness import create_new_targets, get_boxes, pb
from tests.video_files import SCENE, encode_video

ENCODERS = ["libx264", "libx265"]
END_REQUEST = {"packet": pb.VideoPacket(ends_video=True)}


def read_requests(path, offset_s=0):
    return [
        {
            "timestamp_s": packet.timestamp_s + offset_s,
            "packet": pb.VideoPacket(
                codec=CODECS[packet.codec], data=packet.data, keyframe=packet.keyframe
            ),
        }
        for packet in filter(None, Video(path).read_packets())
    ]


def send_packets(stream, requests):
    return [frame for request in requests for frame in stream.send_and_receive(**request).frames]


@pytest.fixture(params=ENCODERS)
def requests(request, tmp_path):
    packet_requests = read_requests(
        encode_video(tmp_path / "a.mp4", SCENE.render_frames(36), request.param)
    )
    packet_requests[0]["add_targets"] = create_new_targets(SCENE.get_boxes(0))
    return packet_requests


def test_joining_in_mid_stream_gives_errors_until_a_keyframe(server, requests):
    frames = send_packets(server.open_session_stream(), [*requests[5:], END_REQUEST])
    assert [frame.frame_id for frame in frames] == list(range(31))
    assert frames[0].HasField("error") and not any(
        frame.HasField("error") for frame in frames[-20:]
    )


def test_targets_persist_across_lost_packets(server, requests):
    frames = send_packets(
        server.open_session_stream(), [*requests[:14], *requests[17:], END_REQUEST]
    )
    times = [frame.timestamp_s for frame in frames]
    assert len(frames) == 33 and times == sorted(times)
    np.testing.assert_allclose(get_boxes(frames[-1]), SCENE.get_boxes(35), atol=4)


def test_targets_persist_across_a_resolution_change(server, requests, tmp_path):
    upscaled_images = (
        cv2.resize(SCENE.render_frame(index), None, fx=2, fy=2) for index in range(36, 48)
    )
    upscaled_requests = read_requests(
        encode_video(tmp_path / "b.mp4", upscaled_images), offset_s=36 / 25
    )
    frames = send_packets(
        server.open_session_stream(), [*requests, *upscaled_requests, END_REQUEST]
    )
    assert len(frames) == 48
    np.testing.assert_allclose(get_boxes(frames[-1]), 2 * SCENE.get_boxes(47), atol=8)


def test_live_mode_responds_to_skipped_pictures(server, requests):
    stream = server.open_session_stream(drop_late=True)
    with server.engine.block_steps():
        for request in [*requests, END_REQUEST]:
            stream.send(**request)
        assert server.engine.step_blocked.wait(60)
        server.wait_until_decoded()
    frames = [frame for _ in range(37) for frame in stream.receive().frames]
    assert [frame.frame_id for frame in frames] == list(range(36))
    assert any(frame.skipped for frame in frames) and not (frames[0].skipped or frames[-1].skipped)


def test_oversized_picture_is_rejected_before_decoding(serve, requests):
    server = serve(max_frame_pixels=100 * 100)
    stream = server.open_session_stream()
    before = server.get_metric("session_bytes")
    frames = send_packets(stream, [*requests[:3], END_REQUEST])
    assert "--max-frame-pixels" in frames[0].error.message
    assert server.get_metric("session_bytes") == before


def test_decoder_memory_is_reserved_until_its_session_closes(server, requests):
    stream, before = server.open_session_stream(), server.get_metric("session_bytes")
    stream.send_and_receive(**requests[0])
    assert server.get_metric("session_bytes") > before + 16 * 256 * 144
    stream.close()
    server.wait_until_empty()


@pytest.mark.parametrize("codec", ENCODERS)
@pytest.mark.parametrize(
    ("pixel_format", "bytes_per_pixel"), [("yuv420p", 1.5), ("yuv444p", 3), ("yuv420p10le", 3)]
)
def test_the_declared_size_is_read_from_a_keyframe(tmp_path, codec, pixel_format, bytes_per_pixel):
    path = encode_video(
        tmp_path / "a.mp4", SCENE.render_frames(2), codec, pixel_format=pixel_format
    )
    first = next(Video(path).read_packets())
    [sps] = parse_sequence_parameter_sets(first.codec, first.data)
    assert (sps.width, sps.height, sps.bytes_per_pixel) == (256, 144, bytes_per_pixel)


@pytest.mark.parametrize("seed", range(4))
def test_corrupt_stream_gets_every_response_and_affects_no_other_stream(serve, requests, seed):
    server, rng = serve(max_frame_pixels=1920 * 1080), random.Random(seed)
    expected_frames = send_packets(server.open_session_stream(), [*requests, END_REQUEST])
    corrupt_stream, valid_stream, frames, response_count = (
        server.open_session_stream(),
        server.open_session_stream(),
        [],
        0,
    )
    for request in requests:
        for _ in range(4):
            packet = pb.VideoPacket()
            packet.CopyFrom(rng.choice([request, requests[0]])["packet"])
            data = bytearray(packet.data)
            for _ in range(rng.randrange(6)):
                data[min(int(rng.expovariate(0.02)), len(data) - 1)] = rng.randrange(256)
            packet.data = bytes(data[: rng.choice([None, None, rng.randrange(len(data))])])
            packet.codec = rng.choice([packet.codec] * 8 + [*CODECS.values()])
            response_count += len(
                corrupt_stream.send_and_receive(
                    packet=packet, timestamp_s=rng.uniform(-5, 5)
                ).frames
            )
        frames += valid_stream.send_and_receive(**request).frames
    assert response_count + len(corrupt_stream.send_and_receive(**END_REQUEST).frames) == 4 * len(
        requests
    )
    assert [
        frame.targets for frame in [*frames, *valid_stream.send_and_receive(**END_REQUEST).frames]
    ] == [frame.targets for frame in expected_frames]
    assert not server.get_metric("frames_total", outcome="failed")


def to_length_prefixed(data):
    units = [unit.rstrip(b"\0") for unit in data.split(b"\0\0\1")[1:]]
    return b"".join(len(unit).to_bytes(4) + unit for unit in units)


@pytest.mark.parametrize(
    ("defect", "expected"),
    [
        ("length prefixes", "Annex B"),
        ("other codec", "codec is declared as"),
        ("no keyframe", "no keyframe"),
        ("decoding times", "send display times"),
    ],
)
def test_error_names_the_defect_of_a_stream(server, requests, defect, expected):
    for index, request in enumerate(requests):
        packet = request["packet"]
        if defect == "length prefixes":
            packet.data = to_length_prefixed(packet.data)
        elif defect == "other codec":
            packet.codec = sum(CODECS.values()) - packet.codec
        elif defect == "decoding times":
            request["timestamp_s"] = index / 25
    requests = requests[1:9] if defect == "no keyframe" else requests
    frames = send_packets(server.open_session_stream(), [*requests, END_REQUEST])
    messages = [frame.error.message for frame in frames if frame.HasField("error")]
    assert len(frames) == len(requests) and len(messages) >= 8
    assert [message for message in messages if expected not in message] == []


def test_decoding_times_are_reordered_on_request(server, requests):
    for index, request in enumerate(requests):
        request["timestamp_s"], request["packet"].reorder_timestamps = index / 25, True
    frames = send_packets(server.open_session_stream(), [*requests, END_REQUEST])
    assert [frame.timestamp_s for frame in frames] == [index / 25 for index in range(36)]
    np.testing.assert_allclose(get_boxes(frames[-1]), SCENE.get_boxes(35), atol=4)


def test_parameter_sets_in_their_own_packet_yield_no_frame(server, requests):
    first = requests[0]["packet"]
    parser = HeaderParser(CODEC_NAMES[first.codec])
    parser.parse_packet(first.data)
    parser.parse_packet(b"")
    packet = pb.VideoPacket(codec=first.codec, data=parser.get_missing_parameter_sets())
    requests.insert(0, {"packet": packet, "timestamp_s": 0})
    frames = send_packets(server.open_session_stream(), [*requests, END_REQUEST])
    assert [frame.HasField("error") for frame in frames] == [False] * 36


@pytest.mark.parametrize("sent_count", [2, 7, 15, 22])
def test_release_0_4_resumes_with_answered_through_s(server, requests, sent_count):
    """The packets of SDK 0.4.0 have no field that is newer than `answered_through_s`."""
    stream = server.open_session_stream(resumable=True)
    responses = [stream.send_and_receive(**request) for request in requests[:sent_count]]
    frames = [frame for response in responses for frame in response.frames]
    resumed = server.open_stream()
    resumed.send_and_receive(
        session_id=server.server.backend.store.list_sessions()[0].id, resume_after=sent_count + 1
    )
    for request in requests[:sent_count]:
        packet = pb.VideoPacket(answered_through_s=frames[-1].timestamp_s if frames else -np.inf)
        packet.MergeFrom(request["packet"])
        assert not resumed.send_and_receive(**request | {"packet": packet}).frames
    frames += send_packets(resumed, [*requests[sent_count:], END_REQUEST])
    assert [frame.frame_id for frame in frames] == list(range(36))
    assert [frame.timestamp_s for frame in frames] == pytest.approx(np.arange(36) / 25)
    np.testing.assert_allclose(get_boxes(frames[-1]), SCENE.get_boxes(35), atol=4)
