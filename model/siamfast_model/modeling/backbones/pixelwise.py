"""The small residual backbone of the pixel-wise architecture."""

from torch import Tensor, nn

from siamfast_model.modeling.layers import (
    PixelShuffleUpsample,
    ResidualBlock,
    l2_normalize,
    make_downsample_conv,
)


class PixelwiseBackbone(nn.Module):
    def __init__(self, fine_width: int, coarse_width: int, channels: int) -> None:
        super().__init__()
        relu = nn.ReLU(inplace=True)
        self.fine = nn.Sequential(
            make_downsample_conv(3, fine_width // 2),
            relu,
            make_downsample_conv(fine_width // 2, fine_width),
            relu,
            ResidualBlock(fine_width),
        )
        self.coarse = nn.Sequential(
            make_downsample_conv(fine_width, coarse_width),
            relu,
            ResidualBlock(coarse_width),
            ResidualBlock(coarse_width),
        )
        self.lateral = nn.Conv2d(fine_width, channels, 1)
        self.top_down = PixelShuffleUpsample(coarse_width, channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return (N, C', H, W) maps at strides 4 and 8, and (N, H, W, C) unit keys at stride 4."""
        fine = self.fine(images)
        coarse = self.coarse(fine)
        keys = (self.lateral(fine) + self.top_down(coarse)).permute(0, 2, 3, 1)
        return [fine, coarse, l2_normalize(keys, 1e-3)]
