"""Compressed video on the server: a packet as received, and one session's decoder."""

import logging
from dataclasses import dataclass, replace

import av
from av.codec.hwaccel import HWAccel

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.cuda_driver import bind_primary_context
from siamfast_core.devices import Device
from siamfast_core.errors import InvalidInput
from siamfast_core.images import check_size
from siamfast_core.video.decoder import (
    MAX_DELAYED_FRAMES,
    MAX_REORDERED_PICTURES,
    Decoder,
    open_codec,
)
from siamfast_core.video.packets import DecodedFrame, Orientation, Packet
from siamfast_core.wire import CODEC_NAMES
from siamfast_server.decoding.sps import parse_sequence_parameter_sets

log = logging.getLogger(__name__)
_MOTION_BYTES_PER_PIXEL = 0.75
_BLOCK_PX = 64
"""Decoders round a picture's sides up to whole blocks."""


@dataclass(frozen=True, slots=True)
class WirePacket:
    packet: Packet | None
    """None ends the video."""
    starts_video: bool = False
    is_replayed: bool = False
    reorder_timestamps: bool = False

    @staticmethod
    def from_proto(message: pb.VideoPacket, timestamp_s: float | None) -> "WirePacket":
        has_resume_time = message.HasField("answered_through_s")
        is_replayed = message.replayed or has_resume_time
        if message.ends_video:
            return WirePacket(None, message.starts_video, is_replayed)
        if message.codec not in CODEC_NAMES:
            raise InvalidInput(f"a packet's codec must be H264 or H265, got {message.codec}")
        if message.rotation_degrees not in (0, 90, 180, 270):
            raise InvalidInput(
                f"rotation_degrees must be 0, 90, 180 or 270, got {message.rotation_degrees}"
            )
        if timestamp_s is None:
            raise InvalidInput("a packet needs timestamp_s")
        packet = Packet(
            CODEC_NAMES[message.codec],
            message.data,
            timestamp_s,
            message.keyframe,
            Orientation(message.rotation_degrees, message.mirrored),
            message.hidden or (has_resume_time and timestamp_s <= message.answered_through_s),
        )
        return WirePacket(packet, message.starts_video, is_replayed, message.reorder_timestamps)

    def estimate_decoder_bytes(self, max_pixels: int) -> int:
        """A decoder's peak memory for the declared sizes. Rejects a size over `max_pixels`."""
        packet, max_picture_bytes = self.packet, 0.0
        for sps in parse_sequence_parameter_sets(packet.codec, packet.data) if packet else []:
            # Up to 15 rows and columns are padding, which is cropped.
            padding = 15 if sps.width * sps.height > max_pixels else 0
            width, height = (max(side - padding, min(side, 1)) for side in (sps.width, sps.height))
            check_size(width, height, max_pixels, "--max-frame-pixels")
            pixel_count = (sps.width + _BLOCK_PX) * (sps.height + _BLOCK_PX)
            picture_bytes = pixel_count * (sps.bytes_per_pixel + _MOTION_BYTES_PER_PIXEL)
            max_picture_bytes = max(max_picture_bytes, picture_bytes)
        return int(max_picture_bytes * MAX_REORDERED_PICTURES)

    def discard_data(self) -> "WirePacket":
        """The copy's picture is reported as lost, at its position in display order."""
        return replace(self, packet=self.packet and self.packet._replace(data=b""))


class CodecFactory:
    """Opens decoders: on NVDEC if the model's GPU has it, and otherwise in software."""

    def __init__(self, device: Device, max_pixels: int) -> None:
        self._gpu = device if device.type == "cuda" else None
        self._max_pixels = max_pixels

    def open_context(self, codec: str) -> av.VideoCodecContext:
        context = None
        if gpu := self._gpu:
            try:
                # Without a current context, FFmpeg would create one for each stream.
                bind_primary_context(gpu.index)
                context = open_codec(
                    codec, HWAccel("cuda", str(gpu.index), options={"current_ctx": "1"})
                )
            except (av.FFmpegError, OSError, RuntimeError, ValueError) as error:
                log.warning("decoding video in software, since NVDEC is unusable: %s", error)
                self._gpu = None
        context = context or open_codec(codec)
        # Different streams are already decoded in parallel.
        context.thread_count = 1
        context.options = {"max_pixels": str(min(2 * self._max_pixels + 2**16, 2**31 - 1))}
        return context


class SessionVideoDecoder[Tag]:
    """Not thread-safe. Each frame is returned with the tag of the packet that coded it."""

    def __init__(self, codec_factory: CodecFactory, low_latency: bool) -> None:
        self._decoder = Decoder[Tag](codec_factory.open_context, low_latency=low_latency)
        self._deferred_frames: list[tuple[DecodedFrame, Tag]] = []
        """Frames that replayed packets have completed."""

    def decode_packet(
        self, message: WirePacket, tag: Tag, needs_frame: bool
    ) -> list[tuple[DecodedFrame, Tag]]:
        if message.starts_video:
            self._decoder.flush()
            self._deferred_frames = []
        frames, self._deferred_frames = self._deferred_frames, []
        if message.packet is None:
            frames += self._decoder.flush()
        else:
            frames += self._decoder.decode(
                message.packet,
                tag,
                needs_frame=needs_frame,
                reorder_timestamps=message.reorder_timestamps,
            )
        if message.is_replayed:
            self._deferred_frames = frames[-(MAX_REORDERED_PICTURES + MAX_DELAYED_FRAMES) :]
            return []
        return frames
