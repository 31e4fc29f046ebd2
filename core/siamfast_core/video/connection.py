"""One open video file or camera connection."""

import os
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import av
from av.bitstream import BitStreamFilterContext
from av.codec.context import Flags2

from siamfast_core.errors import InvalidInput
from siamfast_core.tls import probe_tls
from siamfast_core.video.bitstream import (
    ANNEX_B_PREFIXES,
    UNREADABLE_HEADER,
    HeaderParser,
    convert_extradata,
)
from siamfast_core.video.decoder import configure_threads
from siamfast_core.video.packets import (
    SENDABLE_CODECS,
    UPRIGHT,
    DecodedFrame,
    Orientation,
    Packet,
)

DEFAULT_FPS = 25.0
CONNECT_TIMEOUT_S = 10.0
READ_TIMEOUT_S = 5.0
PLAYLIST_READ_TIMEOUT_S = 30.0
"""A live playlist delivers nothing for a whole segment."""
PLAYBACK_SPEED = 1.1
"""Of a live playlist. Above 1, so that the latency that a stall adds is recovered."""
MAX_PLAYBACK_STEP_S = 1.0
MAX_READ_ERRORS = 100
_PLAYLIST_FORMATS = {"hls", "dash"}
_NO_TIMESTAMP_FORMATS = {"mpjpeg", "mjpeg", "jpeg_pipe", "h264", "hevc"}
_NO_DISPLAY_TIME_FORMATS = {"avi", "mpeg", "h264", "hevc"}
"""Formats that lack some or all display times. Their frames are decoded by the client."""
_TLS_PORTS = {"rtsps": 322, "https": 443, "rtmps": 443}
_READ_TIMEOUT_MESSAGE = "it sent no video for {:g} s"


