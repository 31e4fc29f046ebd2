"""Types and operators shared by the RPN and the multi-scale correlation head."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type ExemplarPooler = Callable[[int], Tensor]
"""Maps a bin count B to (N, B, B, C) features centered on the targets."""
type SearchPooler = Callable[[int, float], Tensor]
"""Maps a bin count B and a bin size factor to the (N, B, B, C) features of the search areas."""


class SimilarityResponse(NamedTuple):
    """The response at H x W positions, where H and W are the search area's bin count minus 6."""

    logits: Tensor
    """(N, A, H, W)."""
    boxes: Tensor
    """(N, H * W, 4) box of each position's best anchor, in bins from the search area's center."""


def create_centered_grid(side: int, device: torch.device | None = None) -> Tensor:
    """Return the (side * side, 2) x and y of a grid's cells in row-major order, from its center."""
    offsets = torch.arange(side, device=device) - (side - 1) / 2
    return torch.stack(torch.meshgrid(offsets, offsets, indexing="xy"), 2).flatten(0, 1)


def correlate_pairwise(search_areas: Tensor, kernels: Tensor) -> Tensor:
    """Cross-correlate each (k, k, C) kernel depthwise with its own (H, H, C) search area.

    On CUDA this is one convolution with N * C groups. Elsewhere it is a sum of shifted products,
    because an exported graph cannot have a group count that depends on N.
    """
    if search_areas.is_cuda:
        return correlate_grouped(search_areas, kernels)
    side = kernels.shape[-2]
    span = search_areas.shape[-2] - side + 1
    products = (
        search_areas[..., y : y + span, x : x + span, :] * kernels[..., y, x, None, None, :]
        for y in range(side)
        for x in range(side)
    )
    return sum(products, next(products))


def correlate_grouped(search_areas: Tensor, kernels: Tensor) -> Tensor:
    """`correlate_pairwise` as one depthwise convolution."""
    count, height, width, channels = search_areas.shape
    planes = search_areas.permute(0, 3, 1, 2).contiguous().view(1, -1, height, width)
    weights = kernels.permute(0, 3, 1, 2).contiguous().flatten(0, 1)[:, None]
    responses = torch.conv2d(planes, weights, groups=count * channels)
    return responses[0].unflatten(0, (count, channels)).permute(0, 2, 3, 1)
