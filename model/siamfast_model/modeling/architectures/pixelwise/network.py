"""The pixel-wise network.

Every cell of a tile is correlated with every cell of both templates, so the head receives part
correspondences that persist under rotation and deformation.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.backbones.pixelwise import PixelwiseBackbone
from siamfast_model.modeling.dimensions import (
    PIXELWISE_BOX_CELLS,
    PIXELWISE_STRIDE_PX,
    PIXELWISE_TEMPLATE_CELLS,
)
from siamfast_model.modeling.heads.pixelwise import PixelwiseHead
from siamfast_model.modeling.layers import l2_normalize
from siamfast_model.modeling.network import Features, Proposals, SearchPrior, SiameseNetwork
from siamfast_model.modeling.poolers import compute_bin_centers, roi_align
from siamfast_model.structures.tracks import EMBEDDING_SIZE

MATCH_GAIN = 3.0


class PixelwiseNetwork(SiameseNetwork):
    anchors: Tensor
    cell_centers: Tensor

    def __init__(self, config: PixelwiseConfig) -> None:
        super().__init__(config)
        fine_width, coarse_width, context_width = config.backbone_widths
        channels, stride = config.channels, PIXELWISE_STRIDE_PX
        self.backbone = PixelwiseBackbone(fine_width, coarse_width, channels)
        self.head = PixelwiseHead(fine_width, coarse_width, context_width)
        self.gate = nn.Conv2d(channels, channels, 3, padding=1)
        self.gate_out = nn.Linear(channels, 1)
        self.embed = nn.Linear(channels * (PIXELWISE_TEMPLATE_CELLS // 2) ** 2, 4 * EMBEDDING_SIZE)
        self.embed_last = nn.Linear(4 * EMBEDDING_SIZE, EMBEDDING_SIZE)
        coordinates = torch.arange(stride, config.tile_size, 2 * stride).float()
        anchors = torch.cartesian_prod(coordinates, coordinates).flip(1)[None]
        self.register_buffer("anchors", anchors, persistent=False)
        cell_centers = torch.arange(stride / 2, config.tile_size, stride)
        self.register_buffer("cell_centers", cell_centers, persistent=False)

    def extract_features(self, tiles: Tensor) -> Features:
        return self.backbone(self.normalize_images(tiles))

    def extract_template(self, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
        bin_px = boxes[:, 2:] / PIXELWISE_BOX_CELLS
        points = compute_bin_centers(boxes[:, :2], bin_px, PIXELWISE_TEMPLATE_CELLS)
        keys = roi_align(features[2], points / PIXELWISE_STRIDE_PX - 0.5)
        hidden = self.gate(keys.permute(0, 3, 1, 2) * 4).relu_()
        # The gate attenuates occluded and textureless cells.
        gains = (self.gate_out(hidden.permute(0, 2, 3, 1)) + 2).sigmoid()
        templates = l2_normalize(keys, 0.3) * gains
        pooled = F.avg_pool2d(hidden, 2).permute(0, 2, 3, 1).flatten(1)
        embeddings = self.embed_last(self.embed(pooled).relu_()).float()
        return templates.flatten(1), l2_normalize(embeddings, 1e-3)

    def generate_proposals(
        self, features: Features, templates: Tensor, prior: SearchPrior
    ) -> Proposals:
        fine, coarse, keys = features
        cells = templates.to(keys.dtype).reshape(-1, 2 * PIXELWISE_TEMPLATE_CELLS**2, keys.shape[3])
        matches = (keys.flatten(1, 2) @ (cells * MATCH_GAIN).mT).relu()
        matches = matches.unflatten(1, keys.shape[1:3]).permute(0, 3, 1, 2)
        prior_maps = self._rasterize_prior(prior).to(keys.dtype)
        outputs, mask_logits = self.head(matches, prior_maps, fine, coarse)
        logits, offsets, log_ratios, log_errors, presence_logits = outputs.split([1, 2, 2, 4, 1], 2)
        sides = prior.boxes[:, None, 2:] * (log_ratios / 4).clamp(-1.5, 1.5).exp()
        return Proposals(
            logits[..., 0],
            self.anchors,
            torch.cat([self.anchors + offsets * PIXELWISE_STRIDE_PX, sides], 2),
            (log_errors - 2.8).clamp(-5, 0),
            presence_logits[..., 0],
            mask_logits,
        )

    def _rasterize_prior(self, prior: SearchPrior) -> Tensor:
        """Return (N, 4, H, W) maps: expected width and height, neighbor boxes, neighbor centers."""
        half_sides = prior.boxes[:, 2:, None] / 2
        center_distances = (self.cell_centers - self.config.tile_size / 2).abs()
        x_profile, y_profile = (center_distances / half_sides - 1).unbind(1)
        centers, sides = prior.neighbor_boxes[..., :2, None], prior.neighbor_boxes[..., 2:, None]
        depths = 1 - (self.cell_centers - centers).abs() * 2 / sides
        profiles = torch.stack([(depths * 4 + 0.5).clamp(0, 1), depths.relu()], 1)
        neighbor_maps = profiles[:, :, :, 1].mT @ profiles[:, :, :, 0]
        size_maps = torch.broadcast_tensors(x_profile[:, None], y_profile[:, :, None])
        maps = torch.cat([torch.stack(size_maps, 1), neighbor_maps.clamp_max(1)], 1)
        return maps.contiguous(memory_format=torch.channels_last)
