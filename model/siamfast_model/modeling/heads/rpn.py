"""The pairwise depthwise region proposal network, PD-RPN (section III-B)."""

import torch
from torch import Tensor, nn

from siamfast_model.modeling.dimensions import RPN_EXEMPLAR_BINS, RPN_KERNEL_BINS
from siamfast_model.modeling.heads.box_coder import decode_boxes
from siamfast_model.modeling.heads.similarity import (
    ExemplarPooler,
    SearchPooler,
    SimilarityResponse,
    correlate_pairwise,
    create_centered_grid,
)

ANCHOR_RATIOS = (1 / 3, 1 / 2, 1.0, 2.0, 3.0)
ANCHOR_SIZE_BINS = 8.0
ANCHOR_COUNT = len(ANCHOR_RATIOS)


class PairwiseRpn(nn.Module):
    """The score and box branches are concatenated by channel until their last two layers."""

    anchor_sides: Tensor

    def __init__(self, channels: int, score_channels: int, box_channels: int) -> None:
        super().__init__()
        self.branch_widths = (score_channels, box_channels)
        self.roots = nn.Conv2d(channels, score_channels + box_channels, 3)
        self.score_hidden = nn.Linear(score_channels, channels)
        self.score_out = nn.Linear(channels, ANCHOR_COUNT)
        self.box_hidden = nn.Linear(box_channels, channels)
        self.box_out = nn.Linear(channels, ANCHOR_COUNT * 4)
        sides = ANCHOR_SIZE_BINS * torch.tensor(ANCHOR_RATIOS)[:, None] ** torch.tensor([0.5, -0.5])
        self.register_buffer("anchor_sides", sides, persistent=False)

    def extract_kernels(self, pool_features: ExemplarPooler) -> Tensor:
        """Return the (N, C', 5, 5) correlation kernels of 7x7 exemplars."""
        exemplars = pool_features(RPN_EXEMPLAR_BINS)
        kernels = self.roots(exemplars.permute(0, 3, 1, 2)).float()
        # A mean norm of 1 per channel keeps the correlation sums within fp16's range.
        norms = kernels.square().mean((1, 2, 3), keepdim=True).add(1e-4).sqrt() * RPN_KERNEL_BINS
        return (kernels / norms).to(exemplars.dtype)

    def forward(
        self, pool_features: SearchPooler, kernels: Tensor, expected_sides: Tensor, bin_count: int
    ) -> SimilarityResponse:
        """Search areas of `bin_count` bins per side. Anchors replace `expected_sides`."""
        roots = self.roots(pool_features(bin_count, 1).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        correlation = correlate_pairwise(roots, kernels.permute(0, 2, 3, 1))
        score_features, box_features = correlation.split(self.branch_widths, 3)
        logits = self.score_out(self.score_hidden(score_features).relu()).float()
        deltas = self.box_out(self.box_hidden(box_features).relu())
        deltas = deltas.flatten(1, 2).unflatten(2, (ANCHOR_COUNT, 4))
        best_anchors = logits.flatten(1, 2).argmax(2)
        deltas = deltas.gather(2, best_anchors[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        centers = create_centered_grid(logits.shape[1], logits.device).expand_as(deltas[..., :2])
        anchors = torch.cat([centers, self.anchor_sides[best_anchors]], 2)
        return SimilarityResponse(logits.permute(0, 3, 1, 2), decode_boxes(anchors, deltas))
