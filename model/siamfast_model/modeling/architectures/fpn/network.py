"""Section III of the paper, followed by a pixel-wise refinement on the same pyramid."""

from functools import partial

import torch
from torch import Tensor, nn

from siamfast_model.modeling.architectures.fpn.config import BIN_PX, SEARCH_BINS, FpnConfig
from siamfast_model.modeling.architectures.fpn.pooler import PyramidRegions, pool_regions
from siamfast_model.modeling.architectures.pixelwise.network import PixelwiseNetwork
from siamfast_model.modeling.architectures.roi.config import compute_bin_size
from siamfast_model.modeling.backbones.fpn import FeaturePyramid
from siamfast_model.modeling.backbones.resnet import ResNet
from siamfast_model.modeling.heads.proposals import SearchArea, generate_similarity_proposals
from siamfast_model.modeling.heads.rpn import PairwiseRpn
from siamfast_model.modeling.layers import ResidualBlock, make_downsample_conv
from siamfast_model.modeling.network import (
    BoxEstimate,
    Features,
    Proposals,
    SearchPrior,
    SiameseNetwork,
)
from siamfast_model.modeling.transforms import BoxTransform


class RefinementNetwork(PixelwiseNetwork):
    """The pixel-wise network, with pooled pyramid features in place of its first convolution."""

    def __init__(self, config: FpnConfig) -> None:
        super().__init__(config.refinement)
        width = config.refinement_widths[0]
        self.backbone.fine = nn.Sequential(
            make_downsample_conv(config.channels, width),
            nn.ReLU(inplace=True),
            ResidualBlock(width),
        )

    def extract_features(self, tiles: Tensor) -> Features:
        """Compute the features of (N, S / 2, S / 2, C) pooled pyramid features."""
        return self.backbone(tiles.permute(0, 3, 1, 2))


class FpnNetwork(SiameseNetwork):
    """The heads' `features` are `[PyramidRegions]`, built on the result of `extract_features`."""

    config: FpnConfig
    backbone: ResNet

    def __init__(self, config: FpnConfig) -> None:
        super().__init__(config)
        self.backbone = ResNet(config.backbone_widths, config.backbone_widths[0])
        self.pyramid = FeaturePyramid(self.backbone.widths, config.channels)
        self.rpn = PairwiseRpn(config.channels, config.score_channels, config.box_channels)
        self.refinement = RefinementNetwork(config)

    def extract_features(self, tiles: Tensor) -> Features:
        """Return one (V, cells, C) table of all levels of (V, H, W, 3) whole frames.

        H and W must be `n * PYRAMID_GRID_PX + 1`. The finest level's cells come first.
        """
        levels = self.pyramid.compute_all_levels(self.backbone(self.normalize_images(tiles)))
        return [torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels], 1)]

    def extract_template(self, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
        bin_px = compute_bin_size(boxes[:, 2:]).expand(-1, 2)
        kernels = self.rpn.extract_kernels(partial(pool_regions, features[0], boxes[:, :2], bin_px))
        tile_features, window = self.extract_refinement_features(features[0], boxes)
        templates, embeddings = self.refinement.extract_template(
            tile_features, window.invert_boxes(boxes)
        )
        return torch.cat([kernels.flatten(1), templates.to(kernels.dtype)], 1), embeddings

    def generate_proposals(
        self, features: Features, templates: Tensor, prior: SearchPrior
    ) -> Proposals:
        """The PD-RPN's 25x25 proposals."""
        config, regions = self.config, features[0]
        kernels = templates[..., : config.kernel_size].to(regions.table.dtype)
        return generate_similarity_proposals(
            self.rpn,
            partial(pool_regions, regions),
            kernels.unflatten(2, config.kernel_shape),
            prior,
            SearchArea(config.tile_size / 2, BIN_PX, SEARCH_BINS),
            with_penalties=True,
        )

    def refine_estimate(
        self, features: Features, templates: Tensor, prior: SearchPrior, estimate: BoxEstimate
    ) -> BoxEstimate:
        candidates = torch.cat([estimate.boxes[:, :2], prior.boxes[:, 2:]], 1)
        tile_features, window = self.extract_refinement_features(features[0], candidates)
        refined = self.refinement.locate_targets(
            tile_features, templates[..., self.config.kernel_size :], window.invert_prior(prior)
        )
        return refined._replace(boxes=window.apply_to_boxes(refined.boxes))

    def extract_refinement_features(
        self, regions: PyramidRegions, boxes: Tensor
    ) -> tuple[Features, BoxTransform]:
        """Return the features of tiles around (N, 4) `boxes`, and those tiles' windows."""
        config = self.refinement.config
        window = BoxTransform.from_regions(config, boxes)
        pooled = pool_regions(regions, boxes[:, :2], 2 * window.scales, config.tile_size // 2)
        return self.refinement.extract_features(pooled), window
