"""Fixed dimensions of backbones and heads, from which configs compute geometry without torch."""

import math

PYRAMID_LEVEL_COUNT = 4
"""Level k has stride 2^k."""
PYRAMID_GRID_PX = 2**PYRAMID_LEVEL_COUNT
"""An input side of `n * PYRAMID_GRID_PX + 1` aligns the grids of all levels."""

ALEXNET_LEVEL = 3
ALEXNET_STRIDE_PX = 2**ALEXNET_LEVEL
ALEXNET_RECEPTIVE_FIELD_PX = 87


def compute_alexnet_effective_size(side_px: int) -> int:
    """Return SiamMT's N': the pixel count from the first to the last cell center, inclusive."""
    cell_count = math.ceil((side_px - ALEXNET_RECEPTIVE_FIELD_PX + 1) / ALEXNET_STRIDE_PX)
    return (cell_count - 1) * ALEXNET_STRIDE_PX + 1


ALEXNET_BORDER_PX = (ALEXNET_RECEPTIVE_FIELD_PX - 1) // 2
"""SiamMT's (N - N') / 2: the input pixels before the first cell center of the unpadded network."""

PIXELWISE_STRIDE_PX = 4
PIXELWISE_BOX_CELLS = 6
PIXELWISE_TEMPLATE_CELLS = PIXELWISE_BOX_CELLS + 2
"""A template covers the box and a border of one cell of background."""

RPN_EXEMPLAR_BINS = 7
RPN_KERNEL_BINS = RPN_EXEMPLAR_BINS - 2
CORRELATION_KERNEL_BINS = 6

ALIGNMENT_BOX_CELLS = 8
ALIGNMENT_TEMPLATE_CELLS = ALIGNMENT_BOX_CELLS + 2
ALIGNMENT_PATCH_CELLS = ALIGNMENT_BOX_CELLS + 6
ALIGNMENT_FOREGROUND_CHANNELS = 8
