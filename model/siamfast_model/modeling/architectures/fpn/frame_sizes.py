"""The padded sizes of the backbone's input, and the size of a frame's pyramid."""

import math
from functools import cache

from siamfast_model.modeling.dimensions import PYRAMID_GRID_PX, PYRAMID_LEVEL_COUNT

type Size = tuple[int, int]
"""A width and a height in pixels."""

_COMMON_SIZES = (
    (320, 240),
    (640, 480),
    (854, 480),
    (480, 854),
    (960, 624),  # The high-resolution history frames of 16:9 and 4:3 video, and PAL.
    (1280, 720),
    (720, 1280),
    (1366, 768),
    (1920, 1080),
)
_ASPECT_RATIOS = (16 / 9, 4 / 3, 1.0, 9 / 16, 4.0)
"""Each has a padded size with the area `max_frame_pixels`."""


def align_size(size: Size) -> Size:
    """Round both sides up to `n * PYRAMID_GRID_PX + 1` with n >= 1."""
    width, height = (
        max(math.ceil((side - 1) / PYRAMID_GRID_PX), 1) * PYRAMID_GRID_PX + 1 for side in size
    )
    return width, height


@cache
def list_padded_sizes(max_frame_pixels: int) -> tuple[Size, ...]:
    """Return the size buckets of frames, in ascending order of area."""
    sizes = [size for size in _COMMON_SIZES if math.prod(size) <= max_frame_pixels]
    for ratio in _ASPECT_RATIOS:
        height = math.sqrt(max_frame_pixels / ratio)
        sizes.append((round(height * ratio), round(height)))
    return tuple(sorted(set(map(align_size, sizes)), key=lambda size: (math.prod(size), size)))


def select_padded_size(size: Size, max_frame_pixels: int) -> Size:
    """Return the smallest bucket that contains `size`, a result of `compute_input_size`."""
    return next(
        (width, height)
        for width, height in list_padded_sizes(max_frame_pixels)
        if size[0] <= width and size[1] <= height
    )


def count_pyramid_cells(padded_size: Size) -> int:
    """Return the number of cells in all levels of one frame."""
    return sum(
        math.prod((side - 1) // 2**level + 1 for side in padded_size)
        for level in range(1, PYRAMID_LEVEL_COUNT + 1)
    )
