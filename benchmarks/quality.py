"""Accuracy, robustness and average overlap against NanoTrack and VitTrack, by sequence."""

import argparse
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext

from benchmarks.peers import (
    NANOTRACK_MIN_SCORE,
    PerTargetTracker,
    add_tracker_arguments,
    create_instance_factory,
    create_target_executor,
)
from siamfast_cli.arguments import (
    add_json_argument,
    add_model_arguments,
    add_realtime_argument,
    add_sequence_arguments,
    add_whole_life_argument,
)
from siamfast_cli.backend import ModelChoice
from siamfast_cli.main import run_script
from siamfast_cli.report import open_report
from siamfast_core.sequences import Sequence
from siamfast_model.evaluation.interfaces import TargetTracker
from siamfast_model.evaluation.suite import EvaluationSuite, select_sequences


def _create_tracker_factory(
    name: str, args: argparse.Namespace, executor: Executor
) -> Callable[[Sequence], AbstractContextManager[TargetTracker]]:
    if name != "siamfast":
        create_instance = create_instance_factory(name, args.peers)
        min_score = NANOTRACK_MIN_SCORE * name.startswith("nanotrack")
        return lambda _: nullcontext(PerTargetTracker(create_instance, executor, min_score))
    from siamfast_model import Tracker

    engine = ModelChoice.from_args(args).load()
    engine.warm_up()
    return lambda _: nullcontext(Tracker(engine=engine))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sequence_arguments(parser)
    add_realtime_argument(parser)
    add_whole_life_argument(parser)
    add_tracker_arguments(parser)
    add_json_argument(parser)
    add_model_arguments(parser)
    args = parser.parse_args()
    suite = EvaluationSuite(
        select_sequences(args.directories, args.exclude), args.class_id, args.max_frames
    )
    with open_report(args.json) as report, create_target_executor() as executor:
        factories = {name: _create_tracker_factory(name, args, executor) for name in args.trackers}
        for fps in [None, *args.realtime]:
            for name, create_tracker in factories.items():
                report.add_rows(
                    [
                        {"tracker": name} | row
                        for row in suite.evaluate_supervised(create_tracker, fps)
                    ]
                )
        for name, create_tracker in factories.items() if args.whole_life else ():
            report.add_rows(
                [{"tracker": name} | row for row in suite.evaluate_one_pass(create_tracker)]
            )
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
