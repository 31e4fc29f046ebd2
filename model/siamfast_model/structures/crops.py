"""Crop windows and tiles. A tile is an axis-aligned window of a frame, resampled to a square."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from siamfast_core.types import Floats, Pixels
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR

MAX_BILINEAR_STEP_PX = 3.0
"""Tiles with a larger sampling step are supersampled by a factor of 2 to reduce aliasing."""
_MAX_REMAP_ROWS = 2**15 - 2


class CropWindows(NamedTuple):
    """Maps tile coordinates to frame coordinates: `frame_point = origin + tile_point * step`."""

    origins: Floats
    """(N, 2) frame pixels."""
    steps: Floats
    """(N, 2) frame pixels per tile pixel."""

    def select_rows(self, rows: slice | np.ndarray) -> "CropWindows":
        return CropWindows(self.origins[rows], self.steps[rows])

    def to_tile(self, boxes: Floats) -> Floats:
        """Convert (N, 4) or (N, K, 4) boxes from frame to tile coordinates."""
        origins, steps = (part[:, None] if boxes.ndim == 3 else part for part in self)
        return np.concatenate([(boxes[..., :2] - origins) / steps, boxes[..., 2:] / steps], -1)

    def to_frame(self, boxes: Floats) -> Floats:
        """Convert (N, 4) boxes from tile to frame coordinates."""
        centers = boxes[:, :2] * self.steps + self.origins
        return np.concatenate([centers, boxes[:, 2:] * self.steps], 1)


def crop_tiles(
    image: Pixels, windows: CropWindows, out: Pixels, fill: Sequence[float] = PIXEL_MEAN_BGR
) -> None:
    """Resample N windows of an (H, W, C) image into the (N, S, S, C) array `out`.

    Pixels outside the image get the color `fill`. Tiles are stacked into few OpenCV calls, because
    each call has to reacquire the GIL.
    """
    tile_count, side, _, channels = out.shape
    if tile_count > (max_tile_count := _MAX_REMAP_ROWS // (2 * side)):
        for start in range(0, tile_count, max_tile_count):
            rows = slice(start, start + max_tile_count)
            crop_tiles(image, windows.select_rows(rows), out[rows], fill)
        return
    is_supersampled = windows.steps.max(1) > MAX_BILINEAR_STEP_PX
    if not is_supersampled.any():
        _sample_windows(image, windows, side, fill, out.reshape(-1, side, channels))
        return
    origins, steps = windows.select_rows(is_supersampled)
    supersampled = _sample_windows(image, CropWindows(origins, steps / 2), 2 * side, fill)
    downsampled = cv2.resize(supersampled, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    out[is_supersampled] = downsampled.reshape(-1, side, side, channels)
    if len(origins) < tile_count:
        sampled = _sample_windows(image, windows.select_rows(~is_supersampled), side, fill)
        out[~is_supersampled] = sampled.reshape(-1, side, side, channels)


def _sample_windows(
    image: Pixels, windows: CropWindows, side: int, fill: Sequence[float], out: Pixels | None = None
) -> np.ndarray:
    # In OpenCV, integer coordinates are pixel centers, not pixel corners.
    pixel_centers = np.arange(0.5, side, dtype=np.float32)
    points = windows.steps[:, :, None] * pixel_centers + (windows.origins[:, :, None] - 0.5)
    xs, ys = maps = np.empty((2, len(points), side, side), np.float32)
    xs[:], ys[:] = points[:, 0, None], points[:, 1, :, None]
    x_map, y_map = maps.reshape(2, -1, side)
    return cv2.remap(image, x_map, y_map, cv2.INTER_LINEAR, out, borderValue=fill)
