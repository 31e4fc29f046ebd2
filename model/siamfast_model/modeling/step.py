"""The device computation of one tracking step, as a pure function of fixed shape.

Rows are independent, so a batch can be split, padded, exported or captured.
"""

import torch
from torch import Tensor, nn

from siamfast_model.modeling.network import Features, SearchPrior, SiameseNetwork
from siamfast_model.modeling.queries import NEIGHBOR_COUNT, QUERY_COLUMN_WIDTHS


def run_heads(
    network: SiameseNetwork, features: Features, templates: Tensor, queries: Tensor
) -> tuple[Tensor, Tensor]:
    """Locate each target and update its template.

    Args:
        network: The network that computed `features`.
        features: The features of N regions.
        templates: (N, 2, D) initial and recent templates.
        queries: (N, QUERY_SIZE) packed priors in tile coordinates.

    Returns:
        (N, PREDICTION_SIZE) packed predictions in fp32, and (N, D) updated templates in fp16.
    """
    expected_boxes, position_stds, neighbor_boxes, explicit_boxes, has_explicit_box, rates = (
        queries.split(QUERY_COLUMN_WIDTHS, 1)
    )
    neighbor_boxes = neighbor_boxes.unflatten(1, (NEIGHBOR_COUNT, 4))
    prior = SearchPrior(expected_boxes, position_stds, neighbor_boxes)
    templates = templates.to(network.dtype)
    boxes, log_errors, presence_logits = network.locate_targets(features, templates, prior)
    template_boxes = torch.where(has_explicit_box > 0, explicit_boxes, boxes)
    new_templates, embeddings = network.extract_template(features, template_boxes)
    predictions = torch.cat([boxes, log_errors, presence_logits[:, None], embeddings], 1)
    return predictions, (templates[:, 1] * (1 - rates) + new_templates * rates).half()


class TileStep(nn.Module):
    """`run_heads` on the features of (N, S, S, 3) uint8 BGR tiles."""

    def __init__(self, network: SiameseNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, tiles: Tensor, templates: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
        return run_heads(self.network, self.network.extract_features(tiles), templates, queries)
