"""Decode packets so that each picture yields one frame, or is reported lost, in display order.

A picture is identified by its number in decoding order, and FFmpeg decides the display order.
Timestamps only choose the position of a picture that FFmpeg has demonstrably dropped.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import av
from av.codec.hwaccel import HWAccel

from siamfast_core.video.bitstream import (
    UNREADABLE_HEADER,
    HeaderParser,
    PictureHeader,
    has_valid_sps,
    is_length_prefixed,
    strip_hevc_sei,
)
from siamfast_core.video.packets import DAMAGED, SENDABLE_CODECS, DecodedFrame, Packet

MAX_REORDERED_PICTURES = 20
"""More pictures than either codec may buffer for reordering."""
MAX_DELAYED_FRAMES = 4
"""B-frames that wait for the picture that they refer to, since only its output shows damage."""
_MAX_PICTURE_AGE = 2 * MAX_REORDERED_PICTURES
_CODEC_NAMES = {"h264": "H.264", "hevc": "H.265"}
_NOT_ANNEX_B = "its NAL units have length prefixes (AVCC), and must have Annex B start codes"
_NO_KEYFRAME = "no keyframe with parameter sets has arrived yet"
NOT_RECOVERED = "it needs frames from before the first keyframe"
_NO_PICTURE = "its packet holds no frame of its own, so it cannot carry targets or detections"
_NOT_DISPLAY_TIMES = (
    "the video has B-frames, and timestamp_s is in decoding order; "
    "send display times, or set reorder_timestamps"
)


@dataclass(slots=True, eq=False)
class _Picture[Tag]:
    number: int
    packet: Packet
    """Without its data."""
    tag: Tag
    header: PictureHeader
    timestamp_s: float
    keyframe_number: int
    """Of the last keyframe before it in decoding order."""
    may_reorder_timestamps: bool
    has_failed: bool = False
    loss_reason: str | None = None
    frame: av.VideoFrame | None = None

    def precedes(self, keyframe: "_Picture[Tag]") -> bool:
        """Whether it is one of the leading pictures of `keyframe`."""
        return self.header.is_leading and self.keyframe_number == keyframe.number


def open_codec(codec: str, hardware: HWAccel | None = None) -> av.VideoCodecContext:
    context = av.CodecContext.create(codec, "r", hardware)
    assert isinstance(context, av.VideoCodecContext)
    configure_threads(context)
    return context


def configure_threads(context: av.VideoCodecContext) -> None:
    # Frame threads would delay every frame by their number.
    context.thread_type = "SLICE"
    if context.name == "h264":
        # With slice threads, this decoder neither conceals damage nor flags it.
        context.thread_count = 1


class Decoder[Tag]:
    """Decodes H.264 and H.265. Each packet has a caller's tag, which is returned with its frame."""

    def __init__(
        self,
        open_context: Callable[[str], av.VideoCodecContext] = open_codec,
        *,
        low_latency: bool = False,
    ) -> None:
        """With `low_latency`, a B-frame is returned before its references' damage is known."""
        self._open_context = open_context
        self._max_delayed_frames = 0 if low_latency else MAX_DELAYED_FRAMES
        self._stream: _StreamDecoder[Tag] | None = None

    def decode(
        self,
        packet: Packet,
        tag: Tag,
        *,
        needs_frame: bool = False,
        reorder_timestamps: bool = True,
    ) -> list[tuple[DecodedFrame, Tag]]:
        """Return the frames that are ready for output, in display order.

        Args:
            needs_frame: Report a packet that starts no picture as lost, instead of ignoring it.
            reorder_timestamps: If the timestamps are decoding times, assign them in
                display order. Otherwise the frames that they misplace are reported lost.
        """
        frames = self.flush() if self._stream and self._stream.codec != packet.codec else []
        if self._stream is None:
            context = self._open_context(packet.codec)
            self._stream = _StreamDecoder(packet.codec, context, self._max_delayed_frames)
        return frames + self._stream.decode(packet, tag, needs_frame, reorder_timestamps)

    def flush(self) -> list[tuple[DecodedFrame, Tag]]:
        """Return the buffered frames. The next packet starts a new video."""
        stream, self._stream = self._stream, None
        return stream.flush() if stream else []


