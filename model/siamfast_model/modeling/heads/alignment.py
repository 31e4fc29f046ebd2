"""Box refinement by dense correspondence between a template and a candidate box.

Each of the template's 8x8 cells is matched to a position around the candidate. A weighted
least-squares fit converts the displacements to a translation and a scale per axis. Occluded and
background cells get low weights, so the box keeps its full extent behind an occluder.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from siamfast_model.modeling.dimensions import (
    ALIGNMENT_BOX_CELLS,
    ALIGNMENT_FOREGROUND_CHANNELS,
    ALIGNMENT_PATCH_CELLS,
)
from siamfast_model.modeling.heads.similarity import create_centered_grid
from siamfast_model.modeling.precision import disable_autocast

DISPLACEMENT_STD_CELLS = 2.5


class AlignmentTemplate(NamedTuple):
    cells: Tensor
    """(N, 64, C) unit vectors."""
    foreground_features: Tensor
    """(N, 64, ALIGNMENT_FOREGROUND_CHANNELS) features that separate object from background."""


class Alignment(NamedTuple):
    deltas: Tensor
    """(N, 4) from the candidate to the object's box."""
    log_errors: Tensor
    """(N, 4) log of the expected absolute error of each delta."""
    presence_logits: Tensor
    """(N,) logit that the candidate is on the visible target."""


class AlignmentHead(nn.Module):
    box_grid: Tensor
    query_positions: Tensor
    key_positions: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.project = nn.Linear(channels, channels)
        self.hint = nn.Conv2d(channels, ALIGNMENT_FOREGROUND_CHANNELS, 3)
        self.log_sharpness = nn.Parameter(torch.tensor(2.8))
        self.cell_in = nn.Linear(channels + ALIGNMENT_FOREGROUND_CHANNELS + 7, channels)
        self.cell_mix = nn.Conv2d(channels, channels, 3, padding=1)
        self.cell_out = nn.Linear(channels, 5)
        self.summary = nn.Sequential(
            nn.Linear(16 * channels + 4, 128),
            nn.ReLU(inplace=True),
            nn.Linear(128, 128),
            nn.ReLU(inplace=True),
        )
        self.summary_out = nn.Linear(128, 9)
        # These channels add the negative squared distance, up to a constant, to each query-key
        # product. The attention-weighted key then also holds the position's first two moments.
        box_grid = create_centered_grid(ALIGNMENT_BOX_CELLS)
        patch_grid = create_centered_grid(ALIGNMENT_PATCH_CELLS)
        query_positions = torch.cat([2 * box_grid, -torch.ones_like(box_grid)], 1)
        key_positions = torch.cat([patch_grid, patch_grid.square()], 1)
        self.register_buffer("box_grid", box_grid, persistent=False)
        self.register_buffer("query_positions", query_positions, persistent=False)
        self.register_buffer("key_positions", key_positions, persistent=False)

    def embed_cells(self, crops: Tensor) -> Tensor:
        """Map (N, B, B, C) crops to (N, B * B, C) unit vectors."""
        return F.normalize(self.project(crops.flatten(1, 2)), dim=-1, eps=1e-3)

    def extract_template(self, crops: Tensor) -> AlignmentTemplate:
        """`crops` is (N, 10, 10, C): the box and a border of one bin."""
        foreground_features = self.hint(crops.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        cells = self.embed_cells(crops[:, 1:-1, 1:-1])
        return AlignmentTemplate(cells, foreground_features.flatten(1, 2))

    def forward(self, template: AlignmentTemplate, cells: Tensor) -> Alignment:
        """`cells` is (N, 14 * 14, C), of patches whose central 8x8 bins are the candidates."""
        row_count, dtype = cells.shape[0], cells.dtype
        queries, keys = self._build_queries_and_keys(template, cells)
        with disable_autocast(cells):
            attended = (queries @ keys.mT).softmax(2) @ keys
        matched_cells, positions, squared_positions = attended.split([cells.shape[2], 2, 2], 2)
        displacements = positions - self.box_grid
        log_variances = (squared_positions - positions.square()).clamp_min(0).add(0.05).log()
        products = matched_cells.to(dtype) * template.cells
        cell_features = [
            products * 16,
            products.sum(-1, keepdim=True) * 4 - 2,
            template.foreground_features,
            torch.cat([displacements, log_variances], -1).to(dtype),
            self.box_grid.to(dtype).expand(row_count, -1, -1) / 2,
        ]
        hidden = self.cell_in(torch.cat(cell_features, -1)).relu_()
        hidden = hidden.unflatten(1, (ALIGNMENT_BOX_CELLS, ALIGNMENT_BOX_CELLS)).permute(0, 3, 1, 2)
        hidden = hidden + self.cell_mix(hidden).relu_()
        cell_outputs = self.cell_out(hidden.permute(0, 2, 3, 1)).flatten(1, 2).float()
        cell_logits, axis_logits, corrections = cell_outputs.split([1, 2, 2], -1)
        weights = cell_logits.sigmoid() * axis_logits.sigmoid()
        fitted_deltas = self.fit_deltas(displacements + corrections, weights)

        pooled = F.avg_pool2d(hidden, 2).permute(0, 2, 3, 1).flatten(1)
        summary_input = torch.cat([pooled, (fitted_deltas.detach() * 8).to(dtype)], 1)
        outputs = self.summary_out(self.summary(summary_input)).float()
        log_errors = (outputs[:, 4:8] - 3).clamp(-6, 1)
        return Alignment(fitted_deltas + outputs[:, :4] / 8, log_errors, outputs[:, 8])

    def fit_deltas(self, displacements: Tensor, weights: Tensor) -> Tensor:
        """Fit `displacement = shift + slope * position` per axis by weighted ridge regression.

        Both arguments are (N, 64, 2). Returns (N, 4) box deltas.
        """
        positions = self.box_grid.float()
        total_weight = weights.sum(1) + 0.05
        mean_position = (weights * positions).sum(1) / total_weight
        mean_displacement = (weights * displacements).sum(1) / total_weight
        offsets = positions - mean_position[:, None]
        covariance = (weights * offsets * displacements).sum(1)
        slope = covariance / ((weights * offsets.square()).sum(1) + 1)
        shift = mean_displacement - slope * mean_position
        return torch.cat([shift / ALIGNMENT_BOX_CELLS, slope.clamp_min(-0.6).add(1).log()], 1)

    def _build_queries_and_keys(
        self, template: AlignmentTemplate, cells: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Both are fp32, because half precision cannot represent sub-cell positions."""
        appearance = template.cells.float() * self.log_sharpness.float().exp()
        proximity = self.query_positions.float() / (2 * DISPLACEMENT_STD_CELLS**2)
        queries = torch.cat([appearance, proximity.expand(appearance.shape[0], -1, -1)], 2)
        key_positions = self.key_positions.float().expand(cells.shape[0], -1, -1)
        return queries, torch.cat([cells.float(), key_positions], 2)
