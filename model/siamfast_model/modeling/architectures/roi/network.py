"""The RoI networks. Their heads read features only through `pool_features`."""

from abc import abstractmethod
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from siamfast_model.modeling.architectures.roi.config import (
    REFINEMENT_BIAS_SIZE,
    CorrelationConfig,
    RoiConfig,
    RpnConfig,
    compute_bin_size,
)
from siamfast_model.modeling.backbones.alexnet import AlexNet
from siamfast_model.modeling.backbones.fpn import FeaturePyramid, SingleLevelPyramid
from siamfast_model.modeling.backbones.resnet import ResNet
from siamfast_model.modeling.dimensions import (
    ALIGNMENT_BOX_CELLS,
    ALIGNMENT_PATCH_CELLS,
    ALIGNMENT_TEMPLATE_CELLS,
)
from siamfast_model.modeling.heads.alignment import AlignmentHead, AlignmentTemplate
from siamfast_model.modeling.heads.box_coder import decode_boxes
from siamfast_model.modeling.heads.box_refinement import BoxRefinementHead
from siamfast_model.modeling.heads.multiscale import MultiScaleCorrelation
from siamfast_model.modeling.heads.proposals import (
    RECENT_TEMPLATE_FRACTION,
    SearchArea,
    generate_similarity_proposals,
)
from siamfast_model.modeling.heads.rpn import PairwiseRpn
from siamfast_model.modeling.network import (
    BoxEstimate,
    Features,
    Proposals,
    SearchPrior,
    SiameseNetwork,
)
from siamfast_model.modeling.poolers import compute_bin_centers, roi_align
from siamfast_model.structures.tracks import EMBEDDING_SIZE

INITIAL_ALIGNMENT_WEIGHT, RECENT_ALIGNMENT_WEIGHT, REFINEMENT_WEIGHT = 0.5, 0.04, 1.5
"""Factors on the inverse-variance weights of the three refined boxes."""
MAX_REFINEMENT_LOG_ERROR = -2.35


