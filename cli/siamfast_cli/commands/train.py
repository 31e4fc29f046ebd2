"""`siamfast train`: train weights from a recipe."""

import argparse
from collections.abc import Iterable
from pathlib import Path

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import find_sequences

DEFAULT_RECIPE = "from-scratch"
DEFAULT_FINE_TUNING_RECIPE = "siamfast"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--data", type=Path, required=True, help="the parent of the recipe's data directories")
    add(
        "--recipe",
        help="a shipped recipe's name, or a TOML file "
        f"(default: {DEFAULT_RECIPE}, or {DEFAULT_FINE_TUNING_RECIPE} with --start)",
    )
    add("--output", type=Path, default=Path("runs/siamfast"), help="the run's output directory")
    add("--minutes", type=float, help="shorten all stages by one factor, to finish in this time")
    add("--resume", action="store_true", help="continue from the output directory's checkpoint")
    add("--start", metavar="WEIGHTS", help="the initial weights (default: new ones)")
    add("--seed", type=int, default=0)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--workers", type=int, default=0, help="processes that sample clips; use many with a GPU")
    add("--list-held-out", action="store_true", help="print the clips that training excludes")


def run(args: argparse.Namespace) -> int:
    if args.minutes is not None and not args.minutes > 0:
        raise InvalidInput(f"--minutes must be above 0, got {args.minutes}")
    for flag, value in (("--seed", args.seed), ("--workers", args.workers)):
        if value < 0:
            raise InvalidInput(f"{flag} must not be negative, got {value}")

    # Imported here, so that --help needs no optional package.
    from siamfast_model.training.engine.trainer import TrainingOptions, train_network
    from siamfast_model.training.recipe import read_recipe

    default_recipe = DEFAULT_FINE_TUNING_RECIPE if args.start else DEFAULT_RECIPE
    recipe = read_recipe(default_recipe if args.recipe is None else args.recipe)
    if args.list_held_out:
        _print_held_out_clips(recipe.clips, args.data)
        return 0
    options = TrainingOptions(
        args.data,
        args.output,
        args.device,
        args.seed,
        args.minutes,
        args.workers,
        args.resume,
        args.start,
    )
    print(train_network(recipe, options))
    return 0


def _print_held_out_clips(directory_names: Iterable[str], data_directory: Path) -> None:
    from siamfast_model.training.data.sources import ANNOTATIONS_FILE, is_held_out

    for directory in (data_directory / name for name in directory_names):
        # A directory of outlines has no sequences, and was made without the held-out clips.
        if not (directory / ANNOTATIONS_FILE).exists():
            for clip in filter(is_held_out, find_sequences(directory)):
                print(clip.path)
