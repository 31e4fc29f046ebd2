"""The history's thumbnails in a snapshot, as JPEG, so that late detections can create tracks.

`thumbnail_jpegs` concatenates the files. Each row of `thumbnail_index` is a frame's width and
height and its file's length in bytes.
"""

from itertools import takewhile

import numpy as np
import simplejpeg

from siamfast_model.structures.frames import ScaledImage, compute_downscaled_size
from siamfast_model.tracking.state.history import History
from siamfast_model.tracking.state.snapshot.schema import MAX_FRAME_SIDE_PX, Arrays

JPEG_QUALITY = 85
MAX_JPEG_SIDE_PX = 65_500


def encode_thumbnails(history: History) -> Arrays:
    """Return the arrays for the newest frames that all have a thumbnail, newest first."""
    thumbnails = takewhile(_is_encodable, (frame.thumbnail for frame in reversed(history)))
    files, rows = [], []
    for pixels, size in filter(None, thumbnails):
        files.append(simplejpeg.encode_jpeg(pixels, JPEG_QUALITY, "BGR", "420"))
        rows.append((*size, len(files[-1])))
    if not files:
        return {}
    return {
        "thumbnail_jpegs": np.frombuffer(b"".join(files), np.uint8),
        "thumbnail_index": np.array(rows, np.int64),
    }


def decode_thumbnails(arrays: Arrays, frame_count: int) -> list[ScaledImage | None]:
    """Return one per past frame, oldest first. Raises ValueError if the arrays are invalid."""
    thumbnails: list[ScaledImage | None] = [None] * frame_count
    if (index := arrays.get("thumbnail_index")) is None:
        return thumbnails
    if index.dtype != np.int64 or index.shape != (min(len(index), frame_count), 3):
        raise ValueError(f"thumbnail_index must be int64 with at most {frame_count} rows of 3")
    if not ((index > 0) & (index <= MAX_FRAME_SIDE_PX)).all():
        raise ValueError(f"thumbnail_index values must be in [1, {MAX_FRAME_SIDE_PX}]")
    data, offset = arrays["thumbnail_jpegs"].tobytes(), 0
    for age, (width, height, byte_count) in enumerate(index.tolist(), 1):
        jpeg, offset = data[offset : offset + byte_count], offset + byte_count
        expected_shape = compute_downscaled_size((width, height))[::-1]
        if (shape := simplejpeg.decode_jpeg_header(jpeg)[:2]) != expected_shape:
            raise ValueError(f"a thumbnail's shape must be {expected_shape}, got {shape}")
        thumbnails[-age] = ScaledImage(simplejpeg.decode_jpeg(jpeg, "BGR"), (width, height))
    return thumbnails


def _is_encodable(thumbnail: ScaledImage | None) -> bool:
    return thumbnail is not None and max(thumbnail.pixels.shape) <= MAX_JPEG_SIDE_PX
