"""The anchor-free head of the pixel-wise architecture."""

import torch.nn.functional as F
from torch import Tensor, nn

from siamfast_model.modeling.dimensions import PIXELWISE_TEMPLATE_CELLS
from siamfast_model.modeling.layers import PixelShuffleUpsample, ResidualBlock, make_downsample_conv
from siamfast_model.modeling.precision import disable_autocast


class PixelwiseHead(nn.Module):
    def __init__(self, fine_width: int, coarse_width: int, context_width: int) -> None:
        super().__init__()
        self.from_matches = nn.Conv2d(2 * PIXELWISE_TEMPLATE_CELLS**2, fine_width, 1)
        self.from_priors = nn.Conv2d(4, fine_width, 1)
        self.from_fine = nn.Conv2d(fine_width, fine_width, 1)
        self.fine = nn.Conv2d(fine_width, fine_width, 3, padding=1)
        self.mask_out = nn.Linear(fine_width, 1)
        self.down = make_downsample_conv(fine_width, coarse_width)
        self.from_coarse = nn.Conv2d(coarse_width, coarse_width, 1)
        self.coarse = ResidualBlock(coarse_width)
        self.context = nn.Sequential(
            make_downsample_conv(coarse_width, context_width),
            nn.ReLU(inplace=True),
            ResidualBlock(context_width),
            PixelShuffleUpsample(context_width, coarse_width),
        )
        self.last = nn.Sequential(
            ResidualBlock(coarse_width), nn.Conv2d(coarse_width, coarse_width, 3, padding=1)
        )
        self.box_out = nn.Linear(coarse_width, 10)

    def forward(
        self, matches: Tensor, prior_maps: Tensor, fine: Tensor, coarse: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (N, P, 10) outputs at stride 8, and (N, H, W) mask logits at stride 4."""
        x = self.from_matches(matches) + self.from_priors(prior_maps) + self.from_fine(fine)
        x = self.fine(x.relu_()).relu_()
        mask_logits = self.mask_out(x.permute(0, 2, 3, 1))[..., 0]
        x = self.coarse((self.down(x) + self.from_coarse(coarse)).relu_())
        x = self.last((x + self.context(x)).relu_()).relu_().permute(0, 2, 3, 1).flatten(1, 2)
        # Half precision cannot represent sub-pixel box coordinates.
        with disable_autocast(x):
            outputs = F.linear(x.float(), self.box_out.weight.float(), self.box_out.bias.float())
        return outputs, mask_logits
