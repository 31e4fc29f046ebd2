"""Real RTSP cameras on loopback: mediamtx, fed with generated scenes in real time."""

import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Self

import av
import cv2
import numpy as np

from siamfast_testing.network import find_free_address, is_listening
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene

FPS = 15


@contextmanager
def run_rtsp_server() -> Iterator[str]:
    """Yield the server's URL. Any path under it can be published and read."""
    address = find_free_address()
    disabled_protocols = "".join(f"{name}: false\n" for name in ("rtmp", "hls", "webrtc", "srt"))
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "mediamtx.yml").write_text(
            f"rtspAddress: {address}\nrtspTransports: [tcp]\nlogLevel: error\nreadTimeout: 60s\n"
            f"{disabled_protocols}paths:\n  all_others:\n"
        )
        with subprocess.Popen(["mediamtx"], cwd=directory) as process:
            try:
                wait_until(lambda: is_listening(address), "mediamtx to start", timeout_s=20)
                yield f"rtsp://{address}"
            finally:
                process.kill()


class RtspCamera:
    """Publishes a scene, which is static until `start_motion` and then follows the wall clock."""

    def __init__(self, url: str, scene: Scene) -> None:
        self.url, self.scene = url, scene
        self.is_stalled = False
        """While true, the camera stays connected but sends no packets."""
        self._motion_start_time: float | None = None
        self._disconnect_requested = threading.Event()
        self._thread: threading.Thread | None = None

    @property
    def frame_index(self) -> int:
        return (
            int((time.monotonic() - self._motion_start_time) * FPS)
            if self._motion_start_time
            else 0
        )

    def start_motion(self) -> None:
        self._motion_start_time = time.monotonic()

    def connect(self, scale: float = 1) -> None:
        self._disconnect_requested.clear()
        has_sent_frame = threading.Event()
        self._thread = threading.Thread(
            target=self._publish_stream, args=(scale, has_sent_frame), daemon=True
        )
        self._thread.start()
        wait_until(has_sent_frame.is_set, "the camera to connect", timeout_s=20)

    def disconnect(self) -> None:
        self._disconnect_requested.set()
        if self._thread:
            self._thread.join()

    def __enter__(self) -> Self:
        self.connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def _publish_stream(self, scale: float, has_sent_frame: threading.Event) -> None:
        with (
            suppress(av.FFmpegError),
            av.open(self.url, "w", "rtsp", options={"rtsp_transport": "tcp"}) as container,
        ):
            options = {"preset": "ultrafast", "tune": "zerolatency", "g": str(FPS), "threads": "1"}
            stream = container.add_stream("libx264", FPS, options)
            stream.cctx.height, stream.cctx.width = (
                round(side * scale) for side in self.scene.render_frame(0).shape[:2]
            )
            start_time, frame_number = time.monotonic(), 0
            while not self._disconnect_requested.wait(
                max(start_time + frame_number / FPS - time.monotonic(), 0)
            ):
                if not self.is_stalled:
                    image = cv2.resize(
                        self.scene.render_frame(self.frame_index),
                        (stream.cctx.width, stream.cctx.height),
                    )
                    frame = av.VideoFrame.from_ndarray(np.asarray(image, np.uint8), "bgr24")
                    frame.pts, frame.time_base = frame_number, Fraction(1, FPS)
                    container.mux(stream.encode(frame))
                    has_sent_frame.set()
                frame_number = max(frame_number + 1, int((time.monotonic() - start_time) * FPS))
