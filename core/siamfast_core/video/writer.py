"""Write a video file that preserves timestamps and frame size, and plays even if truncated."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import atomic_write, convert_write_errors
from siamfast_core.types import Pixels

CODECS_BY_SUFFIX = {
    ".avi": "mjpeg",
    ".mkv": "libx264",
    ".mov": "libx264",
    ".mp4": "libx264",
    ".webm": "libvpx",
}
MAX_GAP_S, MAX_GAP_FRAMES = 300.0, 50_000
"""A longer step is a clock jump. AVI cannot store a gap of more than 60,000 frames."""
MIN_STEP_S = 0.001
"""The resolution of Matroska's and WebM's timestamps."""
MAX_BURST_STEP_S = 0.002
_CODEC_OPTIONS = {
    "libx264": {"preset": "veryfast", "crf": "21"},
    "libvpx": {"deadline": "realtime", "crf": "10", "b": "20M"},
    "mjpeg": {"qmin": "3", "qmax": "3"},
}
# An unfragmented MP4 is unreadable until its index is written, which a full disk prevents.
_FRAGMENT_OPTIONS = {"movflags": "delay_moov+default_base_moof", "frag_duration": "1000000"}
_TIME_BASE = Fraction(1, 90_000)


class Timeline:
    """Maps source timestamps to increasing output times that start at 0."""

    def __init__(self, fps: float) -> None:
        self._interval_s = 1 / fps
        self._max_gap_s = max(min(MAX_GAP_S, MAX_GAP_FRAMES / fps), 10 / fps)
        self._max_burst_step_s = min(MAX_BURST_STEP_S, self._interval_s / 4)
        self._last_timestamp_s: float | None = None
        self._offset_s, self._time_s = 0.0, -self._interval_s

    def map_timestamp(self, timestamp_s: float | None, next_timestamp_s: float | None) -> float:
        """Return the next frame's output time. `next_timestamp_s` identifies a single outlier."""
        last_s, default_s = self._last_timestamp_s, self._time_s + self._interval_s
        if timestamp_s is None:
            self._time_s = default_s
            return default_s
        if last_s is not None and next_timestamp_s is not None:
            is_in_order = last_s <= timestamp_s <= next_timestamp_s
            if last_s <= next_timestamp_s and not is_in_order:
                timestamp_s = (last_s + next_timestamp_s) / 2
        if last_s is None or not 0 <= timestamp_s - last_s <= self._max_gap_s:
            self._offset_s, self._time_s = default_s - timestamp_s, default_s
        elif timestamp_s - last_s < self._max_burst_step_s:
            self._time_s = default_s
        else:
            self._time_s = max(timestamp_s + self._offset_s, self._time_s + MIN_STEP_S)
        self._last_timestamp_s = timestamp_s
        return self._time_s