class _StreamDecoder[Tag]:
    def __init__(self, codec: str, context: av.VideoCodecContext, max_delayed_frames: int) -> None:
        if codec == "hevc":
            # This decoder sets no flag on a damaged frame. It raises, and still outputs the frame.
            context.options = {**context.options, "err_detect": "explode"}
        self.codec, self._context, self._max_delayed_frames = codec, context, max_delayed_frames
        self._parser = HeaderParser(codec)
        self._pending: dict[int, _Picture[Tag]] = {}
        """Pictures that FFmpeg has not output, in decoding order."""
        self._delayed: deque[_Picture[Tag]] = deque()
        """Pictures that are output or lost, in display order."""
        self._picture_count = 0
        self._keyframe_number = -1
        self._first_output: _Picture[Tag] | None = None
        self._is_drained, self._has_open_gop = True, False
        self._last_timestamp_s = float("-inf")
        self._last_decrease_number = -_MAX_PICTURE_AGE
        """Of the last picture whose timestamp was below that of the one before."""
        self._first_damaged: dict[int, int] = {}
        """By `keyframe_number`: the number of the first damaged reference picture."""
        self._format_error: str | None = None
        self._start_error = _NO_KEYFRAME

    def decode(
        self, packet: Packet, tag: Tag, needs_frame: bool, reorder_timestamps: bool
    ) -> list[tuple[DecodedFrame, Tag]]:
        header = self._parser.parse_packet(packet.data)
        if self._first_output is None:
            self._check_format(packet)
        # A packet that only lost its slices must not be treated as one that never had any.
        is_metadata = not header.has_picture and (
            packet.hidden or (self._parser.has_parameter_sets and not packet.keyframe)
        )
        starts_picture = bool(self._format_error) or not (is_metadata or header.is_second_field)
        if packet.keyframe and header != UNREADABLE_HEADER:
            self._has_open_gop |= not header.is_idr
        elif packet.keyframe and self._pending and not (self._has_open_gop or self._is_drained):
            # After a lost IDR picture, FFmpeg would order the buffered ones among the next GOP's.
            self._drain()
        picture = None
        if starts_picture or needs_frame:
            picture = self._add_picture(packet, tag, header, reorder_timestamps)
            if not starts_picture:
                picture.has_failed, picture.loss_reason = True, _NO_PICTURE
        frames = self._send(packet.data, picture if starts_picture else None)
        if picture and packet.keyframe and self._start_error == _NO_KEYFRAME:
            self._start_error = DAMAGED if picture.has_failed or header.is_idr else NOT_RECOVERED
        if picture and header.is_intra and not picture.has_failed:
            self._is_drained = False
        self._accept_frames(frames, self._context.reorder_depth)
        self._expire_pictures()
        return self._release_frames(self._max_delayed_frames)

    def flush(self) -> list[tuple[DecodedFrame, Tag]]:
        self._drain()
        return self._release_frames(0)

    def _check_format(self, packet: Packet) -> None:
        other_codec = next(codec for codec in SENDABLE_CODECS if codec != self.codec)
        if is_length_prefixed(packet.data):
            self._format_error = _NOT_ANNEX_B
        elif has_valid_sps(self.codec, packet.data):
            self._format_error = None
        elif has_valid_sps(other_codec, packet.data):
            self._format_error = (
                f"its codec is declared as {_CODEC_NAMES[self.codec]}, "
                f"but the data is {_CODEC_NAMES[other_codec]}"
            )

    def _add_picture(
        self, packet: Packet, tag: Tag, header: PictureHeader, reorder_timestamps: bool
    ) -> _Picture[Tag]:
        number, self._picture_count = self._picture_count, self._picture_count + 1
        picture = self._pending[number] = _Picture(
            number,
            packet._replace(data=b"", keyframe=packet.keyframe or header.is_idr),
            tag,
            header,
            packet.timestamp_s,
            self._keyframe_number,
            reorder_timestamps,
            loss_reason=self._format_error,
        )
        if self._start_error == _NO_KEYFRAME and not picture.packet.keyframe:
            picture.loss_reason = picture.loss_reason or _NO_KEYFRAME
        if picture.packet.keyframe:
            self._keyframe_number = number
        if packet.timestamp_s < self._last_timestamp_s:
            self._last_decrease_number = number
        self._last_timestamp_s = packet.timestamp_s
        if header.follows_gap and self._first_output:
            self._mark_damaged(picture, number - 1)
        return picture

    def _send(self, data: bytes, picture: _Picture[Tag] | None) -> list[av.VideoFrame]:
        # With err_detect, a malformed SEI message would abort an intact picture.
        data = strip_hevc_sei(data) if self.codec == "hevc" else data
        try:
            # An empty packet would end the stream.
            if data:
                # A padded copy, since decoders read a little past the end.
                packet = av.Packet(len(data))
                packet.update(data)
                packet.pts = picture.number if picture else -1
                return self._context.decode(packet)
        except av.FFmpegError:
            pass
        if picture:
            picture.has_failed = True
        return []

    def _drain(self) -> None:
        try:
            frames = self._context.decode(None)
        except av.FFmpegError:
            frames = []
        self._accept_frames(frames, reorder_depth=0)
        for picture in _sort_by_timestamp(list(self._pending.values())):
            self._mark_lost(picture)
        self._context.flush_buffers()
        self._is_drained = True

    def _accept_frames(self, frames: list[av.VideoFrame], reorder_depth: int) -> None:
        """FFmpeg buffers `reorder_depth` pictures at most, so any more have been dropped."""
        outputs = []
        for frame in frames:
            if picture := self._pending.pop(-1 if frame.pts is None else frame.pts, None):
                picture.frame, picture.loss_reason = frame, None
                outputs.append(picture)
        for index, picture in enumerate(outputs):
            if len(self._pending) > reorder_depth or any(
                other.has_failed for other in self._pending.values()
            ):
                self._mark_dropped_before(picture, reorder_depth)
            self._reorder_timestamps(picture, outputs[index + 1 :])
            self._first_output = self._first_output or picture
            self._is_drained, self._format_error, self._start_error = False, None, DAMAGED
            if picture.has_failed or (picture.frame and picture.frame.is_corrupt):
                picture.has_failed = True
                if picture.header.is_reference:
                    self._mark_damaged(picture, picture.number)
            self._delayed.append(picture)

    def _mark_dropped_before(self, output: _Picture[Tag], reorder_depth: int) -> None:
        follows_earlier = output.packet.keyframe or not self._context.reorder_depth
        candidates = _sort_by_timestamp(list(self._pending.values()))
        # Headers indicate the display order more reliably than timestamps.
        preceding_pictures = [
            picture
            for picture in candidates
            if (follows_earlier and picture.number < output.number) or picture.precedes(output)
        ]
        preceding_pictures += [
            picture
            for picture in candidates
            if picture.timestamp_s < output.timestamp_s and picture not in preceding_pictures
        ]
        dropped = [picture for picture in preceding_pictures if picture.has_failed]
        excess_count = sum(not picture.has_failed for picture in candidates) - reorder_depth
        intact_pictures = [picture for picture in preceding_pictures if not picture.has_failed]
        for picture in _sort_by_timestamp(dropped + intact_pictures[: max(excess_count, 0)]):
            self._mark_lost(picture)

    def _expire_pictures(self) -> None:
        """Bound the pending pictures while FFmpeg outputs nothing."""
        if (
            len(self._pending) > MAX_REORDERED_PICTURES
            and self.codec == "hevc"
            and not self._is_drained
        ):
            # It drops all pictures up to the next keyframe, and would keep the intact ones before.
            self._drain()
        while len(self._pending) > MAX_REORDERED_PICTURES:
            self._mark_lost(_sort_by_timestamp(list(self._pending.values()))[0])
        if len(self._pending) > self._context.reorder_depth:
            oldest = next(iter(self._pending.values()))
            if oldest.number < self._picture_count - _MAX_PICTURE_AGE:
                self._mark_lost(oldest)

    def _mark_lost(self, picture: _Picture[Tag]) -> None:
        del self._pending[picture.number]
        first = self._first_output
        is_before_start = first is None or picture.precedes(first)
        if picture.header.is_reference and not is_before_start and not picture.loss_reason:
            self._mark_damaged(picture, picture.number)
        picture.loss_reason = picture.loss_reason or self._start_error
        self._delayed.append(picture)

    def _mark_damaged(self, picture: _Picture[Tag], number: int) -> None:
        group = picture.number if picture.packet.keyframe else picture.keyframe_number
        # Only other leading pictures refer to a leading one, and the keyframe follows them all.
        group -= picture.header.is_leading
        self._first_damaged[group] = min(self._first_damaged.get(group, number), number)

    def _reorder_timestamps(
        self, output: _Picture[Tag], later_outputs: list[_Picture[Tag]]
    ) -> None:
        """Timestamps that only increase while pictures are reordered are decoding times."""
        if self._picture_count - self._last_decrease_number <= _MAX_PICTURE_AGE:
            return
        reordered_pictures = [
            picture
            for picture in (*later_outputs, *self._pending.values())
            if picture.number < output.number and picture.timestamp_s < output.timestamp_s
        ]
        if reordered_pictures and not output.may_reorder_timestamps:
            output.loss_reason = _NOT_DISPLAY_TIMES
        elif reordered_pictures:
            pictures = [output, *reordered_pictures]
            timestamps = sorted(picture.timestamp_s for picture in pictures)
            for picture, timestamp_s in zip(pictures, timestamps, strict=True):
                picture.timestamp_s = timestamp_s

    def _release_frames(self, max_delayed_frames: int) -> list[tuple[DecodedFrame, Tag]]:
        frames = []
        oldest_pending = next(iter(self._pending), self._picture_count)
        while self._delayed and (
            self._delayed[0].number < oldest_pending or len(self._delayed) > max_delayed_frames
        ):
            picture = self._delayed.popleft()
            corrupt = picture.frame is not None and self._update_corruption(picture)
            if not picture.packet.hidden:
                frame = None if picture.loss_reason else picture.frame
                orientation, reason = picture.packet.orientation, picture.loss_reason or DAMAGED
                decoded = DecodedFrame(picture.timestamp_s, frame, orientation, corrupt, reason)
                frames.append((decoded, picture.tag))
        return frames

    def _update_corruption(self, picture: _Picture[Tag]) -> bool:
        """Return whether the next frame in display order is corrupt."""
        if picture.packet.keyframe:
            # Intra refresh, whose keyframes are not intra pictures, needs a whole interval.
            first_group = picture.number if picture.header.is_intra else picture.keyframe_number
            self._first_damaged = {
                group: number
                for group, number in self._first_damaged.items()
                if group >= first_group
            }
        return picture.has_failed or any(
            number < picture.number for number in self._first_damaged.values()
        )


def _sort_by_timestamp[Tag](pictures: list[_Picture[Tag]]) -> list[_Picture[Tag]]:
    return sorted(pictures, key=lambda picture: picture.timestamp_s)
