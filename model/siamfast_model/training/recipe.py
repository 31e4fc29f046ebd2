"""Training recipes: the schema of the architecture, data and stages, and its TOML reader."""

import math
import tomllib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from siamfast_core.errors import InvalidInput
from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.config import ArchitectureConfig, check_range
from siamfast_model.modeling.registry import ARCHITECTURES, parse_config
from siamfast_model.settings import TrackingSettings, parse_dataclass
from siamfast_model.training.recipe_migration import (
    RECIPE_VERSION,
    migrate_unversioned_architecture,
    migrate_unversioned_table,
)

type Table = dict[str, Any]

SHIPPED_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
DEFAULT_SIMILARITY = "pixelwise"


@dataclass(frozen=True)
class SceneSettings:
    """The distribution of a stage's clips. Probabilities are per clip unless stated otherwise."""

    canvas_px: int = 160
    """The side of a clip's frames. The time to synthesize a clip grows with its square."""
    large_object_probability: float = 0.0
    """The primary object is 29 to 48% of `canvas_px` instead of 16 to 29%."""
    real_video_probability: float = 0.0
    """The clip is a window of real video, with no synthetic objects."""
    video: float = 0.25
    """The probability that a synthetic clip's primary object is from `clips`, not from a still."""
    pedestrian_probability: float = 0.4
    """The objects are tall, and have a gait."""
    rotation_probability: float = 0.35
    """The objects of a clip without pedestrians rotate through any angle."""
    deformation_probability: float = 0.15
    """Per object that is not a pedestrian: it has large non-rigid deformations."""
    max_distractors: int = 6
    """The maximum number of other objects around the primary object."""
    mean_occluders: float = 0.6
    """The mean number of poles, lattices and foreground objects."""
    absence_probability: float = 0.14
    """Per object: it is absent for some frames, or is replaced by a different object."""
    initial_occlusion_probability: float = 0.0
    """The primary object is partly occluded in frame 0, and then leaves its occluder."""
    night_lights_probability: float = 0.0
    """The scene is dark, with point lights on the objects and in the background."""
    rotation_jump_probability: float = 0.0
    """Per rotating object: its angle in frame 0 is independent of that in later frames."""

    def __post_init__(self) -> None:
        check_range("canvas_px", self.canvas_px, 64)
        check_range("max_distractors", self.max_distractors, 0)
        check_range("mean_occluders", self.mean_occluders, 0)


@dataclass(frozen=True)
class Stage:
    """A range of steps with one data distribution and a linear learning rate schedule."""

    name: str
    steps: int
    rate: tuple[float, float]
    """The relative learning rate at the stage's first and last step."""
    backbone_rate: float = 1.0
    """The backbone's learning rate, as a fraction of `rate`."""
    tracks: int = 48
    """The batch size: the number of targets that each step tracks."""
    frames: int = 4
    """The number of frames in a clip."""
    scenes: SceneSettings = SceneSettings()
    rendered_px: tuple[int, ...] = ()
    """Sides to which clips are resized on the device, so that objects have many sizes. A side may
    be listed twice to double its weight. Empty means `scenes.canvas_px`."""
    replay_clips: int = 0
    """If above 0, steps sample from this many of the latest clips and never wait for new ones. That
    saturates a GPU, but a run then depends on timing and not only on its seed."""
    loose_box_fraction: float = 0.0
    """The fraction of tracks whose initial box has a wide margin on one or two sides."""
    box_outlier_fraction: float = 0.0
    """The fraction of tracks whose box in frame 1 has a large error on one or two sides."""

    def __post_init__(self) -> None:
        for name, minimum in (("steps", 1), ("tracks", 1), ("frames", 2), ("replay_clips", 0)):
            check_range(f"stage {self.name!r}: {name}", getattr(self, name), minimum)
        for side in self.rendered_px:
            check_range(f"stage {self.name!r}: each of rendered_px", side, 16)


