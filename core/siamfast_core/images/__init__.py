"""Validate images, and convert them to BGR arrays. Failures raise `InvalidInput`."""

import struct

import cv2
import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.images import jpeg
from siamfast_core.types import Image, Pixels

DEFAULT_MAX_PIXELS = 4096 * 4096
MAX_SIDE_PX = 16384
"""Frames are padded, so an extreme aspect ratio costs far more than its pixel count implies."""

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_TO_BGR = {1: cv2.COLOR_GRAY2BGR, 4: cv2.COLOR_BGRA2BGR}


def to_bgr(image: Image, max_pixels: int = DEFAULT_MAX_PIXELS) -> Pixels:
    """Return a C-contiguous (H, W, 3) BGR array: `image` itself when it already is one."""
    image = check_image(image)
    check_size(*get_image_size(image), max_pixels)
    if isinstance(image, bytes):
        return jpeg.decode_jpeg(image) if image.startswith(jpeg.SIGNATURE) else _decode_png(image)
    pixels = np.ascontiguousarray(image)
    channel_count = 1 if pixels.ndim == 2 else pixels.shape[2]
    if channel_count == 3:
        return pixels
    return np.asarray(cv2.cvtColor(pixels, _TO_BGR[channel_count]), np.uint8)


def check_image(image: object) -> Image:
    """Check an image's type and layout without reading its pixels."""
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray):
        type_name = "None" if image is None else type(image).__name__
        raise InvalidInput(f"image must be a uint8 array, or JPEG or PNG bytes, got {type_name}")
    if image.dtype != np.uint8:
        raise InvalidInput(f"image must have dtype uint8, got {image.dtype}")
    if image.ndim != 2 and (image.ndim != 3 or image.shape[2] not in (1, 3, 4)):
        raise InvalidInput(
            f"image must have shape (H, W), (H, W, 3) or (H, W, 4), got {image.shape}"
        )
    return image


def get_image_size(image: Image) -> tuple[int, int]:
    """Return the width and height of a validated image, from its header if it is encoded."""
    if not isinstance(image, bytes):
        return image.shape[1], image.shape[0]
    if image.startswith(jpeg.SIGNATURE):
        return jpeg.read_stored_size(image)
    if image.startswith(_PNG_SIGNATURE) and image[12:16] == b"IHDR" and len(image) >= 24:
        return struct.unpack_from(">II", image, 16)
    raise InvalidInput(f"the image's {len(image)} bytes are not a JPEG or PNG file")


def check_size(width: int, height: int, max_pixels: int, limit_name: str = "max_pixels") -> None:
    if width * height > max_pixels:
        raise InvalidInput(
            f"the {width}x{height} frame is over the limit of {max_pixels} pixels ({limit_name})"
        )
    if not (1 <= width <= MAX_SIDE_PX and 1 <= height <= MAX_SIDE_PX):
        raise InvalidInput(f"a frame's sides must be from 1 to {MAX_SIDE_PX}, got {width}x{height}")


def _decode_png(data: bytes) -> Pixels:
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InvalidInput("the PNG is damaged or truncated")
    return np.asarray(pixels, np.uint8)