class OpenError(InvalidInput):
    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class Connection:
    def __init__(self, source: str, name: str, ca_file: str | Path | None = None) -> None:
        self._is_url = "://" in source
        is_playlist = ".m3u8" in source or ".mpd" in source
        self._read_timeout_s = PLAYLIST_READ_TIMEOUT_S if is_playlist else READ_TIMEOUT_S
        options = {"rtsp_flags": "prefer_tcp"} | ({"ca_file": str(ca_file)} if ca_file else {})
        try:
            # FFmpeg would parse what precedes a colon in a relative path as a protocol.
            self._container = av.open(
                source if self._is_url else os.path.abspath(source),
                options=options,
                timeout=(CONNECT_TIMEOUT_S, self._read_timeout_s) if self._is_url else None,
            )
        except av.FFmpegError as error:
            reason = _describe_open_error(error, source, ca_file)
            raise OpenError(f"cannot open {name} as a video: {reason}", reason) from None
        stream = self._container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.cctx is None:
            self.close()
            reason = "it has no video stream that FFmpeg decodes"
            raise OpenError(f"cannot open {name} as a video: {reason}", reason)
        self._stream, self._format = stream, self._container.format.name
        rate = stream.average_rate or stream.guessed_rate
        self.fps = float(rate) if rate and 0 < rate <= 1000 else DEFAULT_FPS
        self.frame_count = stream.frames or None
        self.is_live = self._is_url and not self._container.duration
        self.codec = stream.cctx.name
        self.is_sendable = (
            self.codec in SENDABLE_CODECS and self._format not in _NO_DISPLAY_TIME_FORMATS
        )
        aspect = stream.sample_aspect_ratio
        self.stored_aspect_ratio = (
            Fraction(aspect.numerator, aspect.denominator) if aspect else Fraction(1)
        )
        """A pixel's width over its height, before any rotation."""
        self.read_error: str | None = None
        """Why reading stopped before the end."""

    def read_packets(self) -> Iterator[Packet]:
        """Yield packets from the first keyframe on. The first displayed frame is at about 0 s."""
        stream, parser = self._stream, HeaderParser(self.codec)
        extradata, annex_b_filter = stream.cctx.extradata or b"", None
        if extradata and not extradata.startswith(ANNEX_B_PREFIXES):
            annex_b_filter = BitStreamFilterContext(f"{self.codec}_mp4toannexb", stream)
            extradata = convert_extradata(self.codec, extradata)
        parser.parse_packet(extradata)
        start_pts, timestamp_s = None, -1 / self.fps
        orientation = UPRIGHT if self.is_live else None
        for index, packet in enumerate(self._demux()):
            keyframe, hidden, pts, data = packet.is_keyframe, packet.is_discard, packet.pts, b""
            if keyframe and orientation is None:
                orientation = self._probe_orientation(packet)
            with suppress(av.FFmpegError):
                parts = annex_b_filter.filter(packet) if annex_b_filter else [packet]
                data = b"".join(map(bytes, parts))
            header = parser.parse_packet(data)
            # FFmpeg clears the flag of a file's first keyframe if it cannot parse it.
            keyframe |= index == 0 and annex_b_filter is not None and header == UNREADABLE_HEADER
            if start_pts is None:
                if not keyframe:
                    continue
                # A trimmed file starts with pictures that are not displayed.
                start_pts = 0 if hidden else pts or 0
            if header.is_second_field or not (header.has_picture or keyframe):
                keyframe, hidden = False, True
            elif pts is None or not stream.time_base:
                # A camera's first picture often has no timestamp, and the others count from it.
                timestamp_s += 1 / self.fps
            else:
                timestamp_s = float((pts - start_pts) * stream.time_base)
            if keyframe and data:
                data = parser.get_missing_parameter_sets() + data
            yield Packet(self.codec, data, timestamp_s, keyframe, orientation or UPRIGHT, hidden)

    def read_frames(self) -> Iterator[DecodedFrame]:
        """Yield decoded frames, for a video that is not sent as packets."""
        uses_arrival_time = self.is_live and self._format in _NO_TIMESTAMP_FORMATS
        start_s, timestamp_s, is_corrupt = None, -1 / self.fps, False
        for frame in self._decode_frames():
            time_s = time.monotonic() if uses_arrival_time else frame.time if frame else None
            if start_s is None and time_s is not None:
                start_s = time_s - (timestamp_s + 1 / self.fps)
            step_s = 0.0 if time_s is None or start_s is None else time_s - start_s - timestamp_s
            # A decrease below 1 s indicates a decoding timestamp, and a larger one a clock reset.
            timestamp_s += 1 / self.fps if -1 < step_s <= 0 else step_s
            if frame is None:
                is_corrupt = True
                yield DecodedFrame(timestamp_s, None)
            else:
                is_corrupt = frame.is_corrupt or (is_corrupt and not frame.key_frame)
                yield DecodedFrame(timestamp_s, frame, Orientation.from_frame(frame), is_corrupt)

    def close(self) -> None:
        self._container.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _decode_frames(self) -> Iterator[av.VideoFrame | None]:
        """Yield None for a lost frame. Decoding errors before the first keyframe are ignored."""
        configure_threads(self._stream.cctx)
        has_started = False
        for packet in chain(self._demux(), [None]):
            has_started |= bool(packet and packet.is_keyframe)
            try:
                frames: list[av.VideoFrame | None] = [*self._stream.cctx.decode(packet)]
            except av.FFmpegError:
                frames = [None] if packet and has_started else []
            yield from frames

    def _demux(self) -> Iterator[av.Packet]:
        """Yield the video packets. In a file, reading continues after a damaged region."""
        for _ in range(1 if self._is_url else MAX_READ_ERRORS):
            try:
                self.read_error = None
                if self.is_live:
                    yield from self._demux_live()
                else:
                    yield from filter(_has_data, self._container.demux(self._stream))
                return
            except av.ExitError:
                self.read_error = _READ_TIMEOUT_MESSAGE.format(self._read_timeout_s)
            except av.FFmpegError as error:
                self.read_error = error.strerror

    def _demux_live(self) -> Iterator[av.Packet]:
        """FFmpeg's timeout restarts with every packet, so audio would mask a video stall."""
        last_video_time = scheduled_time = time.monotonic()
        last_dts = None
        for packet in filter(_has_data, self._container.demux()):
            now = time.monotonic()
            if packet.stream_index != self._stream.index:
                if now - last_video_time > self._read_timeout_s:
                    self.read_error = _READ_TIMEOUT_MESSAGE.format(self._read_timeout_s)
                    return
                continue
            if self._format in _PLAYLIST_FORMATS and packet.dts is not None:
                # A segment arrives at once, and live mode would skip all but its last frame.
                tick_count = 0 if last_dts is None else max(packet.dts - last_dts, 0)
                step_s = min(float(tick_count * packet.time_base), MAX_PLAYBACK_STEP_S)
                scheduled_time, last_dts = (
                    max(scheduled_time + step_s / PLAYBACK_SPEED, now),
                    packet.dts,
                )
                time.sleep(scheduled_time - now)
            yield packet
            last_video_time = time.monotonic()

    def _probe_orientation(self, keyframe: av.Packet) -> Orientation | None:
        """PyAV exposes a stream's display matrix only on its decoded frames."""
        context, frames = self._stream.cctx, []
        context.flags2 |= Flags2.show_all
        with suppress(av.FFmpegError):
            # A copy, because a decoder drops the frame of a packet that is flagged to discard.
            copy = av.Packet(keyframe.size)
            copy.update(bytes(keyframe))
            frames = [*context.decode(copy), *context.decode(None)]
        context.flush_buffers()
        return Orientation.from_frame(frames[0]) if frames else None


def _has_data(packet: av.Packet) -> bool:
    return packet.size > 0


def _describe_open_error(error: av.FFmpegError, source: str, ca_file: str | Path | None) -> str:
    """Not `str(error)`, which repeats the URL and its password."""
    if isinstance(error, av.ExitError):
        return f"it did not respond within {CONNECT_TIMEOUT_S:g} s"
    with suppress(OSError, ValueError):
        url = urlsplit(source)
        if url.scheme in _TLS_PORTS and url.hostname:
            failure = probe_tls(url.hostname, url.port or _TLS_PORTS[url.scheme], ca_file)
            if isinstance(failure, ssl.SSLCertVerificationError):
                return (
                    f"its TLS certificate is not trusted ({failure.verify_message}); to trust "
                    "one, pass its PEM file as Video(ca_file=...) or --camera-ca"
                )
            if failure:
                return f"the TLS handshake failed ({failure})"
    return str(error.strerror)
