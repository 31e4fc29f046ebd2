"""The multi-object penalization module (section III-C). Penalties are subtracted from logits."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def compute_displacement_penalty(offsets: Tensor) -> Tensor:
    """A heavy-tailed penalty on (..., 2) offsets in standard deviations, which permits jumps."""
    return 2 * torch.log(1 + offsets.square().sum(-1) / 4)


def erode_scores(scores: Tensor) -> Tensor:
    """Apply a 3x3 minimum filter to (N, A, H, W) scores, which removes isolated peaks."""
    return -F.max_pool2d(-scores, 3, 1, 1)


def compute_distractor_penalty(
    coordinates: Tensor, neighbor_boxes: Tensor, radius: float
) -> Tensor:
    """Return (N, H, H): 1 - L of equations 2 and 3, evaluated directly on the search grid.

    Args:
        coordinates: (H,) grid coordinates, equal on both axes.
        neighbor_boxes: (N, K, 4) in the units of `coordinates`.
        radius: The half-width of each neighbor's window, in units of its sides.
    """
    centers, sides = neighbor_boxes[..., :2, None], neighbor_boxes[..., 2:, None]
    offsets = (coordinates - centers) / (sides * radius)
    x_windows, y_windows = (offsets.clamp(-1, 1) * (math.pi / 2)).cos().square().unbind(2)
    return (x_windows[:, :, None] * y_windows[..., None]).amax(1)


def compute_shape_penalty(sides: Tensor, expected_sides: Tensor) -> Tensor:
    """Return the absolute change in log size plus that in log aspect ratio, for (..., 2) sides."""
    log_width, log_height = (sides / expected_sides).log().unbind(-1)
    return (log_width + log_height).abs() / 2 + (log_width - log_height).abs()
