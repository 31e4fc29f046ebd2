"""A tiny random whole-frame model, and runner inputs for it."""

from typing import NamedTuple

import numpy as np
import torch

from siamfast_core.devices import CPU
from siamfast_model import Engine
from siamfast_model.engine import ModelInfo
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.queries import Priors
from siamfast_model.modeling.registry import build_network
from siamfast_model.runtime.backends.torch.batching import CUDA_BATCHING
from siamfast_model.runtime.backends.torch.frame_runner import TorchFrameRunner
from siamfast_model.runtime.template_pool import BLANK_SLOT
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.weights.files import save_weights
from siamfast_testing.scenes import Scene

TINY_CONFIG = FpnConfig(
    backbone_widths=(4, 8, 8),
    channels=8,
    score_channels=4,
    box_channels=4,
    refinement_widths=(8, 8, 8),
    refinement_channels=8,
    max_frame_pixels=640 * 480,
)
SMALL_CUDA_BATCHING = CUDA_BATCHING._replace(
    max_batch_pixels=24 * TINY_CONFIG.tile_size**2, warm_up_frame_sizes=()
)


def create_tiny_network(config=TINY_CONFIG):
    """Return a seeded network with pixel-dependent outputs and a high presence logit."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = build_network(config).requires_grad_(False)
        for parameter in network.parameters():
            if parameter.ndim > 1:
                torch.nn.init.kaiming_normal_(parameter, a=1)
    box_layer = network.refinement.head.box_out
    # With small outputs, the displacement penalty keeps each box near its expected position.
    for layer in (box_layer, network.rpn.score_out, network.rpn.box_out):
        layer.weight *= 0.05
        layer.bias.zero_()
    box_layer.bias[-1] = 6  # The presence logit.
    return network


def save_tiny_weights(directory, config=TINY_CONFIG):
    path = directory / "tiny-fpn.safetensors"
    save_weights(path, create_tiny_network(config), TrackingSettings())
    return path


def create_tiny_engine(runner_class=TorchFrameRunner, config=TINY_CONFIG):
    """Return an fp32 CPU engine with CUDA's stream contexts and frame batches."""
    runner = runner_class(create_tiny_network(config), CPU, "fp32", SMALL_CUDA_BATCHING)
    return Engine.from_runner(runner, ModelInfo("tiny", "tiny", "cpu", "fp32"), TrackingSettings())


class SampleFrame(NamedTuple):
    image: ScaledImage
    regions: np.ndarray


def create_sample_frame(width, height, region_count, seed=0):
    rng = np.random.default_rng(seed)
    centers = rng.uniform(0, 1, (region_count, 2)) * (width, height)
    sides = rng.uniform(0.1, 0.5, (region_count, 2)) * min(width, height)
    image = Scene(width, height, 3, seed=seed).render_frame(0)
    return SampleFrame(ScaledImage.from_array(image), np.hstack([centers, sides], dtype=np.float32))


def execute_samples(runner, samples):
    """Extract templates and then search with them, with the rows of all frames interleaved.

    Returns one table per sample: box, log errors, presence logit, embedding and template.
    """
    counts = [len(sample.regions) for sample in samples]
    order = np.random.default_rng(0).permutation(sum(counts))
    frame_indices = np.arange(len(samples)).repeat(counts)[order]
    regions = np.concatenate([sample.regions for sample in samples])[order]
    frames = [sample.image for sample in samples]
    priors = Priors.from_explicit_boxes(regions, regions[:, 2:] / 8)
    lease = runner.template_pool.allocate_slots(2 * len(regions))
    initial_slots, updated_slots = lease.slots.reshape(2, -1)
    for input_slots, output_slots in (
        (np.full(len(regions), BLANK_SLOT), initial_slots),
        (initial_slots, updated_slots),
    ):
        slots = np.column_stack([input_slots, input_slots, output_slots])
        predictions = runner.execute(frames, frame_indices, regions, priors, slots)
    table = np.column_stack([*predictions, runner.read_templates(updated_slots)])
    return np.split(table[order.argsort()], np.cumsum(counts)[:-1])
