"""Crop windows as tensors, for windows that are chosen on the device."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.network import SearchPrior


class BoxTransform(NamedTuple):
    """For each of N regions, maps a point p to `origins + p * scales`. Both are (N, 2)."""

    origins: Tensor
    scales: Tensor

    @classmethod
    def from_regions(cls, config: ArchitectureConfig, regions: Tensor) -> Self:
        """Return the transforms from tiles centered on (N, 4) `regions` to their coordinates."""
        crop_sizes = config.compute_crop_size(regions[:, 2:])
        return cls(regions[:, :2] - crop_sizes / 2, crop_sizes / config.tile_size)

    def apply_to_boxes(self, boxes: Tensor) -> Tensor:
        """Map (N, 4) boxes."""
        return torch.cat([boxes[:, :2] * self.scales + self.origins, boxes[:, 2:] * self.scales], 1)

    def invert_boxes(self, boxes: Tensor) -> Tensor:
        """Map (N, 4) or (N, K, 4) boxes in the opposite direction."""
        origins, scales = (part[:, None] if boxes.ndim == 3 else part for part in self)
        return torch.cat([(boxes[..., :2] - origins) / scales, boxes[..., 2:] / scales], -1)

    def invert_prior(self, prior: SearchPrior) -> SearchPrior:
        return SearchPrior(
            self.invert_boxes(prior.boxes),
            prior.position_stds / self.scales,
            self.invert_boxes(prior.neighbor_boxes),
        )
