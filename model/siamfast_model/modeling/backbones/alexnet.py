"""SiamFC's AlexNet as used by SiamMT: unpadded, with batch norm folded into the convolutions."""

from collections.abc import Sequence

from torch import Tensor, nn


class AlexNet(nn.Module):
    def __init__(self, widths: Sequence[int], channels: int) -> None:
        super().__init__()
        self.stages = nn.Sequential(
            nn.Conv2d(3, widths[0], 11, 2),
            nn.MaxPool2d(3, 2),
            nn.ReLU(inplace=True),
            nn.Conv2d(widths[0], widths[1], 5, groups=2),
            nn.MaxPool2d(3, 2),
            nn.ReLU(inplace=True),
            nn.Conv2d(widths[1], widths[2], 3),
            nn.ReLU(inplace=True),
            nn.Conv2d(widths[2], widths[3], 3, groups=2),
            nn.ReLU(inplace=True),
            nn.Conv2d(widths[3], channels, 3, groups=2),
        )

    @property
    def convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.stages if isinstance(layer, nn.Conv2d)]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalized (N, 3, H, W) images to one feature map at stride 8."""
        return [self.stages(images)]
