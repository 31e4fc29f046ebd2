"""Layers shared by the pixel-wise backbone and head."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu_()) + x).relu_()


class PixelShuffleUpsample(nn.Conv2d):
    """A 1x1 convolution and a pixel shuffle, which double the height and width."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, 4 * out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(super().forward(x), 2)


def make_downsample_conv(in_channels: int, out_channels: int) -> nn.Conv2d:
    """Return a stride-2 convolution. Its even kernel keeps the grid centered on the tile."""
    return nn.Conv2d(in_channels, out_channels, 4, 2, 1)


def l2_normalize(vectors: Tensor, min_norm: float) -> Tensor:
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(min_norm)
