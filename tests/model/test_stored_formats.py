"""Files of every released format version open. The fixtures' networks are tiny."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from siamfast_core.errors import InvalidInput
from siamfast_model import Engine, Job, Request, TargetState
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.architectures.roi.config import RpnConfig
from siamfast_model.modeling.queries import Priors
from siamfast_model.modeling.registry import parse_config, serialize_config
from siamfast_model.modeling.step import TileStep
from siamfast_model.settings import TrackingSettings
from siamfast_model.training.engine.trainer import TrainingOptions, train_network
from siamfast_model.training.recipe import read_recipe
from siamfast_model.weights.files import HEADER_KEY, load_weights, save_weights
from siamfast_model.weights.migration import FORMAT_VERSION, migrate_checkpoint
from siamfast_testing.scenes import Scene

FIXTURES = Path(__file__).parent
VERSION_1, VERSION_2, VERSION_3 = (FIXTURES / f"version_{version}" for version in (1, 2, 3))
RELEASED_PREDICTIONS = json.loads((VERSION_3 / "predictions.json").read_text())
"""By weights file, the first columns of release 0.4.0's prediction for one seeded tile."""
SCENE = Scene(320, 240, 3, seed=1)
"""The snapshots of 0.1.0 were taken after its frame 3, and later ones after its frame 8."""


def resume_session(engine, snapshot_path, frames):
    """Yield the restored session's result, and then that of each frame."""
    state = engine.restore_snapshot(snapshot_path.read_bytes())
    for frame in [None, *frames]:
        image = None if frame is None else SCENE.render_frame(frame)
        [(state, result, _)] = engine.step([Job(state, Request(frame is not None), image)])
        yield result


def read_header(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()[HEADER_KEY])


@pytest.mark.parametrize("name", RELEASED_PREDICTIONS)
def test_weights_load_every_tensor(name):
    stored = load_file(FIXTURES / name)
    loaded = load_weights(FIXTURES / name).load_network().export_tensors()
    assert len(loaded) == len(stored)
    for key, expected in stored.items():
        assert np.array_equal(loaded[key.replace("rpn.", "similarity.")], expected)


@pytest.mark.parametrize("name", RELEASED_PREDICTIONS)
def test_migrated_weights_give_the_released_predictions(name):
    weights = load_weights(FIXTURES / name)
    step, side = TileStep(weights.load_network()), weights.config.tile_size
    tiles = torch.from_numpy(np.random.RandomState(0).randint(0, 256, (1, side, side, 3), np.uint8))
    queries = torch.from_numpy(Priors.create_centered(1, side).pack())
    _, template = step(tiles, torch.zeros(1, 2, weights.config.template_size), queries)
    predictions, _ = step(tiles.roll(3, 2), torch.stack([template] * 2, 1), queries)
    assert predictions[0, :13].tolist() == pytest.approx(RELEASED_PREDICTIONS[name], abs=1e-3)


@pytest.mark.parametrize("name", [*(FIXTURES / name for name in RELEASED_PREDICTIONS), "siammt"])
def test_migrated_weights_round_trip_through_the_current_version(tmp_path, name):
    expected, path = load_weights(name), tmp_path / "weights.safetensors"
    save_weights(path, expected.load_network(), expected.settings)
    actual = load_weights(path)
    assert read_header(path)["version"] == FORMAT_VERSION
    assert (actual.config, actual.settings) == (expected.config, expected.settings)
    np.testing.assert_equal(actual.tensors, expected.tensors)


