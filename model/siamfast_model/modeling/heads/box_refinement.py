"""Class-agnostic regression from a candidate box to the box of the object under it.

Template matching accumulates error through template updates. This head uses no template, so it
corrects that drift.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from siamfast_model.modeling.dimensions import ALIGNMENT_PATCH_CELLS


class BoxRefinement(NamedTuple):
    deltas: Tensor
    """(N, 4) from the candidate to the object's box, including occluded parts."""
    log_errors: Tensor
    """(N, 4) log of the expected absolute error of each delta."""


class BoxRefinementHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.cell_in = nn.Conv2d(channels, channels, 3, padding=1)
        # A learned positional embedding. Its name is a key in stored state dicts.
        self.places = nn.Parameter(torch.zeros(ALIGNMENT_PATCH_CELLS**2 * channels))
        # Unused, but part of stored state dicts and optimizer states.
        self.mask_out = nn.Linear(channels, 1)
        self.tower = nn.Sequential(
            nn.Conv2d(channels, channels, 4, 2, 1),
            nn.ReLU(inplace=True),
            nn.Conv2d(channels, channels, 3),
            nn.ReLU(inplace=True),
            nn.Flatten(),
            nn.Linear(channels * (ALIGNMENT_PATCH_CELLS // 2 - 2) ** 2, 128),
            nn.ReLU(inplace=True),
        )
        self.box_out = nn.Linear(128, 8)

    def forward(self, crops: Tensor) -> BoxRefinement:
        """`crops` is (N, 14, 14, C), with the candidate in the central 8x8 bins."""
        cells = self.cell_in(crops.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        cells = (cells + self.places.view(cells.shape[1:]).to(cells.dtype)).relu_()
        outputs = self.box_out(self.tower(cells.permute(0, 3, 1, 2))).float()
        return BoxRefinement(outputs[:, :4] / 6, (outputs[:, 4:] - 2.3).clamp(-5, 1))