class RoiNetwork(SiameseNetwork):
    config: RoiConfig
    backbone: ResNet | AlexNet
    pyramid: FeaturePyramid | SingleLevelPyramid

    def __init__(self, config: RoiConfig) -> None:
        # Attribute names are state dict keys, and their order indexes stored optimizer states.
        super().__init__(config)
        widths = config.backbone_widths
        if config.backbone == "resnet18":
            self.backbone = ResNet(widths[: config.levels[1] - 1], widths[0])
            self.pyramid = FeaturePyramid(self.backbone.widths, config.channels)
        else:
            self.backbone, self.pyramid = AlexNet(widths, config.channels), SingleLevelPyramid()
        self.similarity = self._build_similarity_head()
        if config.refine:
            self.aligner = AlignmentHead(config.channels)
            self.outliner = BoxRefinementHead(config.channels)

    @abstractmethod
    def _build_similarity_head(self) -> PairwiseRpn | MultiScaleCorrelation: ...

    def extract_features(self, tiles: Tensor) -> Features:
        maps = self.backbone(self.normalize_images(tiles))
        return [self.pyramid(maps, self.config.level).permute(0, 2, 3, 1)]

    def pool_features(
        self, features: Features, centers: Tensor, bin_px: Tensor, bin_count: int
    ) -> Tensor:
        """Return (N, B, B, C) features on grids with (N, 2) `centers` and spacing `bin_px`.

        Cell i of the feature map is centered on tile pixel `border_px + i * stride`.
        """
        points = compute_bin_centers(centers, bin_px, bin_count) - (self.config.border_px + 0.5)
        return roi_align(features[0], points / 2**self.config.level)

    def extract_template(self, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
        bin_px = compute_bin_size(boxes[:, 2:])
        pool_exemplars = partial(self.pool_features, features, boxes[:, :2], bin_px)
        kernels = self.similarity.extract_kernels(pool_exemplars)
        # These networks have no trained embedding, so the kernel's spatial mean is used.
        means = F.pad(kernels.float().mean((2, 3)), (0, EMBEDDING_SIZE))[:, :EMBEDDING_SIZE]
        if self.config.refine:
            refinement_part = self._extract_refinement_template(features, boxes)
        else:
            refinement_part = torch.zeros_like(boxes).repeat(1, REFINEMENT_BIAS_SIZE // 4)
        templates = torch.cat([kernels.flatten(1), refinement_part.to(kernels.dtype)], 1)
        return templates, F.normalize(means, dim=1, eps=1e-3)

    def generate_proposals(
        self, features: Features, templates: Tensor, prior: SearchPrior
    ) -> Proposals:
        config = self.config
        kernels = templates[..., : config.template_part_sizes[0]].to(features[0].dtype)
        return generate_similarity_proposals(
            self.similarity,
            partial(self.pool_features, features),
            kernels.unflatten(2, config.kernel_shape),
            prior,
            SearchArea(config.tile_size / 2, config.bin_px, config.search_bins),
            config.penalties,
        )

    def refine_estimate(
        self, features: Features, templates: Tensor, prior: SearchPrior, estimate: BoxEstimate
    ) -> BoxEstimate:
        """Fuse both templates' alignments and the template-free box by inverse variance."""
        if not self.config.refine:
            return estimate
        candidates = torch.cat([estimate.boxes.detach()[:, :2], prior.boxes[:, 2:]], 1)
        crops = self._pool_patches(features, candidates)
        _, *parts, biases = templates.to(crops.dtype).split(self.config.template_part_sizes, 2)
        cells, foreground = (part.unflatten(2, (ALIGNMENT_BOX_CELLS**2, -1)) for part in parts)
        patch_cells, biases = self.aligner.embed_cells(crops), biases.float()
        initial, recent = (
            self.aligner(AlignmentTemplate(cells[:, index], foreground[:, index]), patch_cells)
            for index in (0, 1)
        )
        refinement = self.outliner(crops)
        # In clutter, the template-free box has temporally correlated errors, so it is gated.
        mean_log_error = refinement.log_errors.mean(1, keepdim=True)
        gate = ((MAX_REFINEMENT_LOG_ERROR - mean_log_error) * 12).sigmoid()
        deltas = [
            initial.deltas - biases[:, 0, :4],
            recent.deltas - biases[:, 1, :4],
            refinement.deltas - biases[:, 0, 4:],
        ]
        weights = [
            INITIAL_ALIGNMENT_WEIGHT * (-2 * initial.log_errors).exp(),
            RECENT_ALIGNMENT_WEIGHT * (-2 * recent.log_errors).exp(),
            REFINEMENT_WEIGHT * gate * (-2 * refinement.log_errors).exp(),
        ]
        total_weight = torch.stack(weights).sum(0)
        mean_deltas = (torch.stack(weights) * torch.stack(deltas)).sum(0) / total_weight
        logit_change = recent.presence_logits - initial.presence_logits
        return BoxEstimate(
            decode_boxes(candidates, mean_deltas),
            -total_weight.log() / 2,
            initial.presence_logits + logit_change * RECENT_TEMPLATE_FRACTION,
        )

    def _extract_refinement_template(self, features: Features, boxes: Tensor) -> Tensor:
        """Return the alignment template, and both heads' deltas for `boxes` as their biases."""
        crops = self._pool_patches(features, boxes)
        border = (ALIGNMENT_PATCH_CELLS - ALIGNMENT_TEMPLATE_CELLS) // 2
        template = self.aligner.extract_template(crops[:, border:-border, border:-border])
        alignment = self.aligner(template, self.aligner.embed_cells(crops))
        parts = [
            *(part.flatten(1) for part in template),
            alignment.deltas,
            self.outliner(crops).deltas,
        ]
        return torch.cat([part.float() for part in parts], 1)

    def _pool_patches(self, features: Features, boxes: Tensor) -> Tensor:
        """Return (N, 14, 14, C) features in which each box fills the central 8x8 bins."""
        bin_px = boxes[:, 2:] / ALIGNMENT_BOX_CELLS
        return self.pool_features(features, boxes[:, :2], bin_px, ALIGNMENT_PATCH_CELLS)


class RpnNetwork(RoiNetwork):
    config: RpnConfig

    def _build_similarity_head(self) -> PairwiseRpn:
        config = self.config
        return PairwiseRpn(config.channels, config.score_channels, config.box_channels)


class CorrelationNetwork(RoiNetwork):
    config: CorrelationConfig

    def _build_similarity_head(self) -> MultiScaleCorrelation:
        return MultiScaleCorrelation(self.config.channels, self.config.scale_step)
