"""Synthetic inputs of the steps, for calibration, warm-up and the comparison of backends."""

from typing import NamedTuple

import cv2
import numpy as np
import torch

from siamfast_core.types import Floats, Pixels
from siamfast_model.modeling.architectures.fpn.frame_sizes import Size
from siamfast_model.modeling.architectures.fpn.queries import (
    append_table_columns,
    pack_frame_queries,
)
from siamfast_model.modeling.architectures.fpn.step import BackboneStep, HeadStep
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.queries import Priors
from siamfast_model.modeling.step import TileStep
from siamfast_model.runtime.runner import Templates

SHAPES_PER_IMAGE = 70
SAMPLE_FRAME_SIZE = (321, 209)


class StepInputs(NamedTuple):
    """The field names are the input names of the ONNX graphs."""

    tiles: Pixels
    templates: Templates
    queries: Floats


class HeadInputs(NamedTuple):
    """The field names are the input names of the whole-frame model's head graph."""

    table: Floats
    templates: Templates
    queries: Floats


def generate_sample_inputs(network: SiameseNetwork, row_count: int) -> StepInputs:
    """Return seeded inputs whose tiles are their templates' images, shifted by up to 4 pixels.

    `network` must be on the CPU.
    """
    rng, config, side = np.random.default_rng(0), network.config, network.config.tile_size
    images = [_render_dead_leaves(side + 8, rng) for _ in range(row_count)]
    template_tiles = np.stack([image[4:-4, 4:-4] for image in images])
    origins = rng.integers(0, 9, (row_count, 2))
    tiles = np.stack(
        [image[y : y + side, x : x + side] for image, (x, y) in zip(images, origins, strict=True)]
    )
    priors = Priors.create_centered(row_count, side)
    sides = np.exp(rng.normal(0, 0.4, (row_count, 1)) * [1, -1]).astype(np.float32) * 30
    boxes = np.hstack(
        [priors.explicit_boxes[:, :2], sides / config.compute_crop_size(sides) * side]
    )
    neighbor_offsets = rng.normal(0, 0.8, (row_count, 2)) * boxes[:, 2:]
    priors.neighbor_boxes[::2, 0] = (boxes + np.pad(neighbor_offsets, ((0, 0), (0, 2))))[::2]
    queries = priors._replace(expected_boxes=boxes, explicit_boxes=boxes).pack()
    blank_templates = torch.zeros(row_count, 2, config.template_size)
    with torch.no_grad():
        _, templates = TileStep(network)(
            torch.from_numpy(template_tiles), blank_templates, torch.from_numpy(queries)
        )
    return StepInputs(tiles, np.stack([templates.numpy()] * 2, 1), queries)


def generate_frame_sample(
    network: SiameseNetwork, row_count: int, seed: int
) -> tuple[Pixels, HeadInputs]:
    """Return the inputs of `BackboneStep` and `HeadStep` for one frame.

    The templates come from the same frame, shifted by up to 4 pixels. `network` must be on the CPU.
    """
    rng, (width, height) = np.random.default_rng(seed), SAMPLE_FRAME_SIZE
    # A mosaic has detail at every level, which one dead leaves image of this size lacks.
    mosaic = np.hstack(
        [np.vstack([_render_dead_leaves(112, rng) for _ in range(2)]) for _ in range(3)]
    )
    x, y = rng.integers(0, 9, 2)
    frames = np.stack([mosaic[4:, 4:][:height, :width], mosaic[y:, x:][:height, :width]])
    queries = generate_sample_queries(network.config, SAMPLE_FRAME_SIZE, row_count, rng)
    blank_templates = torch.zeros(row_count, 2, network.config.template_size)
    with torch.no_grad():
        template_table, table = BackboneStep(network)(torch.from_numpy(frames)).chunk(2)
        _, templates = HeadStep(network)(template_table, blank_templates, torch.from_numpy(queries))
    return frames[1:], HeadInputs(table.numpy(), np.stack([templates.numpy()] * 2, 1), queries)


def generate_sample_queries(
    config: ArchitectureConfig, frame_size: Size, row_count: int, rng: np.random.Generator
) -> Floats:
    """Return `HeadStep`'s queries for boxes at all levels, in the first frame of a table."""
    centers = rng.uniform(0.1, 0.9, (row_count, 2)) * frame_size
    sides = 2 ** (
        rng.uniform(4, 7.5, (row_count, 1)) + rng.normal(0, 0.5, (row_count, 1)) * [1, -1]
    )
    boxes = np.hstack([centers, sides], dtype=np.float32)
    windows = config.compute_windows(boxes)
    priors = Priors.from_explicit_boxes(boxes, boxes[:, 2:] / 4).to_tile(windows)
    queries = pack_frame_queries(priors, windows, np.full((row_count, 2), frame_size))
    return append_table_columns(queries, frame_size, 0)


def _render_dead_leaves(side: int, rng: np.random.Generator) -> Pixels:
    """Sample the dead leaves model: overlapping opaque shapes with natural image statistics."""
    image = np.full((side, side, 3), rng.integers(256), np.uint8)
    mean, luma_std, chroma_std = rng.uniform(50, 190), rng.uniform(20, 90), rng.uniform(0, 45)
    for radius in np.sort(side * 0.02 / rng.uniform(0.04, 1, SHAPES_PER_IMAGE))[::-1]:
        color = (mean + rng.normal(0, luma_std) + rng.normal(0, chroma_std, 3)).clip(0, 255)
        axes = (2 * radius * np.exp(rng.normal(0, 0.6, 2))).tolist()
        ellipse = rng.uniform(0, side, 2).tolist(), axes, rng.choice([0, rng.uniform(0, 180)])
        cv2.ellipse(image, ellipse, color.tolist(), cv2.FILLED, cv2.LINE_AA)
    return image
