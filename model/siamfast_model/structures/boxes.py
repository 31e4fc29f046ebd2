"""Arithmetic on broadcastable (..., 4) boxes of `cx, cy, w, h`.

Functions that are generic in `Array` accept NumPy arrays and torch tensors.
"""

import sys
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from siamfast_core.types import Floats

if TYPE_CHECKING:
    from torch import Tensor

MIN_SIDE_PX = 2.0
_MAX_OVERHANG_FRACTION = 0.4


def _get_namespace(array: object) -> ModuleType:
    """Return numpy or torch. A tensor exists only after its caller has imported torch."""
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def repeat_columns[Array: (Floats, "Tensor")](array: Array, count: int) -> Array:
    """Return `count` copies of `array`, concatenated along its last axis."""
    return _get_namespace(array).concatenate([array] * count, -1)


def compute_geometric_mean[Array: (Floats, "Tensor")](sides: Array) -> Array:
    """Return the (..., 1) geometric mean of (..., 2) sides."""
    return _get_namespace(sides).sqrt(sides[..., :1] * sides[..., 1:])


def from_corners[Array: (Floats, "Tensor")](corners: Array) -> Array:
    """Convert `x0, y0, x1, y1` to `cx, cy, w, h`."""
    low, high = corners[..., :2], corners[..., 2:]
    return _get_namespace(corners).concatenate([(low + high) / 2, high - low], -1)


def to_corners[Array: (Floats, "Tensor")](boxes: Array) -> Array:
    """Convert `cx, cy, w, h` to `x0, y0, x1, y1`."""
    centers, half_sides = boxes[..., :2], boxes[..., 2:] / 2
    return _get_namespace(boxes).concatenate([centers - half_sides, centers + half_sides], -1)


def compute_area[Array: (Floats, "Tensor")](boxes: Array) -> Array:
    return boxes[..., 2] * boxes[..., 3]


def compute_size[Array: (Floats, "Tensor")](boxes: Array) -> Array:
    """Return the (..., 1) geometric mean of width and height."""
    return compute_geometric_mean(boxes[..., 2:])


def compute_intersection[Array: (Floats, "Tensor")](first: Array, second: Array) -> Array:
    """Return the (...) intersection area."""
    minimum, first_sides, second_sides = (
        _get_namespace(first).minimum,
        first[..., 2:],
        second[..., 2:],
    )
    overlap = (first_sides + second_sides) / 2 - abs(first[..., :2] - second[..., :2])
    sides = minimum(overlap, minimum(first_sides, second_sides)).clip(0)
    return sides[..., 0] * sides[..., 1]


class BoxOverlap[Array: (Floats, "Tensor")]:
    """Overlap ratios of two sets of boxes, derived from one intersection."""

    def __init__(self, first: Array, second: Array) -> None:
        self._intersection: Array = compute_intersection(first, second)
        self._first_area: Array = compute_area(first)
        self._second_area: Array = compute_area(second)

    @property
    def iou(self) -> Array:
        return self._intersection / (self._first_area + self._second_area - self._intersection)

    @property
    def fraction_of_first(self) -> Array:
        return self._intersection / self._first_area

    @property
    def fraction_of_smaller(self) -> Array:
        minimum = _get_namespace(self._first_area).minimum
        return self._intersection / minimum(self._first_area, self._second_area)


def compute_iou[Array: (Floats, "Tensor")](first: Array, second: Array) -> Array:
    return BoxOverlap(first, second).iou


def compute_deltas[Array: (Floats, "Tensor")](sources: Array, destinations: Array) -> Array:
    """Return (..., 4): center offsets in units of the source's sides, and log side ratios."""
    namespace, sides = _get_namespace(sources), sources[..., 2:]
    offsets = (destinations[..., :2] - sources[..., :2]) / sides
    return namespace.concatenate([offsets, namespace.log(destinations[..., 2:] / sides)], -1)


def apply_deltas[Array: (Floats, "Tensor")](boxes: Array, deltas: Array) -> Array:
    """The inverse of `compute_deltas`."""
    namespace, sides = _get_namespace(boxes), boxes[..., 2:]
    centers = boxes[..., :2] + deltas[..., :2] * sides
    return namespace.concatenate([centers, sides * namespace.exp(deltas[..., 2:])], -1)


def compute_inside_fractions(boxes: Floats, frame_sizes: Floats) -> Floats:
    """Return (N, 4): each box's fraction inside the left, top, right and bottom frame edge.

    The fractions are not clipped to [0, 1].
    """
    centers, sides = boxes[:, :2], boxes[:, 2:]
    return np.concatenate([centers / sides, (frame_sizes - centers) / sides], 1) + 0.5


def confine_to_frame(boxes: Floats, frame_sizes: Floats) -> Floats:
    """Translate (N, 4) boxes so that at least a tenth of each side is inside the frame."""
    overhang = boxes[:, 2:] * _MAX_OVERHANG_FRACTION
    centers = np.minimum(np.maximum(boxes[:, :2], -overhang), frame_sizes + overhang)
    return np.concatenate([centers, boxes[:, 2:]], 1)


def clip_to_frame(boxes: Floats, frame_size: tuple[int, int]) -> Floats:
    """Intersect (N, 4) boxes with the frame, after `confine_to_frame` so that none is empty."""
    limits = np.array(frame_size * 2, np.float32)
    corners = to_corners(confine_to_frame(boxes, limits[:2]))
    return from_corners(np.minimum(np.maximum(corners, 0), limits))
