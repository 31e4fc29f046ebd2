"""Track through a batch's clips with the network's own boxes and templates.

The network is therefore trained on its own drift. Motion is not modeled: each search is centered
on a simulated filter prediction with a known error. All shapes are fixed and nothing synchronizes
with the device, so a whole rollout can be captured as a CUDA graph.
"""

import math
from collections import defaultdict
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from siamfast_model.modeling.architectures.fpn.network import FpnNetwork
from siamfast_model.modeling.architectures.fpn.pooler import PyramidRegions
from siamfast_model.modeling.architectures.pixelwise.network import PixelwiseNetwork
from siamfast_model.modeling.network import (
    BoxEstimate,
    SearchPrior,
    SiameseNetwork,
)
from siamfast_model.modeling.queries import NEIGHBOR_COUNT, PADDING_BOX
from siamfast_model.modeling.transforms import BoxTransform
from siamfast_model.structures.boxes import (
    apply_deltas,
    compute_deltas,
    compute_geometric_mean,
    compute_iou,
)
from siamfast_model.training.data.atlas import TrackBatch
from siamfast_model.training.data.clips import NO_LABEL
from siamfast_model.training.objectives import losses
from siamfast_model.training.objectives.losses import GroundTruth

DRIFTED_FRACTION = 0.6
"""The fraction of tracks whose box and recent template in frame 1 simulate a long drift."""
SWITCHED_FRACTION = 0.04
"""The fraction of tracks whose box and recent template are on a different object."""


