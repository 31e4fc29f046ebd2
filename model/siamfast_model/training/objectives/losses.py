"""The losses of one frame, for any architecture."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from siamfast_model.modeling.dimensions import (
    PIXELWISE_BOX_CELLS,
    PIXELWISE_STRIDE_PX,
    PIXELWISE_TEMPLATE_CELLS,
)
from siamfast_model.modeling.heads.rpn import ANCHOR_RATIOS
from siamfast_model.modeling.network import (
    BoxEstimate,
    Proposals,
    SearchPrior,
    aggregate_proposals,
    score_proposals,
)
from siamfast_model.modeling.poolers import compute_bin_centers
from siamfast_model.modeling.precision import disable_autocast
from siamfast_model.structures.boxes import compute_deltas, compute_iou

LABEL_STRIDE_PX = PIXELWISE_STRIDE_PX
MATCH_LOGIT_SCALE = 12.0
IDENTITY_LOGIT_SCALE = 10.0
IDENTITY_GROUP_SIZE = 64
"""Embeddings are contrasted within groups of this many tracks, so that the tracker's similarity
thresholds hold for any batch size."""
LOSS_WEIGHTS = {
    "position": 1.0,
    "proposal": 5.0,
    "box": 14.0,
    "error": 0.25,
    "presence": 1.5,
    "background": 0.7,
    "mask": 2.0,
    "match": 0.25,
    "identity": 0.2,
    "rpn_position": 0.7,
    "rpn_proposal": 2.5,
    "rpn_background": 0.3,
    "rpn_anchor": 0.1,
}


class GroundTruth(NamedTuple):
    boxes: Tensor
    visibility: Tensor
    labels: Tensor
    """(N, H, W, 3) at each cell: 1 if it shows the target, and the x and y of that point in the
    target's box, from 0 to 1."""
    has_labels: Tensor
    """(N,) False for real video, which has only boxes."""


def compute_visibility_weights(visibility: Tensor) -> Tensor:
    """Return 0 for an occluded target, rising to 1 for one that must be detected."""
    return ((visibility - 0.12) / 0.3).clamp(0, 1)


def compute_total_loss(terms: dict[str, Tensor]) -> Tensor:
    weighted = [weight * terms[name] for name, weight in LOSS_WEIGHTS.items() if name in terms]
    return torch.stack(weighted).sum()


def compute_proposal_losses(
    proposals: Proposals, prior: SearchPrior, truth: GroundTruth
) -> tuple[BoxEstimate, dict[str, Tensor]]:
    """Return the aggregated box estimate, and the losses on all proposals."""
    with disable_autocast(truth.boxes):
        scores, boxes = score_proposals(proposals, prior), truth.boxes[:, None]
        distances = (proposals.anchors - boxes[..., :2]).square().sum(2) / boxes[..., 2:].prod(2)
        visible_weights = compute_visibility_weights(truth.visibility)
        weights = visible_weights * (distances.amin(1) < 0.25**2)
        expected = (-distances / (2 * 0.14**2)).softmax(1)
        proximity = (-distances / (2 * 0.25**2)).softmax(1)
        box_losses = _compute_box_loss(compute_deltas(boxes, proposals.boxes).abs()).mean(2)
        presence = _compute_presence_targets(proposals.boxes, boxes) * visible_weights[:, None]
        presence_losses = _compute_binary_cross_entropy(proposals.presence_logits, presence)
        terms = {
            "position": _compute_weighted_mean(-(scores.log_softmax(1) * expected).sum(1), weights),
            "proposal": _compute_weighted_mean((box_losses * proximity).sum(1), weights),
            "background": (presence_losses * (scores.detach() / 2).softmax(1)).sum(1).mean(),
        }
        if proposals.mask_logits is not None:
            mask_losses = _compute_binary_cross_entropy(
                proposals.mask_logits.float(), truth.labels[..., 0]
            )
            terms["mask"] = _compute_weighted_mean(
                mask_losses, truth.has_labels[:, None, None].float()
            )
        if proposals.anchor_logits is not None:
            # Near the target, the anchor with the most similar aspect ratio should score highest.
            log_ratios = (truth.boxes[:, 2] / truth.boxes[:, 3]).log()
            ratio_errors = torch.stack([(log_ratios - math.log(r)).abs() for r in ANCHOR_RATIOS], 1)
            log_probabilities = (proposals.anchor_logits.log_softmax(2) * proximity[..., None]).sum(
                1
            )
            anchor_losses = -log_probabilities.gather(1, ratio_errors.argmin(1, keepdim=True))[:, 0]
            terms["anchor"] = _compute_weighted_mean(anchor_losses, weights)
        return aggregate_proposals(proposals, scores.detach(), prior), terms


