"""Live sources on loopback: pacing, arrival times, frozen video and TLS."""

import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import trustme

from siamfast_core.errors import InvalidInput
from siamfast_core.video import Video, connection
from tests.streams import SCENE, StreamSpec, write_stream
from tests.video_files import encode_video


@contextmanager
def serve_http(respond, tls_context=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            with suppress(OSError, av.FFmpegError):
                respond(self)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls_context:
            server.socket = tls_context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def send_body(handler, body):
    handler.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


@pytest.fixture
def fake_clock(monkeypatch):
    """The connection's clock, which advances only when it sleeps or the test sets it."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    clock.sleep = lambda duration_s: setattr(clock, "now", clock.now + duration_s)
    monkeypatch.setattr(connection, "time", clock)
    return clock


def test_live_hls_segment_is_delivered_at_its_frame_rate(tmp_path, fake_clock):
    segment = encode_video(tmp_path / "0.ts", SCENE.render_frames(64)).read_bytes()
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2.56,\n0.ts\n"
    with serve_http(
        lambda handler: send_body(handler, segment if handler.path.endswith(".ts") else playlist)
    ) as address:
        video = Video(f"http://{address}/live.m3u8")
        arrival_times = [fake_clock.now for _ in islice(video.read_packets(), 40)]
    assert video.is_live
    assert np.diff(arrival_times[5:]) == pytest.approx(0.04 / connection.PLAYBACK_SPEED)


def test_mjpeg_frames_are_stamped_on_arrival(fake_clock):
    jpeg = cv2.imencode(".jpg", SCENE.render_frame(0))[1].tobytes()
    part = b"--x\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%s\r\n" % (
        len(jpeg),
        jpeg,
    )
    header = b"HTTP/1.0 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=x\r\n\r\n"
    timestamps = []
    with serve_http(lambda handler: handler.wfile.write(header + 10 * part)) as address:
        for frame in islice(Video(f"http://{address}/video").read_frames(), 6):
            timestamps.append(frame.timestamp_s)
            fake_clock.now += 0.2
    assert timestamps == pytest.approx(0.2 * np.arange(6))


def test_frozen_video_with_running_audio_reconnects(monkeypatch, caplog):
    monkeypatch.setattr(connection, "READ_TIMEOUT_S", 1.0)

    def stream_camera(handler):
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        options = {"flush_packets": "1", "max_interleave_delta": "1"}
        with av.open(handler.wfile, "w", "mpegts", container_options=options) as container:
            video = container.add_stream("libx264", 25, {"tune": "zerolatency"})
            video.cctx.width, video.cctx.height = 160, 128
            audio = container.add_stream("mp2", 32_000, layout="mono")
            for index in count():
                if index < 50:
                    frame = av.VideoFrame.from_ndarray(SCENE.render_frame(index), "bgr24")
                    container.mux(video.encode(frame))
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 1280), np.int16), "s16", "mono")
                samples.sample_rate, samples.pts = 32_000, 1280 * index
                container.mux(audio.encode(samples))
                time.sleep(0.002)

    with serve_http(stream_camera) as address:
        frames = list(islice(Video(f"http://{address}/live").read_frames(), 60))
    assert len(frames) == 60 and "it sent no video for 1 s" in caplog.text


@pytest.fixture
def certificate(tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(path := tmp_path / "camera.pem")
    return SimpleNamespace(context=context, path=path)


def test_https_certificate_is_rejected_until_it_is_trusted(tmp_path, certificate):
    body = write_stream(tmp_path, StreamSpec(container="mkv")).read_bytes()
    with serve_http(lambda handler: send_body(handler, body), certificate.context) as address:
        with pytest.raises(InvalidInput, match=r"certificate is not trusted.*--camera-ca"):
            Video(f"https://{address}/a.mkv")
        assert len(list(Video(f"https://{address}/a.mkv", ca_file=certificate.path))) == 64


def test_rtsps_certificate_is_rejected_until_it_is_trusted(certificate):
    requests = []

    def accept_connections(listener):
        while not any(requests):
            with (
                suppress(OSError),
                listener.accept()[0] as tcp_socket,
                certificate.context.wrap_socket(tcp_socket, server_side=True) as tls_socket,
            ):
                requests.append(tls_socket.recv(7))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept_connections, args=[listener], daemon=True).start()
        url = f"rtsps://admin:hunter2@127.0.0.1:{listener.getsockname()[1]}/live"
        with pytest.raises(InvalidInput, match="certificate is not trusted") as exception_info:
            Video(url)
        assert not any(requests) and "hunter2" not in str(exception_info.value)
        # This listener closes the connection after the camera's first request.
        with pytest.raises(InvalidInput, match="cannot open") as exception_info:
            Video(url, ca_file=certificate.path)
    assert b"OPTIONS" in requests and "not trusted" not in str(exception_info.value)
