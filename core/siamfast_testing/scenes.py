"""Seeded scenes of textured objects that move over a textured background, with ground truth."""

import math
from collections.abc import Iterator
from typing import cast

import cv2
import numpy as np
from numpy.typing import NDArray

from siamfast_core.errors import InvalidInput
from siamfast_core.types import Floats, Pixels

_MAX_COVERED_FRACTION = 0.2
_MAX_ASPECT_RATIO = 1.6


def _generate_noise(rng: np.random.Generator, width: int, height: int, cell_size: float) -> Floats:
    """Return (H, W, 3) noise of about unit variance, in octaves from `cell_size` to 2 pixels."""
    field: Floats = np.zeros((1, 1, 3), np.float32)
    amplitude = 0.8
    while cell_size >= 2:
        columns, rows = math.ceil(width / cell_size) + 1, math.ceil(height / cell_size) + 1
        luminance = rng.standard_normal((rows, columns, 1), np.float32)
        chrominance = rng.standard_normal((rows, columns, 3), np.float32)
        upsampled = cv2.resize(field, (columns, rows), interpolation=cv2.INTER_CUBIC)
        field = cast(Floats, upsampled + amplitude * (0.8 * luminance + 0.6 * chrominance))
        cell_size, amplitude = cell_size / 2, amplitude * 0.65
    return cast(Floats, cv2.resize(field, (width, height), interpolation=cv2.INTER_CUBIC))


def _generate_mask(rng: np.random.Generator, width: int, height: int) -> NDArray[np.bool_]:
    """Return an (H, W) mask of a perturbed ellipse that touches all four borders."""
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    radii = 1 + sum(
        0.07 * np.sin(harmonic * angles + rng.uniform(0, 2 * np.pi)) for harmonic in (3, 4, 5)
    )
    points = np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
    points = (points - points.min(0)) / np.ptp(points, axis=0) * (width - 1, height - 1)
    mask = np.zeros((height, width), np.uint8)
    cv2.fillPoly(mask, [np.rint(points).astype(np.int32)], 1)
    return mask.astype(bool)


def _add_texture(color: NDArray[np.float64], texture: Floats) -> Pixels:
    return np.clip(color.astype(np.float32) + texture, 0, 255).astype(np.uint8)


class Scene:
    """Objects that move at constant speed and reflect at the frame's edges.

    An object occludes those with lower indices.

    Args:
        width: The frame's width in pixels.
        height: The frame's height in pixels.
        count: The number of objects.
        object_size: The mean side in pixels. By default it depends on the frame size and `count`.
        speed: The maximum displacement per frame, as a fraction of `object_size`.
        seed: Determines the textures, sizes and trajectories.
    """

    def __init__(
        self,
        width: int = 640,
        height: int = 480,
        count: int = 5,
        *,
        object_size: float | None = None,
        speed: float = 0.05,
        seed: int = 0,
    ) -> None:
        if min(width, height) < 16 or count < 0:
            raise InvalidInput(
                f"a scene needs sides >= 16 and count >= 0, got {width}x{height} and {count}"
            )
        if object_size is None:
            max_size_by_area = math.sqrt(_MAX_COVERED_FRACTION * width * height / max(count, 1))
            object_size = min(min(width, height) / 8, max_size_by_area)
        rng = np.random.default_rng(seed)
        frame_size = np.array([width, height])
        self._background = _add_texture(
            np.array([105.0, 120, 115]), 18 * _generate_noise(rng, width, height, 96)
        )
        aspect_factors = _MAX_ASPECT_RATIO ** rng.uniform(-0.5, 0.5, (count, 1))
        sides = (
            object_size * rng.uniform(0.85, 1.15, (count, 1)) * aspect_factors ** np.array([1, -1])
        )
        self._sizes = np.clip(np.rint(sides), 4, frame_size - 1).astype(np.int64)
        self._max_positions = frame_size - self._sizes
        self._origins = self._sample_grid_positions(rng) * self._max_positions
        headings = rng.uniform(0, 2 * np.pi, count)
        speeds = speed * object_size * rng.uniform(0.4, 1, (count, 1))
        self._velocities = speeds * np.column_stack([np.cos(headings), np.sin(headings)])
        self._sprites = [
            (
                _add_texture(
                    rng.uniform(30, 225, 3),
                    50 * _generate_noise(rng, sprite_width, sprite_height, object_size / 2.5),
                ),
                _generate_mask(rng, sprite_width, sprite_height)[..., None],
            )
            for sprite_width, sprite_height in self._sizes.tolist()
        ]

    def _sample_grid_positions(self, rng: np.random.Generator) -> NDArray[np.float64]:
        """Return (N, 2) positions in [0, 1], one per grid cell, so no object starts occluded."""
        count = len(self._sizes)
        height, width = self._background.shape[:2]
        columns = max(1, math.ceil(math.sqrt(count * width / height)))
        grid = np.array([columns, max(1, math.ceil(count / columns))])
        cells = rng.permutation(int(grid.prod()))[:count]
        positions = np.column_stack([cells % columns, cells // columns])
        return (positions + rng.uniform(0.35, 0.65, (count, 2))) / grid

    def get_boxes(self, frame_index: int) -> Floats:
        """Return the (N, 4) amodal boxes, which include occluded parts."""
        unfolded_positions = (self._origins + frame_index * self._velocities) % (
            2 * self._max_positions
        )
        top_left = np.rint(self._max_positions - np.abs(unfolded_positions - self._max_positions))
        return np.hstack([top_left, top_left + self._sizes]).astype(np.float32)

    def render_frame(self, frame_index: int) -> Pixels:
        canvas = self._background.copy()
        boxes = self.get_boxes(frame_index).astype(int)
        for (pixels, mask), (x0, y0, x1, y1) in zip(self._sprites, boxes, strict=True):
            np.copyto(canvas[y0:y1, x0:x1], pixels, where=mask)
        return canvas

    def render_frames(self, count: int) -> Iterator[Pixels]:
        return map(self.render_frame, range(count))
