"""One training step. This module imports only the server's packages, for the checks on a GPU."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from siamfast_model.modeling.registry import build_network
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.clips import ClipBatch, ClipDataset
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.engine import gradients
from siamfast_model.training.engine.gradients import GradientComputer
from siamfast_model.training.engine.state import TrainingState
from tests.model.training.recipes import ARCHITECTURES, write_recipe


class CaptureViolationRecorder(TorchDispatchMode):
    """Records operators that synchronize with the device, or that read tensors made on the host.

    On a CPU, a host-to-device copy shows as `lift_fresh`, which wraps Python and NumPy data.
    """

    FORBIDDEN_OPERATORS = frozenset(
        {"_local_scalar_dense", "nonzero", "lift_fresh", "masked_select", "_unique2", "equal"}
    )

    def __init__(self):
        super().__init__()
        self.violations = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        has_boolean_index = name in ("index", "index_put", "index_put_") and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if name in self.FORBIDDEN_OPERATORS or has_boolean_index:
            self.violations.append(name)
        return operator(*args, **(kwargs or {}))


def create_step(data_directory, architecture, device="cpu", **stage_overrides):
    """Return a training state, its gradient computer, and a function that loads batch i."""
    recipe, device = (
        write_recipe(data_directory, 1, architecture=architecture),
        torch.device(device),
    )
    stage = replace(recipe.stages[0], **stage_overrides)
    torch.manual_seed(0)
    state = TrainingState(build_network(recipe.architecture), device, 100)
    layout = AtlasLayout(stage, device)
    batches = ClipDataset(TrainingDataset(recipe, data_directory), stage, layout.clip_count, (0,))

    def load_batch(index):
        return ClipBatch._make(column.to(device) for column in batches[index])

    return state, GradientComputer(state.network, layout, 0.1), load_batch


@pytest.mark.parametrize(
    "operation",
    [lambda x: x.sum().item(), lambda x: x[x > 0], lambda x: x * x.new_tensor([1, 2])],
    ids=["scalar read", "boolean index", "host tensor"],
)
def test_the_recorder_detects_capture_violations(operation):
    values = torch.ones(2)
    with CaptureViolationRecorder() as recorder:
        operation(values)
    assert recorder.violations


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_step_has_no_operation_that_graph_capture_forbids(data_directory, architecture):
    _, computer, load_batch = create_step(data_directory, architecture, rendered_px=(160, 64))
    clips = load_batch(0)
    with CaptureViolationRecorder() as recorder:
        computer.compute_gradients(clips)
    assert recorder.violations == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_step_reads_no_host_tensor(data_directory, architecture, monkeypatch):
    # The meta device rejects operands that are on the CPU. It has no autocast.
    monkeypatch.setattr(gradients, "enable_mixed_precision", nullcontext)
    state, computer, load_batch = create_step(data_directory, architecture, "meta", frames=2)
    assert computer.compute_gradients(load_batch(0))["total"].device == state.device


def test_clips_of_many_sizes_give_gradients_to_all_pyramid_levels(data_directory):
    state, computer, load_batch = create_step(
        data_directory, "fpn", tracks=16, rendered_px=(640, 320, 160, 64), frames=2
    )
    computer.compute_gradients(load_batch(0))
    # A level's header affects no other level.
    norms = [header.weight.grad.norm().item() for header in state.network.pyramid.headers]
    assert len(norms) == 4 and min(norms) > 0


@pytest.mark.parametrize("architecture", ["pixelwise", "fpn"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_repeated_steps_on_one_batch_lower_its_loss(data_directory, architecture, device):
    """On CUDA, every step is a replay of the graph that the first one captures."""
    state, computer, load_batch = create_step(data_directory, architecture, device, frames=2)

    def compute_loss(clips):
        torch.manual_seed(0)
        return computer.compute_gradients(clips)["total"].item()

    other_batch_loss, clips, losses = compute_loss(load_batch(1)), load_batch(0), []
    state.steps = 100  # Skip the learning rate's warm-up.
    for _ in range(12):
        losses.append(compute_loss(clips))
        state.apply_gradients(0.03, 1)
    assert losses[0] != pytest.approx(other_batch_loss, rel=1e-3)
    assert losses[-1] < 0.9 * losses[0]