class Rollout:
    def __init__(self, network: SiameseNetwork, batch: TrackBatch, outlier_fraction: float) -> None:
        """`outlier_fraction` of the tracks get a box with a large error on one or two sides."""
        self._network, self._batch, self._outlier_fraction = network, batch, outlier_fraction
        self._track_count, self._device = len(batch.boxes), batch.boxes.device
        self._is_moving = batch.is_moving[:, None]
        self._has_neighbors = self._sample_mask(0.65)
        self._has_identity_switch = self._sample_mask(SWITCHED_FRACTION)
        self._pyramid_tables: tuple[Tensor, ...] = ()
        if isinstance(network, FpnNetwork):
            self._pyramid_tables = network.extract_features(batch.atlas)[0].unbind()

    def compute_losses(self) -> dict[str, Tensor]:
        """The mean of each loss and metric over the frames."""
        network, batch = self._network, self._batch
        first_window = BoxTransform.from_regions(network.config, batch.initial_boxes)
        first_templates, first_embeddings = network.extract_template(
            self._encode_windows(0, first_window), first_window.invert_boxes(batch.initial_boxes)
        )
        recent_templates, drift = first_templates, torch.zeros_like(batch.initial_boxes)
        terms = defaultdict(list)
        for frame in range(1, batch.boxes.shape[1]):
            truth = batch.boxes[:, frame]
            search_boxes, prior = self._sample_prior(frame, drift)
            window = BoxTransform.from_regions(network.config, search_boxes)
            features = self._encode_windows(frame, window)
            templates = torch.stack([first_templates, recent_templates], 1)
            search = self._search_in_two_stages if self._pyramid_tables else self._search
            estimate, frame_losses = search(network, frame, features, window, templates, prior)

            boxes, update_rates = self._sample_update(frame, search_boxes, estimate)
            new_templates, embeddings = network.extract_template(
                features, window.invert_boxes(boxes)
            )
            identity_weights = losses.compute_visibility_weights(batch.visibility[:, frame])
            identity_weights = identity_weights * (compute_iou(boxes, truth) > 0.5)
            frame_losses |= losses.compute_identity_loss(
                first_embeddings, embeddings, batch.identities, identity_weights
            )
            update_rates = update_rates.to(new_templates.dtype)
            recent_templates = torch.lerp(recent_templates, new_templates, update_rates)
            # A filter applies only part of a correction, so drift persists.
            persistence = self._sample_uniform() * self._sample_mask(0.5) * (frame > 1)
            drift = torch.lerp(compute_deltas(truth, boxes), drift, persistence)
            is_far = drift[:, :2].abs().amax(1, keepdim=True) > 0.6
            drift = drift * ~(is_far & ~self._has_identity_switch & self._sample_mask(0.7))
            for name, value in frame_losses.items():
                terms[name].append(value)
        return {name: torch.stack(values).mean() for name, values in terms.items()}

    def _search(
        self,
        network: SiameseNetwork,
        frame: int,
        features: Any,
        window: BoxTransform,
        templates: Tensor,
        prior: SearchPrior,
    ) -> tuple[BoxEstimate, dict[str, Tensor]]:
        """`prior` and the returned measurement are in canvas pixels."""
        truth = self._get_ground_truth(network, frame, window)
        prior = window.invert_prior(prior)
        proposals = network.generate_proposals(features, templates, prior)
        estimate, terms = losses.compute_proposal_losses(proposals, prior, truth)
        estimate = network.refine_estimate(features, templates, prior, estimate)
        terms |= losses.compute_measurement_losses(estimate, truth)
        if isinstance(network, PixelwiseNetwork):
            terms |= losses.compute_matching_loss(
                features[-1], templates[:, 0], *self._first_boxes_and_labels, truth
            )
        return self._map_to_canvas(estimate, window), terms

    @cached_property
    def _first_boxes_and_labels(self) -> tuple[Tensor, Tensor]:
        """The initial boxes and their labels, in the pixel-wise network's tiles of frame 0."""
        network, boxes = self._network, self._batch.initial_boxes
        if isinstance(network, FpnNetwork):
            network = network.refinement
        window = BoxTransform.from_regions(network.config, boxes)
        return window.invert_boxes(boxes), self._sample_labels(network, 0, window)

    def _search_in_two_stages(
        self,
        network: Any,
        frame: int,
        features: Any,
        window: BoxTransform,
        templates: Tensor,
        prior: SearchPrior,
    ) -> tuple[BoxEstimate, dict[str, Tensor]]:
        """The PD-RPN, and then the refinement head around its candidate, each with its losses."""
        truth = self._get_ground_truth(network, frame, window)
        local_prior = window.invert_prior(prior)
        proposals = network.generate_proposals(features, templates, local_prior)
        candidate, rpn_terms = losses.compute_proposal_losses(proposals, local_prior, truth)
        centers, sides = self._map_to_canvas(candidate, window).boxes[:, :2], prior.boxes[:, 2:]
        if torch.is_grad_enabled():
            # The PD-RPN is less accurate on unseen video, so the head must not rely on its center.
            centers = torch.where(self._sample_mask(0.25), prior.boxes[:, :2], centers)
            noise = self._sample_normal(2) * self._sample_log_uniform(0.02, 0.25)
            centers = centers + noise * compute_geometric_mean(sides)
        boxes, head = torch.cat([centers, sides], 1), network.refinement
        head_features, _ = network.extract_refinement_features(
            features[0], window.invert_boxes(boxes)
        )
        head_templates = templates[..., network.config.kernel_size :]
        estimate, terms = self._search(
            head,
            frame,
            head_features,
            BoxTransform.from_regions(head.config, boxes),
            head_templates,
            prior,
        )
        return estimate, terms | {f"rpn_{name}": value for name, value in rpn_terms.items()}

    def _sample_prior(self, frame: int, drift: Tensor) -> tuple[Tensor, SearchPrior]:
        """Return the search boxes, and a simulated motion filter's prior."""
        batch, truth = self._batch, self._batch.boxes[:, frame]
        sides = batch.boxes[:, frame - 1, 2:] * drift[:, 2:].clamp(-1, 0.8).exp()
        if frame == 1:
            # Frame 0 may precede a gap, so most tracks use the current ground truth size.
            sides = torch.where(self._sample_mask(0.75), truth[:, 2:], batch.initial_boxes[:, 2:])
            sides = sides.clamp(truth[:, 2:] / 2.2, truth[:, 2:] * 2.2)
        noise = 0.7 * (self._sample_normal(2) + self._sample_normal(1))
        sides = sides * (noise * self._sample_log_uniform(0.01, 0.3 if frame == 1 else 0.12)).exp()
        sizes = compute_geometric_mean(sides)
        position_std = (
            torch.where(self._is_moving, self._sample_log_uniform(0.03, 0.45), 0.02) * sizes
        )
        # Student's t with 5 degrees of freedom.
        noise = self._sample_normal(2) * self._sample_normal(2, 5).square().mean(2).rsqrt()
        centers = (
            truth[:, :2] + drift[:, :2].clamp(-3, 3) * truth[:, 2:] + 0.8 * position_std * noise
        )
        # A wide search has several regions, away from the expected position.
        radii = compute_geometric_mean(self._network.config.compute_search_radius(sides))
        offsets = 0.93 * radii * self._sample_normal(2) * self._sample_mask(0.08)
        prior_stds = (position_std * self._sample_log_uniform(0.6, 2)).hypot(
            offsets.hypot(0.12 * sizes)
        )
        expected = torch.cat([centers, sides], 1)
        prior = SearchPrior(expected, prior_stds, self._sample_neighbors(frame, centers))
        return torch.cat([centers + offsets, sides], 1), prior

    def _sample_neighbors(self, frame: int, centers: Tensor) -> Tensor:
        boxes = self._batch.neighbors[:, frame].clone()
        # Two targets can be initialized on one object.
        is_duplicate = self._sample_mask(0.015)
        boxes[:, -1] = torch.where(is_duplicate, self._batch.boxes[:, frame], boxes[:, -1])
        noise = torch.randn_like(boxes) * self._sample_log_uniform(0.03, 0.2)[..., None]
        boxes = apply_deltas(boxes, noise)
        is_unknown = ~self._has_neighbors | self._sample_mask(0.15, boxes.shape[1])
        boxes[..., :2].masked_fill_(is_unknown[..., None], float(PADDING_BOX[0]))
        distances = (boxes[..., :2] - centers[:, None]).square().sum(2)
        return boxes.take_along_dim(distances.argsort(1)[:, :NEIGHBOR_COUNT, None], 1)

    def _sample_update(
        self, frame: int, search_boxes: Tensor, estimate: BoxEstimate
    ) -> tuple[Tensor, Tensor]:
        """The boxes from which a tracker would continue, and their (N, 1) template update rates."""
        is_confident = estimate.presence_logits[:, None] > 0
        rates = torch.where(self._sample_mask(0.5), 1, self._sample_uniform()) * is_confident
        boxes = torch.where(is_confident, estimate.boxes, search_boxes)
        if frame > 1:
            return boxes, rates
        # Before this frame the tracker may have drifted, independently of this measurement.
        has_drifted = self._sample_mask(DRIFTED_FRACTION) & self._is_moving
        # Each edge has its own error, and all may also shrink or grow together.
        edges = self._sample_normal(4) + 0.7 * self._sample_normal(1) - 0.2
        edge_std = torch.where(has_drifted, self._sample_log_uniform(0.04, 0.22), 0.015)
        edges = (edges * edge_std).clamp(-0.5, 0.6)
        # An outlier has its error on one side, or on the two at a corner.
        is_outlier = self._sample_mask(self._outlier_fraction) & self._is_moving
        is_side = torch.arange(4, device=self._device) == (4 * self._sample_uniform()).floor()
        is_side = is_side | (is_side.roll(1, 1) & self._sample_mask(0.5))
        outlier_edges = torch.where(self._sample_mask(0.6), 0.7, -0.45)
        outlier_edges = outlier_edges * (0.3 + 0.7 * self._sample_uniform(4))
        edges = torch.where(is_outlier & is_side, outlier_edges, edges)

        shifts = (edges[:, 2:] - edges[:, :2]) / 2
        shifts = shifts + 0.55 * self._sample_normal(2) * self._has_identity_switch
        growth = (1 + edges[:, :2] + edges[:, 2:]).clamp_min(0.35).log()
        perturbed = apply_deltas(self._batch.boxes[:, 1], torch.cat([shifts, growth], 1))
        is_perturbed = has_drifted | is_outlier | self._sample_mask(0.5)
        is_perturbed = is_perturbed & (self._batch.visibility[:, 1:2] > 0.4)
        is_perturbed = is_perturbed | self._has_identity_switch
        return torch.where(is_perturbed, perturbed, boxes), torch.where(is_perturbed, 1, rates)

    def _encode_windows(self, frame: int, window: BoxTransform) -> Any:
        """The network's features for windows of the canvases."""
        batch, network = self._batch, self._network
        transform, bounds = batch.compose_transform(frame, window), batch.bounds[:, frame]
        height, width = batch.atlas.shape[1:3]
        zeros = torch.zeros_like(batch.clip_indices)
        atlas_sizes = torch.stack([zeros + width, zeros + height], 1)
        if self._pyramid_tables:
            return [
                PyramidRegions(self._pyramid_tables[frame], zeros, atlas_sizes, bounds, transform)
            ]
        points = _get_grid_points(transform, network.config.tile_size, 1)
        is_inside = (points >= bounds[:, :2, None]) & (points <= bounds[:, 2:, None])
        # Samples at -2 are outside the atlas, and so give the mean color.
        x, y = torch.where(is_inside, 2 * points / atlas_sizes[..., None] - 1, -2).unbind(1)
        grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), 3).flatten(0, 1)
        image = (batch.atlas[frame, None] - network.pixel_mean).permute(0, 3, 1, 2)
        tiles = F.grid_sample(image, grid[None], align_corners=False)[0].permute(1, 2, 0)
        tiles = (tiles + network.pixel_mean).contiguous()
        return network.extract_features(tiles.unflatten(0, (self._track_count, -1)))

    def _get_ground_truth(
        self, network: SiameseNetwork, frame: int, window: BoxTransform
    ) -> GroundTruth:
        batch = self._batch
        return GroundTruth(
            window.invert_boxes(batch.boxes[:, frame]),
            batch.visibility[:, frame],
            self._sample_labels(network, frame, window),
            batch.label_ids != NO_LABEL,
        )

    def _sample_labels(self, network: SiameseNetwork, frame: int, window: BoxTransform) -> Tensor:
        """`GroundTruth.labels` at the cells of the network's tiles."""
        batch, label_px = self._batch, self._batch.labels.shape[2]
        points = _get_grid_points(window, network.config.tile_size, losses.LABEL_STRIDE_PX)
        points = (points * (label_px / batch.canvas_px)).floor().long()
        is_inside = (points >= 0) & (points < label_px)
        x, y = points.clamp(0, label_px - 1).unbind(1)
        labels = batch.labels[:, frame][
            batch.clip_indices[:, None, None], y[:, :, None], x[:, None]
        ]
        is_target = labels[..., 0] == batch.label_ids[:, None, None]
        is_target = is_target & is_inside[:, 0, None] & is_inside[:, 1, :, None]
        return torch.cat([is_target[..., None].float(), labels[..., 1:] / 255], 3)

    @staticmethod
    def _map_to_canvas(estimate: BoxEstimate, window: BoxTransform) -> BoxEstimate:
        boxes, log_errors, presence = (part.detach().float() for part in estimate)
        return BoxEstimate(window.apply_to_boxes(boxes), log_errors, presence)

    def _sample_uniform(self, column_count: int = 1) -> Tensor:
        return torch.rand(self._track_count, column_count, device=self._device)

    def _sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(self._track_count, *shape, device=self._device)

    def _sample_mask(self, probability: float, column_count: int = 1) -> Tensor:
        return self._sample_uniform(column_count) < probability

    def _sample_log_uniform(self, low: float, high: float) -> Tensor:
        return low * (self._sample_uniform() * math.log(high / low)).exp()


def _get_grid_points(window: BoxTransform, tile_px: int, stride_px: int) -> Tensor:
    """(N, 2, cells): the transformed x and y of the centers of a tile's cells."""
    centers = torch.arange(stride_px / 2, tile_px, stride_px, device=window.origins.device)
    return window.origins[..., None] + window.scales[..., None] * centers
