"""ResNet-18's stem and first three stages, padded, with batch norm folded into the convolutions."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1)
        self.shortcut = (
            nn.Conv2d(in_channels, out_channels, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.conv1(x).relu_()).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """Has one stage for each of up to three `stage_widths`."""

    def __init__(self, stage_widths: Sequence[int], stem_width: int) -> None:
        super().__init__()
        self.widths = (stem_width, *stage_widths)
        self.stem = nn.Conv2d(3, stem_width, 7, 2, 3)
        self.stages = nn.ModuleList(
            nn.Sequential(BasicBlock(in_width, width, stride), BasicBlock(width, width, 1))
            for in_width, width, stride in zip(self.widths, stage_widths, (1, 2, 2), strict=False)
        )

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized (N, 3, H, W) images to feature maps at strides 2, 4, 8 and 16.

        Cell i of the map at stride s is centered on pixel i * s.
        """
        maps = [self.stem(images).relu_()]
        x = F.max_pool2d(maps[0], 3, 2, 1)
        for stage in self.stages:
            x = stage(x)
            maps.append(x)
        return maps
