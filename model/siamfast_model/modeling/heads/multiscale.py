"""SiamMT's similarity head: cross-correlation at three scales."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamfast_model.modeling.dimensions import CORRELATION_KERNEL_BINS
from siamfast_model.modeling.heads.similarity import (
    ExemplarPooler,
    SearchPooler,
    SimilarityResponse,
    correlate_pairwise,
    create_centered_grid,
)

SCALE_COUNT = 3
INITIAL_MATCH_MARGIN = 6.0
"""The initial logit difference between identical and independent unit-variance features."""


class MultiScaleCorrelation(nn.Module):
    """The scales serve as anchors, so boxes keep their aspect ratio."""

    def __init__(self, channels: int, scale_step: float) -> None:
        super().__init__()
        self.scale_step = scale_step
        gain = INITIAL_MATCH_MARGIN / (channels * CORRELATION_KERNEL_BINS**2)
        self.log_gain = nn.Parameter(torch.tensor(math.log(gain)))
        self.bias = nn.Parameter(torch.tensor(-INITIAL_MATCH_MARGIN / 2))
        self.log_sharpness = nn.Parameter(torch.tensor(1.0))

    def extract_kernels(self, pool_features: ExemplarPooler) -> Tensor:
        """Return the (N, C, 6, 6) exemplars."""
        return pool_features(CORRELATION_KERNEL_BINS).permute(0, 3, 1, 2)

    def forward(
        self, pool_features: SearchPooler, kernels: Tensor, expected_sides: Tensor, bin_count: int
    ) -> SimilarityResponse:
        """Search areas of `bin_count` bins per side. `expected_sides` is (N, 2), in bins."""
        # With an even kernel, an even crop puts one response on the center.
        scales = [self.scale_step ** (index - 1) for index in range(SCALE_COUNT)]
        search_areas = torch.stack([pool_features(bin_count - 1, scale) for scale in scales], 1)
        kernels = (kernels * self.log_gain.exp()).permute(0, 2, 3, 1)[:, None]
        logits = correlate_pairwise(search_areas, kernels).float().sum(4) + self.bias.float()
        offsets, scale_indices = self._interpolate_peaks(logits).split([2, 1], 2)
        factors = (scale_indices * math.log(self.scale_step)).exp()
        boxes = torch.cat([offsets * factors, expected_sides[:, None] * factors], 2)
        return SimilarityResponse(logits, boxes)

    def _interpolate_peaks(self, logits: Tensor) -> Tensor:
        """Return (N, H * W, 3) x, y and scale: the soft argmax of each 3x3x3 neighborhood."""
        side = logits.shape[-1]
        shifted = logits - logits.amax((1, 2, 3), keepdim=True)
        weights = (shifted * self.log_sharpness.float().exp()).clamp_min(-60).exp()
        total = weights.sum(1, keepdim=True)
        grid = create_centered_grid(side, logits.device).T.unflatten(1, (side, side))
        sums = torch.cat([total * grid, weights[:, 2:] - weights[:, :1], total], 1)
        sums = F.avg_pool2d(sums, 3, 1, 1).flatten(2).mT
        return sums[..., :3] / sums[..., 3:]
