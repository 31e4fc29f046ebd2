"""Train and score each row of the ablation. A second invocation resumes the saved runs."""

import argparse
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from siamfast_cli.arguments import add_json_argument, add_sequence_arguments
from siamfast_cli.main import run_script
from siamfast_cli.report import Row, open_report
from siamfast_model import Engine, Tracker
from siamfast_model.evaluation.suite import EvaluationSuite, select_sequences
from siamfast_model.settings import TrackingSettings
from siamfast_model.training.engine.trainer import CHECKPOINT_FILE, TrainingOptions, train_network
from siamfast_model.training.recipe import Recipe, read_recipe
from siamfast_model.weights.files import load_weights, save_weights

RECIPE_PATHS = sorted(Path(__file__).parent.glob("*.toml"))


def _train_row(name: str, recipes: dict[str, Recipe], args: argparse.Namespace) -> Path:
    """Rows that differ only in their tracking settings share the first one's training."""
    training_recipes = {
        key: replace(recipe, tracking=TrackingSettings()) for key, recipe in recipes.items()
    }
    run_directory = args.output / next(
        key for key in training_recipes if training_recipes[key] == training_recipes[name]
    )
    has_checkpoint = (run_directory / CHECKPOINT_FILE).exists()
    options = TrainingOptions(
        args.train, run_directory, args.device, args.seed, resume=has_checkpoint
    )
    network = load_weights(train_network(training_recipes[name], options)).load_network()
    path = args.output / f"{name}.safetensors"
    save_weights(path, network, recipes[name].tracking)
    return path


def _score_weights(weights: Path, suite: EvaluationSuite, device: str) -> list[Row]:
    engine = Engine(weights, device)
    rows = suite.evaluate_supervised(lambda _: nullcontext(Tracker(engine=engine)))
    return [{"row": weights.stem} | row for row in rows]


def main() -> int:
    recipes = {path.stem: read_recipe(path) for path in RECIPE_PATHS}
    parser = argparse.ArgumentParser(description=__doc__)
    add_sequence_arguments(parser)
    add = parser.add_argument
    add("--train", type=Path, required=True, metavar="DIRECTORY", help="the training data")
    add("--output", type=Path, default=Path("runs/ablation"), help="for runs and weights")
    add("--rows", nargs="+", choices=recipes, default=list(recipes))
    add("--seed", type=int, default=0)
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add_json_argument(parser)
    args = parser.parse_args()
    args.output /= f"seed-{args.seed}"
    suite = EvaluationSuite(
        select_sequences(args.directories, args.exclude), args.class_id, args.max_frames
    )
    with open_report(args.json) as report:
        pooled = []
        for name in args.rows:
            rows = _score_weights(_train_row(name, recipes, args), suite, args.device)
            report.add_rows(rows)
            pooled.append(rows[-1])
        report.add_rows(pooled, "pooled")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
