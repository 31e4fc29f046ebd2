import os
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import av
import cv2
import numpy as np
import pytest

from siamfast_core.errors import InvalidInput
from siamfast_core.video import Video, open_video_writer
from siamfast_core.video.redaction import redact_url
from tests import video_files


def write_fade(path, frame_count=4):
    with open_video_writer(path, 12) as write:
        for step in range(frame_count):
            write(np.full((48, 64, 3), 50 * step, np.uint8))


@pytest.mark.parametrize("suffix", [".mp4", ".avi", ".mkv", ".mov", ".webm"])
def test_a_written_video_reads_back_twice(tmp_path, suffix):
    write_fade(tmp_path / f"fade{suffix}")
    video = Video(tmp_path / f"fade{suffix}")
    assert round(video.fps) == 12 and video.frame_count in (4, None)
    for _ in range(2):
        assert [image.mean() for image in video] == pytest.approx([0, 50, 100, 150], abs=6)


def test_frames_of_another_size_are_resized(tmp_path):
    with open_video_writer(tmp_path / "mixed.mp4", 10) as write:
        write(np.zeros((48, 64, 3), np.uint8))
        write(np.zeros((96, 128, 3), np.uint8))
    assert [image.shape for image in Video(tmp_path / "mixed.mp4")] == [(48, 64, 3)] * 2


def test_images_are_in_natural_order_and_other_files_are_ignored(tmp_path):
    for frame_number in (10, 2, 1):
        cv2.imwrite(
            str(tmp_path / f"frame{frame_number}.PNG"), np.full((8, 8), frame_number, np.uint8)
        )
    (tmp_path / "._frame1.png").write_text("resource fork")
    (tmp_path / "notes.txt").write_text("notes")
    assert [image[0, 0].tolist() for image in Video(tmp_path)] == [[1] * 3, [2] * 3, [10] * 3]


def test_a_failed_write_keeps_the_earlier_video(tmp_path):
    path = tmp_path / "out.mp4"
    write_fade(path)
    original_bytes = path.read_bytes()
    with pytest.raises(RuntimeError), open_video_writer(path, 10) as write:
        write(np.zeros((48, 64, 3), np.uint8))
        raise RuntimeError
    assert path.read_bytes() == original_bytes
    assert list(tmp_path.iterdir()) == [path]


def test_unreadable_source_error_names_the_cause(tmp_path):
    (tmp_path / "text.mp4").write_text("not a video")
    for name, expected_message in [
        ("missing.mp4", "does not exist"),
        ("text.mp4", "cannot open"),
        ("", "no im"),
    ]:
        with pytest.raises(InvalidInput, match=expected_message):
            Video(tmp_path / name)


def test_a_file_at_a_url_is_read_once(tmp_path):
    write_fade(tmp_path / "camera.mkv")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            video = Video(f"http://127.0.0.1:{server.server_port}/camera.mkv")
            assert not video.is_live
            assert len(list(video)) == 4
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "url", ["rtsp://admin:hunter2@{}/live", "http://{}/video?password=hunter2", "rtsp://{}/hunter2"]
)
def test_a_camera_password_is_never_shown(url, capfd):
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        host = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with pytest.raises(InvalidInput, match=host) as exception_info:
            Video(url.format(host))
    assert "hunter2" not in str(exception_info.value) + "".join(capfd.readouterr())


def test_redacted_urls_distinguish_channels_and_omit_the_password():
    paths = ["cam/realmonitor?channel=1&subtype=0", "cam/realmonitor?channel=2&subtype=0"]
    paths += ["Streaming/Channels/101", "Streaming/Channels/201", "a_password=hunter2_x", "b"]
    names = [redact_url(f"rtsp://admin:hunter2@recorder:554/{path}") for path in paths]
    assert len(set(names)) == len(paths) and "hunter2" not in "".join(names)
    assert "channel=2" in names[1]


@pytest.mark.parametrize("name", ["2027-01-01T10:00:00.mp4", os.fsdecode(b"caf\xe9.mp4")])
def test_names_with_colons_or_invalid_utf_8_are_written_and_opened(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write_fade(type(tmp_path)(name))
    assert len(list(Video(name))) == 4


def test_mp4_is_h264_with_its_index_first(tmp_path):
    write_fade(path := tmp_path / "out.mp4")
    with av.open(str(path)) as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")


def test_file_with_non_utf_8_tags_is_read(tmp_path):
    path = video_files.encode_video(tmp_path / "a.mp4", video_files.SCENE.render_frames(3))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert len(list(Video(path))) == 3
