"""HOTA and IDF1 against ByteTrack and BoT-SORT, also with sparse and late detections."""

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from siamfast_cli.arguments import add_json_argument, add_model_arguments, add_sequence_arguments
from siamfast_cli.backend import ModelChoice
from siamfast_cli.main import run_script
from siamfast_cli.report import open_report
from siamfast_core.sequences import Sequence
from siamfast_model.evaluation.interfaces import DetectionTracker
from siamfast_model.evaluation.suite import MEAN, EvaluationSuite, select_sequences

TRACKERS = ["bytetrack", "botsort", "siamfast"]


def _parse_schedule(text: str) -> tuple[int, int]:
    every, _, delay = text.partition("+")
    return int(every), int(delay or 0)


def _create_tracker_factory(
    name: str, every: int, args: argparse.Namespace
) -> Callable[[Sequence], AbstractContextManager[DetectionTracker]]:
    if name != "siamfast":
        from benchmarks.box_trackers import BoxTracker

        return lambda _: nullcontext(BoxTracker(name, every))
    from siamfast_model import Tracker

    engine = ModelChoice.from_args(args).load()
    return lambda _: nullcontext(Tracker(engine=engine))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_sequence_arguments(parser)
    parser.add_argument("--trackers", nargs="+", choices=TRACKERS, default=TRACKERS)
    parser.add_argument(
        "--cases",
        nargs="+",
        type=_parse_schedule,
        default=[(1, 0), (5, 0), (10, 0), (5, 5), (10, 5)],
        metavar="EVERY[+DELAY]",
        help="default: 1 5 10 5+5 10+5",
    )
    add_json_argument(parser)
    add_model_arguments(parser)
    args = parser.parse_args()
    suite = EvaluationSuite(
        select_sequences(args.directories, args.exclude), args.class_id, args.max_frames
    )
    with open_report(args.json) as report:
        mean_rows, pooled_rows = [], []
        for name in args.trackers:
            for every, delay in args.cases:
                rows = suite.evaluate_with_detections(
                    _create_tracker_factory(name, every, args), every, delay
                )
                report.add_rows([{"tracker": name} | row for row in rows])
                mean_rows += [{"tracker": name} | row for row in rows if row["sequence"] == MEAN]
                pooled_rows.append({"tracker": name} | rows[-1])
        if mean_rows:
            report.add_rows(mean_rows, "mean")
        report.add_rows(pooled_rows, "pooled")
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
