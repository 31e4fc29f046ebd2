"""The per-region inputs and outputs of every model, and their packed float32 layouts."""

from typing import NamedTuple

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.structures.crops import CropWindows
from siamfast_model.structures.tracks import EMBEDDING_SIZE

NEIGHBOR_COUNT = 3
QUERY_COLUMN_WIDTHS = (4, 2, 4 * NEIGHBOR_COUNT, 4, 1, 1)
"""A query is one packed row of `Priors`, with the fields in their declared order."""
QUERY_SIZE = sum(QUERY_COLUMN_WIDTHS)
PREDICTION_SIZE = 4 + 4 + 1 + EMBEDDING_SIZE
PADDING_BOX = np.array([-1e4, -1e4, 1, 1], np.float32)
"""Pads the neighbors to K boxes. It is outside every window."""


class Priors(NamedTuple):
    """The motion priors of N regions, and the template to extract from each."""

    expected_boxes: Floats
    """(N, 4) predicted by the motion model. A box may be outside its region."""
    position_stds: Floats
    """(N, 2) standard deviations of the expected centers."""
    neighbor_boxes: Floats
    """(N, K, 4) expected boxes of the nearest other targets."""
    explicit_boxes: Floats
    """(N, 4)."""
    has_explicit_box: Floats
    """(N, 1): 1 extracts the template from the explicit box, and 0 from the predicted box."""
    update_rates: Floats
    """(N, 1) weight of the extracted template in its average with the recent template."""

    @staticmethod
    def from_explicit_boxes(boxes: Floats, position_stds: Floats) -> "Priors":
        """Return priors that only extract the templates of (N, 4) `boxes`."""
        ones = np.ones((len(boxes), 1), np.float32)
        neighbor_boxes = np.tile(PADDING_BOX, (len(boxes), NEIGHBOR_COUNT, 1))
        return Priors(boxes, position_stds, neighbor_boxes, boxes, ones, ones)

    @staticmethod
    def create_centered(row_count: int, tile_size: int) -> "Priors":
        """Return priors with a box at the center of each tile, for padding and calibration."""
        boxes = np.tile(np.array([0.5, 0.5, 0.45, 0.45], np.float32) * tile_size, (row_count, 1))
        return Priors.from_explicit_boxes(boxes, boxes[:, 2:] / 4)

    def to_tile(self, windows: CropWindows) -> "Priors":
        """Convert from frame to tile coordinates."""
        return Priors(
            windows.to_tile(self.expected_boxes),
            self.position_stds / windows.steps,
            windows.to_tile(self.neighbor_boxes),
            windows.to_tile(self.explicit_boxes),
            self.has_explicit_box,
            self.update_rates,
        )

    def pack(self) -> Floats:
        """Return (N, QUERY_SIZE) queries."""
        neighbor_boxes = self.neighbor_boxes.reshape(-1, 4 * NEIGHBOR_COUNT)
        return np.concatenate(self._replace(neighbor_boxes=neighbor_boxes), 1, dtype=np.float32)


class Predictions(NamedTuple):
    """The model's outputs for N regions."""

    boxes: Floats
    """(N, 4)."""
    log_errors: Floats
    """(N, 4) log of the expected absolute error of each box delta."""
    presence_logits: Floats
    """(N,) logit that the box is on the visible target."""
    embeddings: Floats
    """(N, E) unit vectors of the boxes from which the templates were extracted."""

    @staticmethod
    def unpack(table: Floats) -> "Predictions":
        """Return views of an (N, PREDICTION_SIZE) table."""
        return Predictions(table[:, :4], table[:, 4:8], table[:, 8], table[:, 9:])

    def to_frame(self, windows: CropWindows) -> "Predictions":
        """Convert from tile to frame coordinates."""
        return self._replace(boxes=windows.to_frame(self.boxes))