@dataclass(frozen=True)
class Recipe:
    """The data tables map directories below the data directory to their sampling weights."""

    backdrops: dict[str, float]
    """Directories of stills in COCO's format, for backgrounds."""
    stages: tuple[Stage, ...]
    objects: dict[str, float] = field(default_factory=dict)
    """Directories of stills with polygon outlines."""
    clips: dict[str, float] = field(default_factory=dict)
    """Directories of sequences whose frames may be far apart, or of their outlines."""
    tracks: dict[str, float] = field(default_factory=dict)
    """Directories of sequences with consecutive frames and every object's id."""
    pretrained: str = "timm/resnet18.tv_in1k"
    """The Hugging Face hub name of a ResNet-18 backbone's weights. Empty means random weights."""
    architecture: ArchitectureConfig = field(default_factory=PixelwiseConfig)
    tracking: TrackingSettings = field(default_factory=TrackingSettings)

    def __post_init__(self) -> None:
        for name in ("backdrops", "stages"):
            if not getattr(self, name):
                raise ValueError(f"{name} must not be empty")
        for table in (self.backdrops, self.objects, self.clips, self.tracks):
            for name, weight in table.items():
                if not 0 <= weight < math.inf:
                    raise ValueError(f"the weight of {name!r} must be >= 0, got {weight}")
        # The two tables hold out different frames, so each would train on the other's.
        for clips, tracks in ((Path(c), Path(t)) for c in self.clips for t in self.tracks):
            if clips.is_relative_to(tracks) or tracks.is_relative_to(clips):
                raise ValueError(f"clips and tracks must not overlap, got '{clips}' and '{tracks}'")

    @property
    def steps(self) -> int:
        """The total number of steps in all stages."""
        return sum(stage.steps for stage in self.stages)


def read_recipe(name: str | Path) -> Recipe:
    """Read a recipe of any version, with the recipes that it extends.

    Args:
        name: The name of a shipped recipe, or the path of a TOML file.

    Raises:
        InvalidInput: A file cannot be read, or a key is unknown, missing or out of range.
    """
    path = _find_recipe(str(name), Path())
    try:
        table = _read_table(path, ())
        return parse_dataclass(
            Recipe, table | {"architecture": _parse_architecture(table["architecture"])}
        )
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InvalidInput(f"cannot use the recipe {path}: {error}") from None


def _find_recipe(name: str, directory: Path) -> Path:
    shipped_paths = {path.stem: path for path in SHIPPED_RECIPE_DIRECTORY.glob("*.toml")}
    return shipped_paths.get(name, directory / name)


def _read_table(path: Path, derived_paths: tuple[Path, ...], keep_legacy: bool = False) -> Table:
    """Return the file's table merged over its base's, in the current version.

    An unversioned `architecture` is migrated only after all consecutive unversioned files are
    merged, since any of them may select the architecture. `keep_legacy` defers that migration.
    """
    if path.resolve() in derived_paths:
        raise ValueError(f"{path} extends itself")
    table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    if is_legacy := "version" not in table:
        table = migrate_unversioned_table(table)
    elif (version := table.pop("version")) != RECIPE_VERSION:
        raise ValueError(f"version must be {RECIPE_VERSION}, got {version!r} in {path}")
    base: Table = {"architecture": {}, "tracking": {}}
    if "extends" in table:
        base_path = _find_recipe(str(table.pop("extends")), path.parent)
        base = _read_table(base_path, (*derived_paths, path.resolve()), keep_legacy=is_legacy)
    inherited, overrides = base["architecture"], table.get("architecture", {})
    if is_legacy:
        architecture = inherited | overrides
        if not keep_legacy:
            architecture = migrate_unversioned_architecture(architecture)
    else:
        architecture = _select_fields(inherited, overrides.get("similarity")) | overrides
        # An unversioned recipe that extends this one must not make its invalid keys valid.
        _parse_architecture(architecture)
    tracking = _merge_tables(base["tracking"], table.get("tracking", {}))
    return base | table | {"architecture": architecture, "tracking": tracking}


def _select_fields(architecture: Table, similarity: str | None) -> Table:
    """Drop the inherited fields that the newly selected architecture does not have."""
    if similarity not in ARCHITECTURES:
        return architecture
    names = {entry.name for entry in fields(ARCHITECTURES[similarity].config_class)}
    return {name: value for name, value in architecture.items() if name in names}


def _parse_architecture(architecture: Table) -> ArchitectureConfig:
    if "name" in architecture:
        raise ValueError("architecture.name is unknown: set architecture.similarity")
    config_fields = dict(architecture)
    return parse_config(
        {"name": config_fields.pop("similarity", DEFAULT_SIMILARITY)} | config_fields
    )


def _merge_tables(base: Any, overrides: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(overrides, dict):
        return overrides
    return base | {key: _merge_tables(base.get(key), value) for key, value in overrides.items()}
