"""Decode a JPEG to the same pixels as `cv2.imread`, but reject a damaged one.

OpenCV fills a truncated file with gray, so simplejpeg decodes and EXIF orientation is applied here.
"""

import struct
from collections.abc import Iterator

import cv2
import numpy as np
import simplejpeg

from siamfast_core.errors import InvalidInput
from siamfast_core.types import Pixels

SIGNATURE = b"\xff\xd8"
_END_OF_IMAGE = b"\xff\xd9"
_START_OF_SCAN = b"\xff\xda"
_APP1 = b"\xff\xe1"
_BASELINE = b"\xff\xc0"
_JFIF = b"JFIF\0"
_EXIF = b"Exif\0\0"
_ORIENTATION_TAG = 0x0112
# Encoders write about ten scans. Each costs a pass over the image, however few bytes it has.
_MAX_SCANS = 100
# Enough for the largest ICC profile, and bounds the time spent on a file of empty segments.
_MAX_SEGMENTS = 512
# libjpeg warnings that some cameras cause, and that affect no pixel.
_BENIGN_WARNINGS = ("extraneous bytes", "Invalid SOS parameters")
# EXIF orientation -> OpenCV flip code. Orientations 5 to 8 are transposed first.
_FLIPS = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}


def read_stored_size(data: bytes) -> tuple[int, int]:
    """Return the width and height from the header, before any EXIF rotation."""
    try:
        height, width, _, _ = simplejpeg.decode_jpeg_header(data, strict=False)
    except (ValueError, KeyError) as error:
        raise InvalidInput(f"the JPEG header is damaged: {error}") from None
    return width, height


def decode_jpeg(data: bytes) -> Pixels:
    exif, is_baseline = b"", False
    for marker, start, end in _iterate_segments(data):
        is_baseline |= marker == _BASELINE
        if not exif and marker == _APP1 and data.startswith(_EXIF, start):
            exif = data[start + len(_EXIF) : end]
        # Some cameras write a revision that does not exist, and simplejpeg then reads no further.
        if data.startswith(_JFIF, start) and not data.startswith(_JFIF + b"\1", start):
            data = data[:start] + _JFIF + b"\1" + data[start + len(_JFIF) + 1 :]
    if not is_baseline and _has_too_many_scans(data):
        raise InvalidInput(f"the progressive JPEG has more than {_MAX_SCANS} scans")
    orientation = _parse_orientation(exif) if exif else 1
    try:
        pixels = _decode_pixels(data)
    except (ValueError, KeyError) as error:
        raise InvalidInput(f"the JPEG is damaged or truncated: {error}") from None
    if 5 <= orientation <= 8:
        pixels = np.asarray(cv2.transpose(pixels), np.uint8)
    if orientation in _FLIPS:
        pixels = np.asarray(cv2.flip(pixels, _FLIPS[orientation]), np.uint8)
    return pixels


def _has_too_many_scans(data: bytes) -> bool:
    return data.count(_START_OF_SCAN) > _MAX_SCANS


def _decode_pixels(data: bytes) -> Pixels:
    try:
        return simplejpeg.decode_jpeg(data, "BGR")
    except ValueError as error:
        is_benign = any(warning in str(error) for warning in _BENIGN_WARNINGS)
        # Only the first warning is reported, so it may mask a truncation.
        if (
            is_benign
            and data.rstrip(b"\0").endswith(_END_OF_IMAGE)
            and not _has_too_many_scans(data)
        ):
            return simplejpeg.decode_jpeg(data, "BGR", strict=False)
        raise


def _iterate_segments(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the marker and the payload's bounds of each segment before the first scan."""
    position = len(SIGNATURE)
    for _ in range(_MAX_SEGMENTS):
        marker = data[position : position + 2]
        if not marker.startswith(b"\xff") or marker == _START_OF_SCAN:
            return
        end = position + 2 + int.from_bytes(data[position + 2 : position + 4], "big")
        yield marker, position + 4, end
        position = end


def _parse_orientation(tiff: bytes) -> int:
    """Return the orientation in an EXIF block, or 1 (upright) if it is absent or unreadable."""
    byte_order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory_offset,) = struct.unpack_from(byte_order + "I", tiff, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", tiff, directory_offset)
        for entry_index in range(entry_count):
            tag, _, _, value = struct.unpack_from(
                byte_order + "HHIH", tiff, directory_offset + 2 + 12 * entry_index
            )
            if tag == _ORIENTATION_TAG:
                return value
    except struct.error:
        pass
    return 1