class VideoEncoder:
    """Encodes BGR frames into `path`, scaled to the first one's size. Errors name `name`."""

    def __init__(
        self, path: Path, name: Path, fps: float, sample_aspect_ratio: Fraction | None = None
    ) -> None:
        suffix = name.suffix.lower()
        if suffix not in CODECS_BY_SUFFIX:
            raise InvalidInput(
                f"cannot write {name}: a video's name must end in {', '.join(CODECS_BY_SUFFIX)}"
            )
        self._path, self._name, self._codec = path, name, CODECS_BY_SUFFIX[suffix]
        self._rate = Fraction(fps).limit_denominator(10_000)
        self._sample_aspect_ratio = sample_aspect_ratio
        # AVI supports only a constant rate.
        self._time_base = 1 / self._rate if self._codec == "mjpeg" else _TIME_BASE
        self._is_fragmented = suffix in (".mp4", ".mov")
        options = {"flush_packets": "1"} | (_FRAGMENT_OPTIONS if self._is_fragmented else {})
        self._container = av.open(os.path.abspath(path), "w", container_options=options)
        self._stream: av.VideoStream | None = None
        self._is_closed = False
        self._timeline, self._last_pts = Timeline(fps), -1
        self._pending: tuple[av.VideoFrame, float | None] | None = None

    def write(self, image: Pixels, timestamp_s: float | None = None) -> None:
        """Add a frame. It is encoded when the next frame's timestamp is known."""
        with self._close_on_error():
            stream = self._stream = self._stream or self._add_stream(image)
            self._encode_pending(stream, timestamp_s)
        pixels = np.asarray(cv2.resize(image, (stream.cctx.width, stream.cctx.height)), np.uint8)
        self._pending = av.VideoFrame.from_ndarray(pixels, "bgr24"), timestamp_s

    def finish(self) -> None:
        """Flush the encoder and write the index. Does nothing after a failed write."""
        if self._is_closed:
            return
        if self._stream is None:
            raise InvalidInput(f"there is no frame to write to {self._name}")
        with self._close_on_error():
            self._encode_pending(self._stream, None)
            self._container.mux(self._stream.encode(None))
            self._container.close()
        self._is_closed = True
        if self._is_fragmented:
            # With no disk space for the copy, the fragmented file is still complete and valid.
            with suppress(InvalidInput, av.FFmpegError):
                _defragment(self._path)

    def close(self) -> None:
        self._is_closed = True
        with suppress(av.FFmpegError):
            self._container.close()

    @contextmanager
    def _close_on_error(self) -> Iterator[None]:
        try:
            with convert_write_errors(self._name, av.FFmpegError):
                yield
        except InvalidInput:
            self.close()
            raise

    def _encode_pending(self, stream: av.VideoStream, next_timestamp_s: float | None) -> None:
        if self._pending:
            (frame, timestamp_s), self._pending = self._pending, None
            time_s = self._timeline.map_timestamp(timestamp_s, next_timestamp_s)
            frame.pts = self._last_pts = max(round(time_s / self._time_base), self._last_pts + 1)
            frame.time_base = self._time_base
            self._container.mux(stream.encode(frame))

    def _add_stream(self, first_image: Pixels) -> av.VideoStream:
        codec, (height, width) = self._codec, first_image.shape[:2]
        stream = self._container.add_stream(
            codec, self._rate, _CODEC_OPTIONS[codec], time_base=self._time_base
        )
        assert isinstance(stream, av.VideoStream)
        context = stream.cctx
        context.width, context.height, context.time_base = width, height, self._time_base
        if self._sample_aspect_ratio:
            context.sample_aspect_ratio = self._sample_aspect_ratio
        # H.264 supports 4:2:0 chroma subsampling only if both sides are even.
        is_odd = codec == "libx264" and (width % 2 or height % 2)
        context.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv444p" if is_odd else "yuv420p"
        if codec != "mjpeg":
            # The conversion is BT.601's, and a player would assume BT.709 for large frames.
            context.colorspace = 6
        return stream


@contextmanager
def open_video_writer(path: Path, fps: float) -> Iterator[Callable[..., None]]:
    """Yield `VideoEncoder.write`. The file replaces `path` only if the block succeeds."""
    with (
        atomic_write(path) as temporary_path,
        closing(VideoEncoder(temporary_path, path, fps)) as encoder,
    ):
        yield encoder.write
        encoder.finish()


def is_playable(path: Path) -> bool:
    """Return whether the first frame of a possibly truncated video can be decoded."""
    with suppress(av.FFmpegError, IndexError), av.open(os.path.abspath(path)) as container:
        return next(container.decode(video=0), None) is not None
    return False


def _defragment(path: Path) -> None:
    """Remux an MP4 with one index at its start, which every player and editor can seek in."""
    with (
        atomic_write(path) as temporary_path,
        av.open(os.path.abspath(path)) as source,
        av.open(str(temporary_path), "w", container_options={"movflags": "faststart"}) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.time_base = _TIME_BASE
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
