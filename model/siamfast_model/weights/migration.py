"""Migration of weights, checkpoints and recipes from earlier format versions.

A file passes through one step per version above its own, so a current file passes through none.
Steps hard-code the names of their two versions, and do not depend on the current config classes.
"""

import math
from collections.abc import Callable
from typing import Any

type Table = dict[str, Any]

FORMAT_VERSION = 4
"""The format version of weights files and checkpoints."""

_SETTING_NAMES: dict[str, dict[str, str | None]] = {
    "motion": {
        "start_speed": "initial_velocity_std",
        "start_agility": "initial_innovation_std",
        "jitter": "position_noise_std",
        "jitter_gain": "position_noise_gain",
        "acceleration": "acceleration_noise_std",
        "acceleration_gain": "acceleration_noise_gain",
        "scale_jitter": "size_noise_std",
        "size_jitter": "size_noise_std",
        "aspect_jitter": "aspect_noise_std",
        "scale_gain": "size_noise_gain",
        "size_gain": "size_noise_gain",
        "coasting": "velocity_decay",
    },
    "search": {
        "displacement_floor": "min_position_std",
        "least_deviation": "min_position_std",
        "deviations": "coverage_stds",
    },
    "update": {
        "keep_score": "keep_score",
        "plain_similarity": "appearance_penalty_threshold",
        "unlikeness_weight": "appearance_penalty_weight",
        "error_scale": "error_scale",
        "error_power": "error_power",
        "claim_iou": "conflict_iou",
        "learn_score": "template_update_min_score",
        "learn_rate": "template_update_rate",
        "surprise_weight": None,
    },
    "life_cycle": {
        "lost_after_frames": "lost_after_frames",
        "regain_score": "reid_min_score",
        "regain_similarity": "reid_min_similarity",
        "patience": "reid_evidence_scale",
        "return_similarity": "reentry_min_similarity",
    },
    "detections": {
        "detection_gain": "correction_gain",
        "gain": "correction_gain",
        "drift_iou": "drift_iou",
        "appearance_weight": "appearance_weight",
        "reclaim_similarity": "reid_min_similarity",
        "plain_score": "confident_track_score",
    },
}
"""By group, the settings of versions 1 to 3 with their names in version 4, or None if removed."""
_REMOVED_SETTINGS = frozenset(
    """min_bin_px crowded_bin_px crowded_px one_view_px follow_camera steady_deviation steady_score
    displacement_weight shape_weight erosion_weight distractor_weight distractor_reach voting_iou
    dead_zone_bins dead_zone_logits recent_weight proposal_error proposal_bias first_box_weight
    recent_box_weight outline_weight outline_clear outline_doubt shared_outline_power least_loyalty
    loyalty_distance boldness shrinkage faint_growth shared_size_doubt aspect_spread entering_speed
    entering_pull entering_learn_rate restless_discount claim_weight claim_margin doubt_power
    agility_rate restless_surprise scale_acceleration cruise_rate cruise_pull detection_learn_rate
    doubt_after_misses""".split()  # noqa: SIM905
)
"""Settings of versions 1 and 2 that no later version has."""
_ROI_FIELDS = {"backbone", "levels", "refine", "penalties", "bin_px"}
_VERSION_3_FIELDS = {
    "pixelwise": {"tile_px", "context"},
    "rpn": _ROI_FIELDS | {"score_channels", "box_channels"},
    "correlation": _ROI_FIELDS | {"scale_step"},
}
"""Version 3 stored all of these fields for every architecture, whether it read them or not."""
_VERSION_2_FIELDS = {"backbone", "levels", "score_channels", "box_channels", "scale_step", "refine"}
"""Until version 2 the default was the RPN, so any of these selects it if `similarity` is absent."""
_DEFAULT_NAME_KEY = "default_similarity"
"""Set during migration. Unlike `similarity`, it does not override an extended recipe's choice."""


def migrate_weights(header: Table, tensors: Table) -> tuple[Table, Table]:
    """Return a weights file's header and tensors in the current format version.

    Raises:
        ValueError: The header's version is not supported.
    """
    version = _check_version(header["version"])
    if version == 1:
        tensors = _migrate_tensors_from_version_1(tensors)
    for source_version, migrate_header in _HEADER_MIGRATIONS.items():
        if version <= source_version:
            header = migrate_header(header) | {"version": source_version + 1}
    return header, tensors


def migrate_checkpoint(checkpoint: Table, recipe_architecture: Table) -> Table:
    """Return a training checkpoint in the current format version.

    Args:
        checkpoint: The loaded checkpoint.
        recipe_architecture: The recipe's serialized config. Versions 1 and 2 store none.

    Raises:
        ValueError: The checkpoint's version is not supported.
    """
    version = _check_version(checkpoint["version"])
    changes: Table = {"version": FORMAT_VERSION}
    if version == 1:
        for name in ("network", "average"):
            changes[name] = _migrate_tensors_from_version_1(checkpoint[name])
    if version <= 2:
        # These versions had no pixel-wise architecture. Their default was the RPN.
        name = recipe_architecture["name"].replace("pixelwise", "rpn")
        changes["architecture"] = _drop_unused_fields(recipe_architecture | {"name": name})
    elif version == 3:
        changes["architecture"] = migrate_architecture_from_version_3(checkpoint["architecture"])
    return checkpoint | changes


