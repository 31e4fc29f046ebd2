"""The paper's RoI extractor (section III-A): RoI Align on the level that equation 1 selects."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from siamfast_model.modeling.dimensions import PYRAMID_LEVEL_COUNT
from siamfast_model.modeling.poolers import compute_bin_centers
from siamfast_model.modeling.transforms import BoxTransform


class PyramidRegions(NamedTuple):
    """The pyramids of any number of frames, and the position of N regions in them."""

    table: Tensor
    """(cells, C): each frame's levels, the finest first, row by row."""
    frame_offsets: Tensor
    """(N,) index in `table` of the first cell of the region's frame."""
    frame_sizes: Tensor
    """(N, 2) integer width and height of the encoded frame, with its padding."""
    bounds: Tensor
    """(N, 4) corners of the part of that frame that holds pixels. Samples outside it are zero."""
    transform: BoxTransform
    """From the region's coordinates to pixels of the encoded frame."""


def assign_levels(bin_sizes_px: Tensor) -> Tensor:
    """(N,) levels for (N, 2) bin sizes in frame pixels.

    For a search area of 31 bins, equation 1 reduces to floor(log2(bin size)).
    """
    log_sizes = (bin_sizes_px[:, 0] * bin_sizes_px[:, 1]).log() * (0.5 / math.log(2))
    # Unlike `clamp`, comparisons give a valid level for NaN, so no index is out of range.
    thresholds = torch.arange(2, PYRAMID_LEVEL_COUNT + 1, device=log_sizes.device)
    return 1 + (log_sizes[:, None] >= thresholds).sum(1)


def pool_regions(
    regions: PyramidRegions, centers: Tensor, bin_sizes: Tensor, bin_count: int
) -> Tensor:
    """RoI Align with one bilinear sample per bin, as one gather for all regions and levels.

    Args:
        regions: The pyramids, and where each region lies in them.
        centers: (N, 2) centers of the crops, in the regions' coordinates.
        bin_sizes: (N, 2) width and height of a bin, in the regions' coordinates.
        bin_count: The side of a crop.

    Returns:
        (N, bin_count, bin_count, C) features.
    """
    table, (origins, scales) = regions.table, regions.transform
    levels = assign_levels(bin_sizes * scales)
    all_levels = torch.arange(1, PYRAMID_LEVEL_COUNT + 1, device=table.device)
    all_strides = (2.0**all_levels).round().long()
    all_sizes = (regions.frame_sizes[:, None] - 1) // all_strides[:, None] + 1
    is_finer, is_level = all_levels < levels[:, None], (all_levels == levels[:, None]).long()
    offsets = regions.frame_offsets + (all_sizes[..., 0] * all_sizes[..., 1] * is_finer).sum(1)
    map_sizes = (all_sizes * is_level[..., None]).sum(1)
    strides = (all_strides * is_level).sum(1)

    # Axes from here on: region, x or y, bin, and the two nearest cells.
    points = (
        compute_bin_centers(centers, bin_sizes, bin_count) * scales[..., None] + origins[..., None]
    )
    is_inside = (points >= regions.bounds[:, :2, None]) & (points <= regions.bounds[:, 2:, None])
    positions = ((points - 0.5) / strides[:, None, None])[..., None]
    cells = positions.floor() + torch.arange(2, device=table.device)
    weights = (1 - (positions - cells).abs()) * is_inside[..., None]
    x, y = cells.long().clamp_min(0).minimum(map_sizes[..., None, None] - 1).unbind(1)
    row_starts = offsets[:, None, None] + y * map_sizes[:, :1, None]
    indices = row_starts[:, :, None, :, None] + x[:, None, :, None, :]
    weights = weights[:, 1, :, None, :, None] * weights[:, 0, None, :, None, :]
    samples = table.index_select(0, indices.flatten()).view(
        -1, bin_count, bin_count, 4, table.shape[1]
    )
    return (samples * weights.flatten(3)[..., None].to(table.dtype)).sum(3, dtype=table.dtype)