def test_shipped_fingerprints_are_those_in_released_snapshots():
    fingerprints = [load_weights(name).fingerprint for name in ("siamfast", "siammt")]
    assert fingerprints == ["034f3059435c6d14", "e1d33770bfc34d4b"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architecture": {"name": "pixelwise", "refine": False}}, "refine"),
        ({"architecture": {"similarity": "pixelwise"}}, "architecture must be one of"),
        ({"tracking": {"keep_score": 0.25}}, "keep_score"),
        ({"tracking": {"update": {"surprise_weight": 0.5}}}, "surprise_weight"),
        ({"version": FORMAT_VERSION + 1}, "needs a newer SiamFAST"),
        ({"version": "4"}, "must be a positive integer"),
        ({"version": 3, "tracking": []}, "cannot load"),
        ({"architecture": {"name": "pixelwise", "channels": 6}}, "size mismatch"),
    ],
)
def test_invalid_header_is_rejected_and_current_files_are_not_migrated(tmp_path, changes, message):
    weights, path = (
        load_weights(VERSION_3 / "weights.safetensors"),
        tmp_path / "weights.safetensors",
    )
    save_weights(path, weights.load_network(), weights.settings)
    save_file(weights.tensors, path, {HEADER_KEY: json.dumps(read_header(path) | changes)})
    with pytest.raises(InvalidInput, match=message):
        load_weights(path).load_network()


def test_weights_and_recipes_keep_their_settings():
    model, recipe = (
        load_weights(VERSION_2 / "weights.safetensors"),
        read_recipe(VERSION_2 / "recipe.toml"),
    )
    assert model.config == recipe.architecture
    assert (type(model.config), model.config.bin_px) == (RpnConfig, 4.53)
    assert model.settings.update.keep_score == recipe.tracking.update.keep_score == 0.25


def test_version_3_weights_and_recipe_drop_their_removed_setting():
    path = VERSION_3 / "weights.safetensors"
    model, recipe = load_weights(path), read_recipe(VERSION_3 / "recipe.toml")
    assert (model.config, model.settings) == (recipe.architecture, recipe.tracking)
    assert model.settings.update.keep_score == 0.25
    assert model.config == PixelwiseConfig(backbone_widths=(4, 4, 4), channels=4)


def test_shipped_settings_are_migrated_to_their_version_4_names():
    stored = read_header(load_weights("siammt").path)["tracking"]
    actual = asdict(load_weights("siammt").settings)
    assert actual["motion"]["velocity_decay"] == stored["coasting"] == 0.96
    assert actual["update"]["conflict_iou"] == stored["claim_iou"] == 0.55
    assert load_weights("siammt").settings == read_recipe("siammt").tracking
    assert load_weights("siamfast").settings == TrackingSettings()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("min_bin_px = 2", {"bin_px": 2.83}),
        ("erosion_weight = 0, distractor_weight = 0", {"penalties": False}),
    ],
)
def test_version_2_checkpoint_keeps_the_rpn_fields_that_settings_imply(
    tmp_path, settings, expected
):
    path = tmp_path / "recipe.toml"
    path.write_text(f'extends = "siamfast"\ntracking = {{ {settings} }}')
    checkpoint = migrate_checkpoint(
        {"version": 2}, serialize_config(read_recipe(path).architecture)
    )
    assert parse_config(checkpoint["architecture"]) == RpnConfig(**expected)
    path.write_text(f'extends = "siammt"\ntracking = {{ {settings} }}')
    assert read_recipe(path).architecture == replace(read_recipe("siammt").architecture, **expected)


def test_version_3_recipe_with_only_roi_fields_selects_the_rpn():
    expected = RpnConfig(
        backbone_widths=(4, 4, 4), channels=4, levels=(2, 3), refine=False, bin_px=5
    )
    assert read_recipe(VERSION_3 / "rpn_recipe.toml").architecture == expected
    assert load_weights(VERSION_3 / "rpn_weights.safetensors").config == expected