def compute_measurement_losses(estimate: BoxEstimate, truth: GroundTruth) -> dict[str, Tensor]:
    """The losses on the final box, its expected error and its presence, and the mean overlap."""
    errors = compute_deltas(truth.boxes, estimate.boxes).abs()
    overlaps = compute_iou(estimate.boxes.detach(), truth.boxes)
    visible_weights = compute_visibility_weights(truth.visibility)
    is_near = (overlaps > 0.25).float()
    presence = _compute_presence_targets(estimate.boxes, truth.boxes) * visible_weights
    # The Laplace negative log likelihood calibrates the expected errors.
    likelihood_losses = errors.detach() / estimate.log_errors.exp() + estimate.log_errors
    return {
        "box": _compute_weighted_mean(
            _compute_box_loss(errors), (is_near * visible_weights)[:, None]
        ),
        "error": _compute_weighted_mean(
            likelihood_losses, (is_near * (truth.visibility > 0.05))[:, None]
        ),
        "presence": _compute_binary_cross_entropy(estimate.presence_logits, presence).mean(),
        "overlap": _compute_weighted_mean(overlaps, visible_weights),
    }


def compute_matching_loss(
    keys: Tensor, templates: Tensor, first_boxes: Tensor, first_labels: Tensor, truth: GroundTruth
) -> dict[str, Tensor]:
    """Each template cell that shows the target in both frames has a known corresponding cell."""
    with torch.no_grad(), disable_autocast(first_boxes):
        points = compute_bin_centers(
            first_boxes[:, :2], first_boxes[:, 2:] / PIXELWISE_BOX_CELLS, PIXELWISE_TEMPLATE_CELLS
        )
        cells = (points[..., 1:-1] / PIXELWISE_STRIDE_PX).long().clamp(0, first_labels.shape[1] - 1)
        x, y = cells.unbind(1)
        rows = torch.arange(len(cells), device=cells.device)[:, None, None]
        sources = first_labels[rows, y[:, :, None], x[:, None]].flatten(1, 2)[:, :, None]
        targets = truth.labels.flatten(1, 2)[:, None]
        distances = (sources[..., 1] - targets[..., 1]).hypot(sources[..., 2] - targets[..., 2])
        matches = (1.3 - distances * (PIXELWISE_BOX_CELLS / 1.1)).clamp_(0, 1).mul_(targets[..., 0])
        has_match = sources[:, :, 0, 0] * (matches.amax(2) > 0.6)
    grids = templates.unflatten(1, (PIXELWISE_TEMPLATE_CELLS, PIXELWISE_TEMPLATE_CELLS, -1))
    inner = grids[:, 1:-1, 1:-1]
    logits = (inner.flatten(1, 2) * MATCH_LOGIT_SCALE) @ keys.flatten(1, 2).mT
    probabilities = (logits.float().softmax(2) * matches).sum(2)
    return {"match": _compute_weighted_mean(-(probabilities + 0.003).log(), has_match)}


def compute_identity_loss(
    first: Tensor, current: Tensor, identities: Tensor, weights: Tensor
) -> dict[str, Tensor]:
    """A contrastive loss between each track's `current` embedding and the `first` embeddings."""
    rows = torch.arange(len(identities), device=identities.device)
    groups = rows // IDENTITY_GROUP_SIZE
    is_negative = (identities[:, None] != identities) & (groups[:, None] == groups)
    with disable_autocast(current):
        logits = current @ first.T * IDENTITY_LOGIT_SCALE
    logits = logits.masked_fill(~is_negative & (rows[:, None] != rows), -1e4)
    return {"identity": _compute_weighted_mean(-logits.log_softmax(1).diagonal(), weights)}


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    weights = weights.expand_as(values)
    return (values * weights).sum() / weights.sum().clamp_min(1e-3)


def _compute_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")


def _compute_presence_targets(boxes: Tensor, true_boxes: Tensor) -> Tensor:
    """A presence score estimates whether the box's IoU with the target is about 0.5 or more."""
    return ((compute_iou(boxes.detach(), true_boxes) - 0.3) / 0.35).clamp(0, 1)


def _compute_box_loss(errors: Tensor) -> Tensor:
    """The square root keeps outliers from dominating the gradient of accurate boxes."""
    return 0.6 * (errors + 0.04).sqrt() - 0.12
