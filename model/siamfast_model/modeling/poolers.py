"""RoI Align with one sample per bin, where each region has its own feature map."""

import torch
from torch import Tensor


def compute_bin_centers(centers: Tensor, bin_px: Tensor, bin_count: int) -> Tensor:
    """Return the (N, 2, bin_count) x and y coordinates of grids around (N, 2) `centers`."""
    offsets = torch.arange(bin_count, device=centers.device) - (bin_count - 1) / 2
    return centers[:, :, None] + bin_px[:, :, None] * offsets


def roi_align(maps: Tensor, points: Tensor) -> Tensor:
    """Sample square (N, H, H, C) maps at (N, 2, B) cell coordinates. Returns (N, B, B, C).

    Bilinear sampling on an axis-aligned grid is two matrix products, which every backend runs
    efficiently. The maps are zero-padded.
    """
    _, side, _, channels = maps.shape
    cells = torch.arange(side, device=maps.device)
    x_weights, y_weights = (1 - (points[..., None] - cells).abs()).relu().to(maps.dtype).unbind(1)
    rows = (y_weights @ maps.flatten(2)).unflatten(2, (side, channels))
    return x_weights[:, None] @ rows
