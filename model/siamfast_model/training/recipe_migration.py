"""Migration of recipes that have no `version` key, which are those of versions 1 to 3."""

from typing import Any

from siamfast_model.weights.migration import (
    migrate_architecture_from_version_3,
    migrate_unversioned_recipe,
)

RECIPE_VERSION = 4
_STAGE_KEYS = {"sloppy": "loose_box_fraction", "strays": "box_outlier_fraction"}
_SCENE_KEYS = {
    "close_up": "large_object_probability",
    "real": "real_video_probability",
    "upright": "pedestrian_probability",
    "turning": "rotation_probability",
    "flapping": "deformation_probability",
    "sprites": "max_distractors",
    "obstacles": "mean_occluders",
    "absent": "absence_probability",
    "emerging": "initial_occlusion_probability",
    "lamps": "night_lights_probability",
    "spun": "rotation_jump_probability",
}
"""Both map the keys of version 3 to those of version 4."""


def migrate_unversioned_table(recipe: dict[str, Any]) -> dict[str, Any]:
    """Migrate one file's stages and tracking settings, but not its `architecture`."""
    recipe = migrate_unversioned_recipe(recipe)
    if "stages" in recipe:
        recipe["stages"] = [_migrate_stage(stage) for stage in recipe["stages"]]
    return recipe


def migrate_unversioned_architecture(architecture: dict[str, Any]) -> dict[str, Any]:
    """Make an implied RPN explicit, and drop the fields of other architectures."""
    fields = migrate_architecture_from_version_3(architecture)
    name = fields.pop("name")
    is_default = name == "pixelwise" and "similarity" not in architecture
    return fields if is_default else fields | {"similarity": name}


def _migrate_stage(stage: dict[str, Any]) -> dict[str, Any]:
    scenes = _rename_keys(stage.get("scenes", {}), _SCENE_KEYS)
    return _rename_keys(stage, _STAGE_KEYS) | {"scenes": scenes}


def _rename_keys(table: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    return {new_keys.get(key, key): value for key, value in table.items()}
