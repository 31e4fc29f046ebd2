"""The architecture registry, and each config's geometry against its network."""

import numpy as np
import pytest
import torch

from siamfast_model.modeling.queries import PREDICTION_SIZE, Priors
from siamfast_model.modeling.registry import (
    ARCHITECTURES,
    build_network,
    parse_config,
    serialize_config,
)
from siamfast_model.modeling.step import TileStep

ALEXNET = {"backbone": "alexnet", "backbone_widths": [4, 4, 4, 4], "levels": [3, 3]}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_default_config_round_trips(name):
    config = parse_config({"name": name})
    assert type(config) is ARCHITECTURES[name].config_class
    assert parse_config(serialize_config(config)) == config


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "pixelwise", "tile_px": 48},
        {"name": "rpn", "score_channels": 6},
        {"name": "rpn", "refine": False, "levels": [2, 3]},
        {"name": "correlation"},
        {"name": "correlation", "refine": False, **ALEXNET},
    ],
)
def test_config_geometry_matches_the_network(fields):
    config = parse_config({"backbone_widths": [4, 4, 4], "channels": 4} | fields)
    side, step = config.tile_size, TileStep(build_network(config))
    predictions, templates = step(
        torch.zeros(2, side, side, 3, dtype=torch.uint8),
        torch.zeros(2, 2, config.template_size),
        torch.from_numpy(Priors.create_centered(2, side).pack()),
    )
    assert (predictions.shape, templates.shape) == ((2, PREDICTION_SIZE), (2, config.template_size))
    regions = np.float32([[50, 60, 20, 40], [0, 0, 300, 100]])
    centers = config.compute_windows(regions).to_tile(regions)[:, :2]
    np.testing.assert_allclose(centers, side / 2, rtol=1e-5)
    sides = regions[:, 2:]
    assert (config.compute_search_radius(sides) < config.compute_crop_size(sides) / 2).all()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "unknown"}, "one of pixelwise, fpn, rpn, correlation.*got 'unknown'"),
        ({"name": "pixelwise", "refine": False}, "refine"),
        ({"name": "pixelwise", "tile_px": 40}, "multiple of 16, got 40"),
        ({"name": "pixelwise", "context": float("nan")}, r"context must be in \[0.5, 4\]"),
        ({"name": "rpn", "scale_step": 1.1}, "scale_step"),
        ({"name": "rpn", "levels": [3, 2]}, r"levels\[0\] must be in \[1, 2\], got 3"),
        ({"name": "rpn", "backbone_widths": []}, "three backbone_widths"),
        ({"name": "correlation", "scale_step": 1}, "scale_step must be > 1"),
        ({"name": "correlation", "channels": 5, **ALEXNET}, "even channels"),
    ],
)
def test_invalid_config_is_rejected(fields, message):
    with pytest.raises(ValueError, match=message):
        parse_config(fields)
