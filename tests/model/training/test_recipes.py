from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from benchmarks.ablation.__main__ import RECIPE_PATHS as ABLATION_PATHS
from siamfast_core.errors import InvalidInput
from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.architectures.roi.config import RpnConfig
from siamfast_model.training.recipe import (
    SHIPPED_RECIPE_DIRECTORY,
    SceneSettings,
    Stage,
    read_recipe,
)
from siamfast_model.weights.files import SHIPPED_DIRECTORY, load_weights

FIXTURES = Path(__file__).parents[1]
STAGE = '[[stages]]\nname = "a"\nsteps = 1\nrate = [1, 1]\n'


def read_chain(directory, *texts):
    """Write recipes of which each extends the previous one, and read the last."""
    for index, text in enumerate(texts):
        extends = f'extends = "{index - 1}.toml"\n' if index else ""
        (path := directory / f"{index}.toml").write_text(extends + text)
    return read_recipe(path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("backdorps = { a = 1 }", "backdorps"),
        ('extends = "0.toml"', "extends itself"),
        ('extends = "missing.toml"', "missing.toml"),
        ('extends = "siammt"\narchitecture.levels = [1, 4]', "only levels"),
        ('extends = "siamfast"\narchitecture = 3', "cannot use the recipe"),
        ('extends = "siamfast"\nclips = { a = -1 }', "'a' must be >= 0, got -1"),
        ('extends = "siamfast"\ntracks = { "clips/a" = 1 }', "must not overlap"),
        (f'extends = "data"\n{STAGE}frames = 1', r"stage 'a': frames must be in \[2, inf\], got 1"),
    ],
)
@pytest.mark.parametrize("header", ["", "version = 4\n"], ids=["unversioned", "version 4"])
def test_an_invalid_recipe_is_rejected_with_its_cause(tmp_path, header, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_chain(tmp_path, header + text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version = 5", "version must be 4, got 5"),
        ("version = 4\narchitecture.refine = false", "refine"),
        ('version = 4\narchitecture.name = "rpn"', "similarity"),
        (f"version = 4\n{STAGE}sloppy = 0.1", "sloppy"),
        (f"version = 4\n{STAGE}scenes.lamps = 0.1", "lamps"),
        ("version = 4\ntracking.surprise_weight = 1", "surprise_weight"),
        ('architecture.backbone = "alexnet"', "four even backbone_widths"),
    ],
)
def test_a_recipe_is_validated_by_its_own_version(tmp_path, text, cause):
    with pytest.raises(InvalidInput, match=cause):
        read_chain(tmp_path, f'extends = "siamfast"\n{text}')


def test_a_recipe_overrides_single_settings_of_its_base(tmp_path):
    text = 'version = 4\nextends = "siammt"\ntracking.update.keep_score = 0.5'
    base = read_recipe("siammt")
    update = replace(base.tracking.update, keep_score=0.5)
    expected = replace(base, tracking=replace(base.tracking, update=update))
    assert read_chain(tmp_path, text) == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["architecture.refine = false"], RpnConfig(refine=False)),
        (
            ["architecture.bin_px = 5", "architecture.refine = false"],
            RpnConfig(bin_px=5, refine=False),
        ),
        (["architecture.bin_px = 5"], PixelwiseConfig()),
        (
            ["architecture.refine = false", "version = 4\narchitecture.channels = 8"],
            RpnConfig(refine=False, channels=8),
        ),
        (
            ["version = 4\narchitecture.channels = 8", "architecture.refine = false"],
            RpnConfig(refine=False, channels=8),
        ),
        (
            [
                "architecture = { channels = 8, tile_px = 48 }",
                'version = 4\narchitecture.similarity = "rpn"',
            ],
            RpnConfig(channels=8),
        ),
    ],
)
def test_architectures_are_inherited_across_versions(tmp_path, texts, expected):
    assert read_chain(tmp_path, 'extends = "siamfast"', *texts).architecture == expected


