"""From a similarity head's response to proposals, with the penalties of section III-C."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from siamfast_model.modeling import penalties
from siamfast_model.modeling.heads.multiscale import MultiScaleCorrelation
from siamfast_model.modeling.heads.rpn import PairwiseRpn
from siamfast_model.modeling.heads.similarity import create_centered_grid
from siamfast_model.modeling.network import Proposals, SearchPrior

RECENT_TEMPLATE_FRACTION = 0.6
PROPOSAL_ERROR = 0.05
EROSION_WEIGHT, DISTRACTOR_WEIGHT, DISTRACTOR_RADIUS = 0.15, 2.0, 0.4


class SearchArea(NamedTuple):
    """A square grid of bins, in tile coordinates."""

    center: float
    bin_px: float
    bin_count: int


def generate_similarity_proposals(
    head: PairwiseRpn | MultiScaleCorrelation,
    pool_features: Callable[[Tensor, Tensor, int], Tensor],
    kernels: Tensor,
    prior: SearchPrior,
    area: SearchArea,
    with_penalties: bool,
) -> Proposals:
    """Correlate each target's kernel with its search area.

    The displacement penalty is applied later, by `score_proposals`.

    Args:
        head: The similarity head.
        pool_features: Maps (N, 2) centers, (N, 2) bin sizes and a bin count B to (N, B, B, C).
        kernels: (N, 2, C', k, k) initial and recent kernels.
        prior: The expected boxes and their neighbors.
        area: The search area of every region.
        with_penalties: Whether the erosion and distractor penalties apply, beside that on shape.
    """
    initial, recent = kernels.unbind(1)
    kernels = initial + (recent - initial) * RECENT_TEMPLATE_FRACTION
    center, bin_px, bin_count = area
    centers, sides = torch.full_like(prior.position_stds, center), prior.boxes[:, 2:]

    def pool_search_areas(bin_count: int, scale: float) -> Tensor:
        return pool_features(centers, torch.full_like(centers, bin_px * scale), bin_count)

    logits, boxes = head(pool_search_areas, kernels, sides / bin_px, bin_count)
    boxes = torch.cat([boxes[..., :2] * bin_px + center, boxes[..., 2:] * bin_px], 2)
    side = logits.shape[-1]
    anchors = create_centered_grid(side, logits.device) * bin_px + center
    presence_logits = logits.amax(1).flatten(1)
    shape_penalty = penalties.compute_shape_penalty(boxes.detach()[..., 2:], sides[:, None])
    scores = presence_logits - shape_penalty
    if with_penalties:
        erosion = (penalties.erode_scores(logits) - logits).amax(1) * EROSION_WEIGHT
        distractor_penalty = penalties.compute_distractor_penalty(
            anchors[:side, 0], prior.neighbor_boxes, DISTRACTOR_RADIUS
        )
        scores = scores + (erosion - DISTRACTOR_WEIGHT * distractor_penalty).flatten(1)
    log_errors = torch.full_like(boxes, math.log(PROPOSAL_ERROR))
    anchor_logits = logits.flatten(2).mT if isinstance(head, PairwiseRpn) else None
    return Proposals(scores, anchors[None], boxes, log_errors, presence_logits, None, anchor_logits)
