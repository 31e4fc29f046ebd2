"""The training loop: stages, a time budget, checkpoints, and several ranks under torchrun."""

import json
import os
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

from siamfast_core.devices import select_device
from siamfast_core.errors import InvalidInput
from siamfast_model.modeling.registry import build_network
from siamfast_model.runtime.memory import configure_malloc
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.clips import ClipDataset
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.data.loading import fill_caches, load_clips
from siamfast_model.training.engine.gradients import GradientComputer
from siamfast_model.training.engine.initialization import initialize_network
from siamfast_model.training.engine.state import TrainingState
from siamfast_model.training.engine.validation import Validator
from siamfast_model.training.recipe import Recipe, Stage
from siamfast_model.weights.files import load_weights, save_weights

CHECKPOINT_FILE = "checkpoint.pt"
WEIGHTS_FILE = "weights.safetensors"
LOG_FILE = "log.jsonl"
SAVE_INTERVAL_STEPS = 100
MIN_SAVE_INTERVAL_S = 45
INITIALIZATION_CLIPS = 12


@dataclass(frozen=True)
class TrainingOptions:
    """The options of one training run that are not part of its recipe."""

    data_directory: Path
    output_directory: Path
    device: str = "auto"
    seed: int = 0
    minutes: float | None = None
    """A time budget. All stages are shortened by one factor, so that the schedule ends in time."""
    workers: int = 0
    """The number of processes that sample clips. With 0, the training process does."""
    resume: bool = False
    start: str | None = None
    """The initial weights. Their architecture takes precedence over the recipe's."""


def train_network(recipe: Recipe, run: TrainingOptions) -> Path:
    """Run all stages of `recipe`, or the remaining ones if `run.resume` is set.

    Args:
        recipe: The architecture, the data and the stages.
        run: The directories, the device and the other options.

    Returns:
        The path of the weights file.

    Raises:
        InvalidInput: The output directory contains a run and `run.resume` is not set, or the data,
            the initial weights or the checkpoint cannot be read.
    """
    checkpoint = run.output_directory / CHECKPOINT_FILE
    if not run.resume and (checkpoint.exists() or (run.output_directory / WEIGHTS_FILE).exists()):
        raise InvalidInput(
            f"{run.output_directory} contains a run: pass --resume, or choose another --output"
        )
    device = torch.device(str(select_device(run.device)))
    dataset = TrainingDataset(recipe, run.data_directory)
    if "RANK" in os.environ:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        configure_malloc()
        cv2.setNumThreads(1)
        torch.set_flush_denormal(True)
        torch.manual_seed(run.seed)
        if run.resume:
            state = TrainingState.load_checkpoint(checkpoint, recipe, device)
        elif run.start:
            network = load_weights(run.start).load_network().requires_grad_(True)
            state = TrainingState(network, device, recipe.steps)
        else:
            network, stage = build_network(recipe.architecture), recipe.stages[0]
            samples = ClipDataset(dataset, stage, INITIALIZATION_CLIPS, (run.seed,))[0].images
            initialize_network(network, recipe.pretrained, samples[:, :2].flatten(0, 1))
            state = TrainingState(network, device, recipe.steps)
        _run_stages(state, recipe, dataset, run)
    finally:
        torch.set_flush_denormal(False)
        if dist.is_initialized():
            dist.destroy_process_group()
    return run.output_directory / WEIGHTS_FILE


def _run_stages(
    state: TrainingState, recipe: Recipe, dataset: TrainingDataset, run: TrainingOptions
) -> None:
    run.output_directory.mkdir(parents=True, exist_ok=True)
    progress_bar = tqdm(
        total=recipe.steps,
        initial=int(state.progress),
        unit="step",
        disable=bool(_get_rank()) or None,
    )
    with progress_bar:
        end_step = 0
        for stage in recipe.stages:
            end_step += stage.steps
            progress_bar.set_description(stage.name)
            if state.progress < end_step:
                _run_stage(state, recipe, stage, end_step, dataset, run, progress_bar)


def _run_stage(
    state: TrainingState,
    recipe: Recipe,
    stage: Stage,
    end_step: int,
    dataset: TrainingDataset,
    run: TrainingOptions,
    progress_bar: "tqdm[Any]",
) -> None:
    """Train until `state.progress` reaches `end_step`."""
    rank, layout = _get_rank(), AtlasLayout(stage, state.device)
    if run.workers:
        fill_caches(dataset, stage.scenes, run.workers)
    validator = Validator(dataset, stage, layout)
    gradient_computer = GradientComputer(state.network, layout, stage.box_outlier_fraction)
    steps_per_s = recipe.steps / (run.minutes * 60) if run.minutes else 0
    loss_sums, summed_steps = dict[str, Tensor](), 0
    seed = run.seed, rank, 1
    batches = load_clips(
        dataset, stage, layout.clip_count, seed, state.steps, run.workers, state.device
    )
    step_started_s = saved_s = time.monotonic()
    with closing(batches):
        for clips in batches:
            torch.manual_seed(np.random.SeedSequence([*seed, state.steps]).generate_state(1)[0])
            for name, value in gradient_computer.compute_gradients(clips).items():
                loss_sums[name] = loss_sums.get(name, 0) + value
            summed_steps += 1
            rate = float(np.interp(state.progress, (end_step - stage.steps, end_step), stage.rate))
            state.apply_gradients(rate, stage.backbone_rate)
            now_s = time.monotonic()
            state.advance_progress(now_s - step_started_s, steps_per_s)
            step_started_s = now_s
            progress_bar.update(min(int(state.progress), recipe.steps) - progress_bar.n)
            is_due = (
                state.steps % SAVE_INTERVAL_STEPS == 0 and now_s - saved_s >= MIN_SAVE_INTERVAL_S
            )
            if rank == 0 and (is_due or state.progress >= end_step):
                means = {name: total.item() / summed_steps for name, total in loss_sums.items()}
                metrics = means | validator.compute_metrics(state.average)
                _save_run(state, recipe, run.output_directory, metrics)
                progress_bar.set_postfix(loss=means["total"])
                loss_sums, summed_steps, saved_s = {}, 0, now_s
            if state.progress >= end_step:
                return


def _get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def _save_run(
    state: TrainingState, recipe: Recipe, output_directory: Path, metrics: dict[str, float]
) -> None:
    state.save_checkpoint(output_directory / CHECKPOINT_FILE)
    save_weights(output_directory / WEIGHTS_FILE, state.average, recipe.tracking)
    row = {"step": state.steps} | {name: round(value, 4) for name, value in metrics.items()}
    with (output_directory / LOG_FILE).open("a") as log:
        print(json.dumps(row), file=log)
