"""Decoding of regressed box deltas."""

import torch
from torch import Tensor

from siamfast_model.structures.boxes import apply_deltas

MAX_LOG_SIZE_CHANGE = 2.0


def decode_boxes(anchors: Tensor, deltas: Tensor) -> Tensor:
    """Apply (..., 4) `deltas` in fp32, with the size change clamped so that boxes stay finite."""
    offsets, log_ratios = deltas.float().split(2, -1)
    log_ratios = log_ratios.clamp(-MAX_LOG_SIZE_CHANGE, MAX_LOG_SIZE_CHANGE)
    return apply_deltas(anchors, torch.cat([offsets, log_ratios], -1))
