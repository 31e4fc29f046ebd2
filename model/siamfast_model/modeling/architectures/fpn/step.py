"""The two stages of a step, as pure functions that can be exported or captured."""

import torch
from torch import Tensor, nn

from siamfast_model.modeling.architectures.fpn.pooler import PyramidRegions
from siamfast_model.modeling.architectures.fpn.queries import PYRAMID_QUERY_COLUMN_WIDTHS
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.step import run_heads
from siamfast_model.modeling.transforms import BoxTransform


class BackboneStep(nn.Module):
    """Maps (V, H, W, 3) padded uint8 BGR frames to their (V * cells, C) pyramid table."""

    def __init__(self, network: SiameseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, frames: Tensor) -> Tensor:
        return self.network.extract_features(frames)[0].flatten(0, 1)


class HeadStep(nn.Module):
    """`run_heads` on a pyramid table, with (N, PYRAMID_QUERY_SIZE) queries."""

    def __init__(self, network: SiameseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, table: Tensor, templates: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        priors, origins, steps, input_sizes, padded_sizes, offsets = queries.split(
            PYRAMID_QUERY_COLUMN_WIDTHS, 1
        )
        regions = PyramidRegions(
            table,
            offsets[:, 0].long(),
            padded_sizes.long(),
            torch.cat([torch.zeros_like(input_sizes), input_sizes], 1),
            BoxTransform(origins, steps),
        )
        return run_heads(self.network, [regions], templates, priors)
