import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from siamfast_cli.main import main
from siamfast_core.errors import InvalidInput
from siamfast_model import Engine, Tracker
from siamfast_model.modeling.backbones.resnet import ResNet
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.engine.pretrained import prune_resnet
from siamfast_model.training.engine.trainer import TrainingOptions, train_network
from siamfast_model.training.engine.validation import METRICS, Validator
from siamfast_model.weights.files import load_weights
from siamfast_testing.network import find_free_port
from siamfast_testing.scenes import Scene
from tests.model.training.recipes import write_recipe

RANK_SCRIPT = """
import os, sys, torch
from siamfast_cli.main import main
from siamfast_model.training.engine import trainer

rank, initialize, run_stages = os.environ["RANK"], trainer.initialize_network, trainer._run_stages

def initialize_differently(network, *args):
    initialize(network, *args)
    next(network.parameters()).data += int(rank) * 1e-3

def run_stages_and_save(state, recipe, dataset, run):
    run_stages(state, recipe, dataset, run)
    torch.save(state.network.state_dict(), run.output_directory / f"rank{rank}.pt")

trainer.initialize_network, trainer._run_stages = initialize_differently, run_stages_and_save
sys.exit(main())
"""
"""The command line, with initial weights that differ by rank. Each rank saves its final weights."""


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("architecture", "steps", "rate", "seed_count"),
    # Correlation logits are not normalized and diverge at 0.02, so it has the rate of `siammt`.
    [("pixelwise", 45, 0.02, 4), ("rpn", 65, 0.02, 1), ("correlation", 45, 0.005, 1)],
    ids=["siamfast", "rpn", "siammt"],
)
def test_training_lowers_the_loss_by_a_tenth(data_directory, architecture, steps, rate, seed_count):
    recipe, logs = (
        write_recipe(data_directory, 15, steps, 15, architecture=architecture, rate=rate),
        [],
    )
    for seed in range(seed_count):
        weights_path = train_network(
            recipe, TrainingOptions(data_directory, data_directory / str(seed), "cpu", seed)
        )
        logs.append(read_log(weights_path.parent))
    assert logs[0][-1]["total"] < 0.9 * logs[0][0]["total"]
    # With few tracks per step, the first and last losses of a single seed have a high variance.
    assert sum(log[-1]["total"] for log in logs) < 0.9 * sum(log[0]["total"] for log in logs)
    tracker, scene = Tracker(engine=Engine(weights_path, precision="fp32")), Scene(160, 120, 1)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    assert np.isfinite(tracker.track(scene.render_frame(1)).boxes).all()


def test_the_fpn_architecture_is_initialized_trained_and_saved(data_directory):
    recipe = write_recipe(data_directory, 2, architecture="fpn")
    weights = load_weights(
        train_network(recipe, TrainingOptions(data_directory, data_directory / "run", "cpu"))
    )
    [row] = read_log(data_directory / "run")
    assert {"rpn_position", "rpn_anchor", "position", "match"} <= row.keys()
    assert np.isfinite(list(row.values())).all()
    assert weights.config == recipe.architecture


def test_a_resumed_run_ends_with_the_weights_of_an_uninterrupted_one(data_directory):
    expected_path = train_network(
        write_recipe(data_directory, 3, 3),
        TrainingOptions(data_directory, data_directory / "whole", "cpu"),
    )
    train_network(
        write_recipe(data_directory, 3),
        TrainingOptions(data_directory, data_directory / "split", "cpu"),
    )
    with pytest.raises(InvalidInput, match="--resume"):
        train_network(
            write_recipe(data_directory, 3, 3),
            TrainingOptions(data_directory, data_directory / "split", "cpu"),
        )
    resumed_path = train_network(
        write_recipe(data_directory, 3, 3),
        TrainingOptions(data_directory, data_directory / "split", "cpu", resume=True),
    )
    assert resumed_path.read_bytes() == expected_path.read_bytes()


def test_a_time_budget_shortens_every_stage(data_directory):
    train_network(
        write_recipe(data_directory, 10**6, 10**6),
        TrainingOptions(data_directory, data_directory / "run", "cpu", minutes=0.015),
    )
    assert 1 <= read_log(data_directory / "run")[-1]["step"] < 10**4


def test_two_ranks_train_equal_weights_on_different_data(data_directory):
    single_rank_path = train_network(
        write_recipe(data_directory, 2, 2),
        TrainingOptions(data_directory, data_directory / "one", "cpu"),
    )
    (data_directory / "rank.py").write_text(RANK_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += [
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
        data_directory / "rank.py",
    ]
    flags = [
        "--data",
        data_directory,
        "--recipe",
        data_directory / "recipe.toml",
        "--output",
        data_directory / "two",
    ]
    subprocess.run([*torchrun, "train", "--device=cpu", *flags], check=True, timeout=180)
    first, second = (torch.load(data_directory / "two" / f"rank{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [row["step"] for row in read_log(data_directory / "two")] == [2, 4]
    two_rank_weights = load_weights(data_directory / "two" / single_rank_path.name)
    assert two_rank_weights.fingerprint != load_weights(single_rank_path).fingerprint


def test_validation_metrics_are_logged_and_repeatable(data_directory):
    recipe = write_recipe(data_directory, 2, videos="tracks")
    network = load_weights(
        train_network(recipe, TrainingOptions(data_directory, data_directory / "run", "cpu"))
    ).load_network()
    stage, dataset = recipe.stages[0], TrainingDataset(recipe, data_directory)
    layout = AtlasLayout(stage, torch.device("cpu"))
    first, second = (Validator(dataset, stage, layout).compute_metrics(network) for _ in range(2))
    assert first == second
    assert first.keys() == {f"validation_{name}" for name in METRICS}
    assert 0 < first["validation_overlap"] < 1
    [row] = read_log(data_directory / "run")
    # The weights file has half precision.
    assert {name: row[name] for name in first} == pytest.approx(first, abs=0.03)


def test_a_run_with_workers_and_a_replay_buffer_ends(data_directory):
    recipe = write_recipe(data_directory, 3)
    recipe = replace(recipe, stages=(replace(recipe.stages[0], replay_clips=32),))
    train_network(recipe, TrainingOptions(data_directory, data_directory / "run", "cpu", workers=1))
    [row] = read_log(data_directory / "run")
    assert row["step"] == 3 and np.isfinite(row["total"])


def test_the_default_recipe_needs_no_outlines_and_no_initial_weights(data_directory, capsys):
    root = data_directory / "root"
    (root / "stills").mkdir(parents=True)
    (root / "clips").symlink_to(data_directory / "sequences")
    for name in ("coco", "pennfudan", "aerial_cars", "caltech101"):
        (root / "stills" / name).symlink_to(data_directory / "stills")
    command = ["train", f"--data={root}", "--device=cpu", "--minutes=0.0001"]
    assert main([*command, f"--output={data_directory / 'run'}"]) == 0
    assert load_weights(capsys.readouterr().out.strip()).config == load_weights("siamfast").config
    assert main([*command, f"--output={data_directory / 'second'}", "--recipe=siamfast"]) != 0
    assert "create it with `siamfast outline`" in capsys.readouterr().err


def test_pruning_to_the_same_width_keeps_the_features():
    torch.manual_seed(0)
    source, pruned = (ResNet((8, 8, 8), 8).requires_grad_(False) for _ in range(2))
    images = torch.randn(8, 3, 129, 129)
    prune_resnet(source, pruned, images)
    for expected, actual in zip(source(images), pruned(images), strict=True):
        assert (expected - actual).norm() < 0.1 * expected.norm()
