"""The interface that inference and training use for every architecture."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from siamfast_model.modeling import penalties
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR, PIXEL_SCALE

AGGREGATION_STD = 0.12
"""Standard deviation of the weighting around the best proposal, in units of the target's sides."""

type Features = list[Any]
"""The output of `extract_features`. Only the network that produced it reads it."""


class SearchPrior(NamedTuple):
    """The motion model's prediction for each region."""

    boxes: Tensor
    """(N, 4) expected boxes, which may be outside the tile."""
    position_stds: Tensor
    """(N, 2) standard deviations of the expected centers."""
    neighbor_boxes: Tensor
    """(N, K, 4) boxes of the nearest other targets, padded with `PADDING_BOX`."""


class Proposals(NamedTuple):
    logits: Tensor
    """(N, P) logit that the target is centered near the anchor."""
    anchors: Tensor
    """(N, P, 2) or (1, P, 2) centers."""
    boxes: Tensor
    """(N, P, 4) regressed boxes."""
    log_errors: Tensor
    """(N, P, 4) log of the expected absolute error of each box delta."""
    presence_logits: Tensor
    """(N, P) logit that the box is on the visible target."""
    mask_logits: Tensor | None = None
    """(N, H, W) segmentation logits, used only by training."""
    anchor_logits: Tensor | None = None
    """(N, P, A) logits of each anchor shape, used only by training."""


class BoxEstimate(NamedTuple):
    boxes: Tensor
    """(N, 4)."""
    log_errors: Tensor
    """(N, 4)."""
    presence_logits: Tensor
    """(N,)."""


class SiameseNetwork(nn.Module, ABC):
    """Compares templates with search regions. A template is one flat row of D values."""

    pixel_mean: Tensor
    backbone: nn.Module

    def __init__(self, config: ArchitectureConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("pixel_mean", torch.tensor(PIXEL_MEAN_BGR).float(), persistent=False)

    @classmethod
    def from_tensors(cls, config: ArchitectureConfig, tensors: dict[str, np.ndarray]) -> Self:
        """Return a frozen fp32 network on the CPU. Raises RuntimeError on mismatched tensors."""
        # Parameter initialization must not advance the caller's random number generator.
        with torch.random.fork_rng([]):
            network = cls(config)
        network.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
        return network.requires_grad_(False)

    def export_tensors(self) -> dict[str, np.ndarray]:
        """Return the state dict as contiguous fp16 arrays."""
        state_dict = self.state_dict()
        return {name: state_dict[name].half().cpu().contiguous().numpy() for name in state_dict}

    @abstractmethod
    def extract_features(self, tiles: Tensor) -> Features:
        """Compute the features of (N, S, S, 3) uint8 BGR tiles."""

    @abstractmethod
    def extract_template(self, features: Features, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (N, D) templates and (N, E) unit embeddings of (N, 4) boxes."""

    @abstractmethod
    def generate_proposals(
        self, features: Features, templates: Tensor, prior: SearchPrior
    ) -> Proposals:
        """`templates` is (N, 2, D): the initial and the recent template."""

    def refine_estimate(
        self, features: Features, templates: Tensor, prior: SearchPrior, estimate: BoxEstimate
    ) -> BoxEstimate:
        """An optional second stage. The default returns `estimate` unchanged."""
        return estimate

    def locate_targets(
        self, features: Features, templates: Tensor, prior: SearchPrior
    ) -> BoxEstimate:
        proposals = self.generate_proposals(features, templates, prior)
        estimate = aggregate_proposals(proposals, score_proposals(proposals, prior), prior)
        return self.refine_estimate(features, templates, prior, estimate)

    def cast_parameters(self, dtype: torch.dtype) -> Self:
        """Cast in place. Buffers hold coordinates, so they stay in fp32."""
        for parameter in self.parameters():
            parameter.data = parameter.data.to(dtype)
        return self

    @property
    def dtype(self) -> torch.dtype:
        return next(self.parameters()).dtype

    def normalize_images(self, images: Tensor) -> Tensor:
        """Convert (N, H, W, 3) uint8 BGR to normalized channels-last (N, 3, H, W)."""
        # Flattened rows make the innermost axis long, which is several times faster.
        rows = images.flatten(2).to(self.dtype)
        rows = rows - self.pixel_mean.to(self.dtype).repeat(images.shape[2])
        return (rows * PIXEL_SCALE).view(images.shape).permute(0, 3, 1, 2)


def score_proposals(proposals: Proposals, prior: SearchPrior) -> Tensor:
    """Return the (N, P) proposal logits minus the displacement penalty."""
    offsets = proposals.boxes.detach()[..., :2] - prior.boxes[:, None, :2]
    penalty = penalties.compute_displacement_penalty(offsets / prior.position_stds[:, None])
    return proposals.logits - penalty


def aggregate_proposals(proposals: Proposals, scores: Tensor, prior: SearchPrior) -> BoxEstimate:
    """Average the proposals, weighted by (N, P) `scores` and by proximity to the best one."""
    centers = proposals.boxes.detach()[..., :2]
    best_centers = centers.gather(1, scores.argmax(1, keepdim=True)[..., None].expand(-1, -1, 2))
    offsets = (centers - best_centers) / (prior.boxes[:, None, 2:] * AGGREGATION_STD)
    weights = (scores - offsets.square().sum(2) / 2).softmax(1)[:, None]
    columns = [proposals.boxes, proposals.log_errors, proposals.presence_logits[..., None]]
    boxes, log_errors, presence_logits = (weights @ torch.cat(columns, 2))[:, 0].split([4, 4, 1], 1)
    return BoxEstimate(boxes, log_errors, presence_logits[:, 0])
