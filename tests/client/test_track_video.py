"""Videos through a real server: as packets if the codec allows, and otherwise as frames."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

from siamfast_client import AsyncClient, Detections, InvalidInput, TargetState
from siamfast_client.transport.resumable_stream import ResumableStream
from siamfast_core.video import Video
from siamfast_core.video.decoder import Decoder
from tests.client.test_resume import replace_server
from tests.server.harness import assert_same_targets, create_reference_tracker
from tests.video_files import FPS, SCENE, corrupt_packet, encode_video

FRAME_COUNT = 40


@pytest.fixture
def video_path(tmp_path):
    return encode_video(tmp_path / "clip.mp4", SCENE.render_frames(FRAME_COUNT))


def assert_tracks_scene(results, count=FRAME_COUNT):
    assert [result.frame_id for result in results] == list(range(count))
    assert [result.timestamp_s for result in results] == pytest.approx(np.arange(count) / FPS)
    np.testing.assert_allclose(results[-1].boxes, SCENE.get_boxes(count - 1), atol=4)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mp4", "libx265"),
        ("a.ts", "libx264"),
        ("a.mkv", "libx265"),
        ("a.h264", "libx264"),
        ("a.avi", "mpeg4"),
        ("a.webm", "libvpx"),
    ],
)
def test_each_frame_gets_one_result_in_display_order_as_in_process(server, tmp_path, name, codec):
    path = encode_video(tmp_path / name, SCENE.render_frames(FRAME_COUNT), codec)
    results = list(server.open_session().track_video(path, SCENE.get_boxes(0)))
    assert_tracks_scene(results)
    for result, expected_result in zip(
        results, create_reference_tracker().track_video(path, SCENE.get_boxes(0)), strict=True
    ):
        assert_same_targets(result, expected_result, atol=1.5)


def test_packets_are_sent_unchanged_and_only_the_first_are_decoded(server, video_path, monkeypatch):
    sizes, submit = [], ResumableStream.submit_request
    monkeypatch.setattr(
        ResumableStream,
        "submit_request",
        lambda stream, request: sizes.append(request.ByteSize()) or submit(stream, request),
    )
    threads, decode = [], Decoder.decode

    def record_thread(*arguments, **options):
        threads.append(threading.current_thread().name)
        return decode(*arguments, **options)

    monkeypatch.setattr(Decoder, "decode", record_thread)
    assert_tracks_scene(list(server.open_session().track_video(video_path, SCENE.get_boxes(0))))
    assert sum(sizes) < 1.2 * video_path.stat().st_size
    assert 1 <= threads.count("siamfast-sender") <= 3


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_boxes_and_images_are_upright(server, tmp_path, degrees):
    stored_images = (np.rot90(image, -degrees // 90) for image in SCENE.render_frames(FRAME_COUNT))
    path = encode_video(tmp_path / "phone.mp4", stored_images, rotation=degrees)
    results = list(server.open_session().track_video(path, SCENE.get_boxes(0), images=True))
    assert_tracks_scene(results)
    assert np.abs(results[7].image - SCENE.render_frame(7).astype(int)).mean() < 5


@pytest.mark.parametrize("detect_every", [None, 5], ids=["background", "synchronous"])
def test_a_detector_starts_the_targets(server, video_path, detect_every):
    decoded_images = np.array(list(Video(video_path)), int)

    def detect(image):
        index = np.abs(decoded_images - image).mean((1, 2, 3)).argmin()
        return Detections(SCENE.get_boxes(index), [0.9, 0.9], [3, 4])

    results = list(
        server.open_session().track_video(video_path, detector=detect, detect_every=detect_every)
    )
    assert_tracks_scene(results)
    assert (results[-1].ids.tolist(), results[-1].class_ids.tolist()) == ([1, 2], [3, 4])
    assert not any(result.detections_error for result in results)


@pytest.mark.parametrize("crash", [False, True], ids=["drain", "crash"])
@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_restarts_lose_and_repeat_no_frame(serve, tmp_path, codec, crash):
    path, server, results = (
        encode_video(tmp_path / "a.mp4", SCENE.render_frames(130), codec),
        serve(),
        [],
    )
    for result in server.open_session().track_video(path, SCENE.get_boxes(0)):
        results.append(result)
        if result.frame_id in (1, 17, 54, 71, 108):
            server = replace_server(serve, server, crash)
    assert_tracks_scene(results, 130)
    for result, expected_result in zip(
        results, create_reference_tracker().track_video(path, SCENE.get_boxes(0)), strict=True
    ):
        assert_same_targets(result, expected_result)


def test_damaged_packet_is_reported_and_other_frames_are_tracked(server, video_path):
    corrupt_packet(video_path, 15)
    results = list(server.open_session().track_video(video_path, SCENE.get_boxes(0)))
    assert_tracks_scene(results)
    assert 1 <= sum("damaged" in str(result.error) for result in results) <= 12


def test_a_video_can_start_between_keyframes(server, video_path):
    results = list(
        server.open_session().track_video(Video(video_path, start=17), SCENE.get_boxes(17))
    )
    assert [result.timestamp_s for result in results] == pytest.approx(
        np.arange(17, FRAME_COUNT) / FPS
    )
    np.testing.assert_allclose(results[-1].boxes, SCENE.get_boxes(FRAME_COUNT - 1), atol=4)


def test_session_accepts_another_video_after_an_early_exit(server, video_path):
    session = server.open_session()
    assert len(list(itertools.islice(session.track_video(video_path), 5))) == 5
    results = list(session.track_video(video_path, SCENE.get_boxes(0)))
    assert len(results) == FRAME_COUNT and (results[-1].states == TargetState.TRACKED).all()


def test_invalid_boxes_are_rejected(server, video_path):
    with pytest.raises(InvalidInput, match="outside"):
        list(server.open_session().track_video(video_path, [[900, 900, 950, 950]]))


def test_asyncio_client_tracks_a_video(server, video_path):
    async def collect_results():
        async with AsyncClient(server.address) as client, client.session() as session:
            return [result async for result in session.track_video(video_path, SCENE.get_boxes(0))]

    assert_tracks_scene(asyncio.run(collect_results()))


@pytest.mark.parametrize("degrees", [0, 90])
def test_mirrored_video_is_tracked_as_displayed(server, tmp_path, degrees):
    stored_images = (
        np.rot90(image[:, ::-1], -degrees // 90) for image in SCENE.render_frames(FRAME_COUNT)
    )
    path = encode_video(tmp_path / "selfie.mp4", stored_images, rotation=degrees, mirrored=True)
    assert_tracks_scene(list(server.open_session().track_video(path, SCENE.get_boxes(0))))


@pytest.mark.parametrize("colorspace", [1, 6, 7, 9], ids=["BT.709", "BT.601", "240M", "BT.2020"])
def test_server_color_conversion_matches_ffmpeg(server, tmp_path, colorspace):
    image = np.full((144, 256, 3), (30, 200, 40), np.uint8)
    path, jobs = encode_video(tmp_path / "a.mp4", [image], colorspace=colorspace), []
    server.engine.before_step = jobs.extend
    [result] = server.open_session().track_video(path, images=True)
    np.testing.assert_allclose(jobs[-1].image.thumbnail.pixels, result.image.astype(int), atol=3)