def migrate_unversioned_recipe(recipe: Table) -> Table:
    """Migrate the settings and stages of one recipe file of versions 1 to 3.

    `architecture` keeps its version 3 layout, because its meaning depends on the recipes that this
    one extends. Merge those, then call `migrate_architecture_from_version_3`.
    """
    recipe = _group_flat_settings(recipe)
    recipe["tracking"] = _migrate_settings_from_version_3(recipe["tracking"])
    if "stages" in recipe:
        recipe["stages"] = [_migrate_stage_from_version_2(stage) for stage in recipe["stages"]]
    return recipe


def migrate_architecture_from_version_3(architecture: Table) -> Table:
    """Replace `similarity` by the registry's `name`, and drop other architectures' fields."""
    fields = dict(architecture)
    default_name = "rpn" if _VERSION_2_FIELDS & fields.keys() else "pixelwise"
    default_name = fields.pop(_DEFAULT_NAME_KEY, default_name)
    name = fields.pop("similarity", default_name)
    if name == "pixelwise" and fields.get("backbone") == "alexnet":
        raise ValueError("backbone 'alexnet' needs similarity 'rpn' or 'correlation'")
    return _drop_unused_fields({"name": name} | fields)


def _check_version(version: object) -> int:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"format version must be a positive integer, got {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(f"format version {version} needs a newer SiamFAST")
    return version


def _drop_unused_fields(architecture: Table) -> Table:
    """Unknown keys are kept, so that parsing rejects them."""
    all_fields = set().union(*_VERSION_3_FIELDS.values())
    unused_fields = all_fields - _VERSION_3_FIELDS.get(architecture["name"], all_fields)
    return {key: value for key, value in architecture.items() if key not in unused_fields}


def _migrate_tensors_from_version_1(tensors: Table) -> Table:
    return {
        ("similarity" + name.removeprefix("rpn") if name.startswith("rpn.") else name): tensor
        for name, tensor in tensors.items()
    }


def _migrate_header_from_version_2(header: Table) -> Table:
    header = _group_flat_settings(header)
    # These weights have no trained embedding, so the appearance penalty is disabled.
    header["tracking"].setdefault("update", {})["unlikeness_weight"] = 0
    return header


def _migrate_header_from_version_3(header: Table) -> Table:
    return header | {
        "architecture": migrate_architecture_from_version_3(header["architecture"]),
        "tracking": _migrate_settings_from_version_3(header["tracking"]),
    }


_HEADER_MIGRATIONS: dict[int, Callable[[Table], Table]] = {
    2: _migrate_header_from_version_2,
    3: _migrate_header_from_version_3,
}
"""By source version, in ascending order. Version 1 has the header of version 2."""


def _migrate_settings_from_version_3(settings: Table) -> Table:
    """Convert grouped tracking settings, for both weights files and recipes."""
    migrated = {**settings}
    for group, new_names in _SETTING_NAMES.items():
        if isinstance(values := settings.get(group), dict):
            renamed = {new_names.get(name, name): value for name, value in values.items()}
            migrated[group] = {name: value for name, value in renamed.items() if name is not None}
    return migrated


def _group_flat_settings(table: Table) -> Table:
    """Move the flat settings of a version 1 or 2 header or recipe into groups or `architecture`."""
    settings, architecture = dict(table.get("tracking", {})), dict(table.get("architecture", {}))
    implied: Table = {}
    if "min_bin_px" in settings:
        # The bin size varied between 1 and 2 times `min_bin_px`. Use the geometric mean.
        implied["bin_px"] = round(settings["min_bin_px"] * math.sqrt(2), 2)
    if settings.get("erosion_weight") == settings.get("distractor_weight") == 0:
        implied["penalties"] = False
    if implied:
        # Only versions 1 and 2 have these settings, and their default architecture was the RPN.
        architecture = implied | {_DEFAULT_NAME_KEY: "rpn"} | architecture
    for group, names in _SETTING_NAMES.items():
        if moved := {name: settings.pop(name) for name in names if name in settings}:
            settings[group] = moved | settings.get(group, {})
    settings = {name: value for name, value in settings.items() if name not in _REMOVED_SETTINGS}
    return table | {"architecture": architecture, "tracking": settings}


def _migrate_stage_from_version_2(stage: Table) -> Table:
    """Convert a recipe stage that synthesized frame pairs to one that synthesizes clips."""
    stage = {name: value for name, value in stage.items() if name != "smear"}
    if not isinstance(stage.get("scenes"), list):
        return stage
    pairs: dict[str, Any] = max(
        stage["scenes"], key=lambda scenes: scenes.get("share", 1), default={}
    )
    scenes = {
        "video": min(0.2 * pairs.get("clips", 1.3), 1),
        "sprites": pairs.get("sprites", 7),
        "obstacles": pairs.get("posts", 0) / 3 + pairs.get("passers_by", 0.2),
        "absent": pairs.get("absent", 0.12),
    }
    return stage | {"tracks": 8 * pairs.get("pairs", 6), "scenes": scenes}
