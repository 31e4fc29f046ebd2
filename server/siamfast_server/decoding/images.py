"""An image as received: its size is validated immediately, and it is decoded later."""

from dataclasses import dataclass

import cv2
import numpy as np

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput
from siamfast_core.images import check_size, get_image_size, to_bgr
from siamfast_core.types import Pixels

# Pixel format -> data rows per two pixel rows, channel count, conversion to BGR.
_LAYOUTS = {
    pb.PIXEL_FORMAT_BGR: (2, 3, None),
    pb.PIXEL_FORMAT_RGB: (2, 3, cv2.COLOR_RGB2BGR),
    pb.PIXEL_FORMAT_GREY: (2, 1, cv2.COLOR_GRAY2BGR),
    pb.PIXEL_FORMAT_NV12: (3, 1, cv2.COLOR_YUV2BGR_NV12),
}


@dataclass(frozen=True, slots=True)
class WireImage:
    data: bytes | Pixels
    pixel_count: int
    conversion: int | None = None

    @property
    def received_bytes(self) -> int:
        return len(self.data) if isinstance(self.data, bytes) else self.data.nbytes

    @property
    def peak_bytes(self) -> int:
        """The memory held while the frame is decoded."""
        is_bgr = self.conversion is None and not isinstance(self.data, bytes)
        return self.received_bytes + (0 if is_bgr else 3 * self.pixel_count)

    def decode_pixels(self) -> Pixels:
        if isinstance(self.data, bytes):
            return to_bgr(self.data, self.pixel_count)
        if self.conversion is None:
            return self.data
        return np.asarray(cv2.cvtColor(self.data, self.conversion), np.uint8)


def parse_image(image: pb.Image, max_pixels: int) -> WireImage:
    # Each read of a protobuf bytes field copies it, so each is read once.
    if not image.HasField("raw"):
        encoded = image.encoded
        width, height = get_image_size(encoded)
        check_size(width, height, max_pixels, "--max-frame-pixels")
        return WireImage(encoded, width * height)

    raw = image.raw
    width, height = raw.width_px, raw.height_px
    check_size(width, height, max_pixels, "--max-frame-pixels")
    if raw.format not in _LAYOUTS:
        raise InvalidInput(f"a raw frame's format must be BGR, RGB, GREY or NV12, got {raw.format}")
    if raw.format == pb.PIXEL_FORMAT_NV12 and (width % 2 or height % 2):
        raise InvalidInput(f"an NV12 frame's sides must be even, got {width}x{height}")
    rows_per_pair, channel_count, conversion = _LAYOUTS[raw.format]
    row_count = height * rows_per_pair // 2
    data = np.frombuffer(raw.data, np.uint8)
    if len(data) != row_count * width * channel_count:
        raise InvalidInput(
            f"a {width}x{height} frame in {pb.PixelFormat.Name(raw.format)} has "
            f"{row_count * width * channel_count} bytes, got {len(data)}"
        )
    return WireImage(data.reshape(row_count, width, channel_count), width * height, conversion)
