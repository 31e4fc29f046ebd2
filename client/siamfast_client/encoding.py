"""Validate a caller's arguments, and encode them as `TrackRequest` messages."""

from typing import Literal

import cv2
import numpy as np
import simplejpeg
from numpy.typing import ArrayLike

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput
from siamfast_core.images import check_image, check_size, get_image_size, to_bgr
from siamfast_core.request import Request
from siamfast_core.types import Frame, Image
from siamfast_core.video.packets import Packet
from siamfast_core.wire import CODECS, FRAMING_BYTES, request_to_proto

type Encoding = Literal["auto", "raw", "jpeg", "png"]
_JPEG_QUALITY = 90


class RequestBuilder:
    """Enforces the server's size limits, since an oversized message would end the stream."""

    def __init__(self, encoding: Encoding, limits: pb.Limits) -> None:
        self._encoding = encoding
        self._limits = limits

    def build_track_request(self, frame: Frame) -> pb.TrackRequest:
        return self.build_image_request(Request.from_frame(frame), frame.image)

    def build_init_request(
        self, image: Image, boxes: ArrayLike, ids: ArrayLike | None
    ) -> pb.TrackRequest:
        return self.build_image_request(Request.from_new_targets(boxes, ids), image)

    def build_remove_request(self, ids: ArrayLike) -> pb.TrackRequest:
        request = request_to_proto(Request.from_removed_ids(ids))
        self._check_message_size(request.ByteSize())
        return request

    def build_packet_request(
        self, picture_request: Request, packet: Packet | None, picture_number: int
    ) -> pb.TrackRequest:
        """`picture_number` starts at 1 in each video. A `packet` of None ends the video."""
        is_first = picture_number == 1
        if packet is None:
            return pb.TrackRequest(packet=pb.VideoPacket(starts_video=is_first, ends_video=True))
        request = request_to_proto(picture_request._replace(timestamp_s=packet.timestamp_s))
        self._check_message_size(request.ByteSize() + FRAMING_BYTES + len(packet.data))
        message = request.packet
        message.codec, message.data = CODECS[packet.codec], packet.data
        message.keyframe, message.hidden = packet.keyframe, packet.hidden
        message.rotation_degrees, message.mirrored = packet.orientation
        message.starts_video, message.picture_number = is_first, picture_number
        message.reorder_timestamps = True
        return request

    def build_image_request(self, frame_request: Request, image: Image) -> pb.TrackRequest:
        request, image = request_to_proto(frame_request), check_image(image)
        # Encoded images are validated by the server, so that its metrics count invalid ones.
        if not isinstance(image, bytes):
            check_size(*get_image_size(image), self._limits.max_frame_pixels, "--max-frame-pixels")
            image = self._encode_array(image)
        # Measure before adding the image, because `ByteSize` would serialize its pixels.
        other_bytes = request.ByteSize() + FRAMING_BYTES
        if isinstance(image, bytes):
            self._check_message_size(other_bytes + len(image))
            request.image.encoded = image
        else:
            self._check_message_size(other_bytes + image.nbytes)
            raw = request.image.raw
            raw.format = pb.PIXEL_FORMAT_GREY if image.ndim == 2 else pb.PIXEL_FORMAT_BGR
            raw.height_px, raw.width_px = image.shape[:2]
            raw.data = image.tobytes()
        return request

    def _encode_array(self, image: Image) -> Image:
        if self._encoding == "raw" and np.ndim(image) == 2:
            return image
        pixels = to_bgr(image, self._limits.max_frame_pixels)
        if self._encoding == "jpeg":
            return simplejpeg.encode_jpeg(pixels, _JPEG_QUALITY, "BGR", "420")
        return cv2.imencode(".png", pixels)[1].tobytes() if self._encoding == "png" else pixels

    def _check_message_size(self, size: int) -> None:
        if size > self._limits.max_message_bytes:
            raise InvalidInput(
                f"the request's {size} bytes exceed the server's limit of "
                f"{self._limits.max_message_bytes} (--max-message-bytes)"
            )