def test_an_unversioned_recipe_does_not_migrate_its_versioned_base(tmp_path):
    with pytest.raises(InvalidInput, match="refine"):
        read_chain(tmp_path, 'version = 4\nextends = "siamfast"\narchitecture.refine = false', "")


def test_every_key_of_an_unversioned_stage_is_migrated(tmp_path):
    text = f"""extends = "data"\n{STAGE}sloppy = 0.01\nstrays = 0.02\n[stages.scenes]
        video = 0.03\nupright = 0.04\nturning = 0.05\nflapping = 0.06\nsprites = 7
        obstacles = 0.08\nabsent = 0.09\nemerging = 0.11\nlamps = 0.12\nspun = 0.13"""
    scenes = SceneSettings(
        video=0.03,
        pedestrian_probability=0.04,
        rotation_probability=0.05,
        deformation_probability=0.06,
        max_distractors=7,
        mean_occluders=0.08,
        absence_probability=0.09,
        initial_occlusion_probability=0.11,
        night_lights_probability=0.12,
        rotation_jump_probability=0.13,
    )
    stage = Stage("a", 1, (1, 1), scenes=scenes, loose_box_fraction=0.01, box_outlier_fraction=0.02)
    assert read_chain(tmp_path, text, "version = 4").stages == (stage,)


@pytest.mark.parametrize(("version", "mean_occluders"), [(1, 0.2), (2, 0.5 / 3 + 0.2)])
def test_stages_of_frame_pairs_are_migrated(version, mean_occluders):
    scenes = SceneSettings(
        video=0.26, max_distractors=3, mean_occluders=mean_occluders, absence_probability=0.12
    )
    expected = Stage("stage", 3, (0.02, 0.02), backbone_rate=0.5, tracks=8, scenes=scenes)
    assert read_recipe(FIXTURES / f"version_{version}" / "recipe.toml").stages == (expected,)


@pytest.mark.parametrize("name", ["siamfast", "siamfast-start", "siamfast-refine", "siammt"])
def test_recipes_of_release_0_4_0_equal_the_shipped_ones(tmp_path, name):
    directory = FIXTURES / "version_3" / "shipped_recipes"
    text, expected = (directory / f"{name}.toml").read_text(), read_recipe(name)
    assert read_chain(tmp_path, text) == expected
    assert read_chain(tmp_path, text.replace('"data"', f"'{directory / 'data.toml'}'")) == expected
    assert read_chain(tmp_path, f'extends = "{name}"') == expected


def test_all_shipped_recipes_are_valid(tmp_path):
    for path in SHIPPED_RECIPE_DIRECTORY.glob("*.toml"):
        assert read_chain(tmp_path, f'version = 4\nextends = "{path.stem}"\n{STAGE}').steps == 1
        assert path.stem == "data" or read_recipe(path.stem).steps > 1


def test_ablation_rows_differ_but_have_equal_budgets():
    recipes = [read_recipe(path) for path in ABLATION_PATHS]
    assert len({(recipe.architecture, recipe.tracking) for recipe in recipes}) == 7
    assert len({recipe.stages for recipe in recipes}) == 1


@pytest.mark.parametrize(
    ("weights_name", "recipe_name"), [("siamfast", "siamfast-refine"), ("siammt", "siammt")]
)
def test_shipped_weights_match_their_recipe(weights_name, recipe_name):
    weights, recipe = load_weights(weights_name), read_recipe(recipe_name)
    assert (weights.config, weights.settings) == (recipe.architecture, recipe.tracking)


def test_missing_truncated_and_foreign_weights_are_rejected(tmp_path):
    contents = (SHIPPED_DIRECTORY / "siamfast.safetensors").read_bytes()
    (tmp_path / "truncated").write_bytes(contents[:-99])
    save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    for name, message in [
        ("missing", "no weights"),
        ("truncated", "cannot load"),
        ("foreign", "not a SiamFAST"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            load_weights(tmp_path / name)
