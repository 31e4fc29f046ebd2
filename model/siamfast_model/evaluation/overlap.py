"""Intersection over union, independent of the model's so that a bug cannot affect both."""

import numpy as np

from siamfast_core.types import Floats


def compute_corner_iou(first: Floats, second: Floats) -> Floats:
    """Broadcast over (..., 4) `x0, y0, x1, y1` boxes. An empty or NaN box gives 0."""
    low = np.maximum(first[..., :2], second[..., :2])
    high = np.minimum(first[..., 2:], second[..., 2:])
    intersection = np.maximum(high - low, 0).prod(-1)
    areas = [(box[..., 2:] - box[..., :2]).prod(-1) for box in (first, second)]
    union = areas[0] + areas[1] - intersection
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=intersection > 0)