def test_version_1_weights_and_snapshot_give_the_results_of_release_0_4_0():
    engine = Engine(VERSION_1 / "weights.safetensors", "cpu", "fp32")
    _, result = resume_session(engine, VERSION_1 / "snapshot.safetensors", [4])
    expected_boxes = [
        [206.39, 178.60, 240.16, 201.73],
        [88.92, 57.05, 119.77, 84.09],
        [220.58, 41.18, 250.35, 67.11],
    ]
    np.testing.assert_allclose(result.boxes, expected_boxes, atol=0.05)
    assert result.scores == pytest.approx([0.4966, 0.5013, 0.4999], abs=3e-4)


def test_shipped_weights_resume_a_version_1_snapshot(engine):
    results = resume_session(engine, VERSION_1 / "shipped_snapshot.safetensors", range(4, 40))
    for frame, result in enumerate(results, 3):
        assert result.ids.tolist() == [1, 2, 3]
        assert (result.states == TargetState.TRACKED).all()
        assert (compute_corner_iou(result.boxes, SCENE.get_boxes(frame)) > 0.7).all()


@pytest.mark.parametrize(
    ("directory", "boxes"),
    [
        (VERSION_2, [[223.47, 171.42, 258.1, 195.23], [250, 170, 290, 210]]),
        (VERSION_3, [[223.75, 172.32, 258.05, 194.76], [250, 20, 290, 60]]),
    ],
)
def test_a_snapshot_of_later_weights_keeps_ids_classes_boxes_and_lost_states(
    engine, directory, boxes
):
    results = list(resume_session(engine, directory / "shipped_snapshot.safetensors", range(9, 30)))
    np.testing.assert_allclose(results[0].boxes[[0, 3]], boxes, atol=0.01)
    for frame, result in enumerate(results, 8):
        assert (result.ids.tolist(), result.class_ids.tolist()) == ([1, 2, 7, 40], [3, -1, 0, 5])
        assert result.states.tolist() == [TargetState.TRACKED] * 3 + [TargetState.LOST]
        assert (compute_corner_iou(result.boxes[:3], SCENE.get_boxes(frame)) > 0.7).all()


def test_siammt_resumes_its_snapshot():
    *_, result = resume_session(
        Engine("siammt"), VERSION_2 / "siammt_snapshot.safetensors", range(9, 15)
    )
    assert result.ids.tolist() == [1, 2, 7, 40]
    assert (compute_corner_iou(result.boxes[1:3], SCENE.get_boxes(14)[1:]) > 0.6).all()


@pytest.mark.parametrize(
    ("recipe_path", "stored_name", "tensor_name"),
    [
        (VERSION_1 / "recipe.toml", "rpn.roots.weight", "similarity.roots.weight"),
        (VERSION_2 / "recipe.toml", "similarity.roots.weight", "similarity.roots.weight"),
        (VERSION_3 / "checkpoint_recipe.toml", "head.fine.weight", "head.fine.weight"),
    ],
)
def test_training_resumes_from_a_checkpoint(data_directory, recipe_path, stored_name, tensor_name):
    output_directory, recipe = data_directory / "run", read_recipe(recipe_path)
    output_directory.mkdir()
    checkpoint_path = shutil.copy(recipe_path.with_name("checkpoint.pt"), output_directory)
    before = torch.load(checkpoint_path, weights_only=True)["average"][stored_name].half().numpy()
    longer_recipe = replace(recipe, stages=(replace(recipe.stages[0], steps=4),))
    weights = load_weights(
        train_network(
            longer_recipe, TrainingOptions(data_directory, output_directory, "cpu", resume=True)
        )
    )
    checkpoint = torch.load(checkpoint_path, weights_only=True)
    assert max(state["step"].item() for state in checkpoint["adam"]["state"].values()) == 4
    assert weights.config == recipe.architecture
    change = np.linalg.norm((weights.tensors[tensor_name] - before).astype(float))
    assert 0 < change < 0.01 * np.linalg.norm(before)
    migrated = migrate_checkpoint(checkpoint, serialize_config(PixelwiseConfig()))
    assert all(migrated[key] == checkpoint[key] for key in ("version", "architecture"))
