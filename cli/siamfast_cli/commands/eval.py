"""`siamfast eval`: evaluate the tracker on labelled sequences."""

import argparse

from siamfast_cli.arguments import (
    add_json_argument,
    add_realtime_argument,
    add_replay_arguments,
    add_sequence_arguments,
    add_whole_life_argument,
)
from siamfast_cli.backend import add_backend_arguments, open_backend
from siamfast_core.errors import InvalidInput


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_sequence_arguments(parser)
    protocols = parser.add_mutually_exclusive_group()
    add_realtime_argument(protocols)
    protocols.add_argument(
        "--detections", action="store_true", help="track from det/det.txt, and report HOTA and IDF1"
    )
    add_whole_life_argument(protocols)
    add_replay_arguments(parser)
    add_json_argument(parser)
    add_backend_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no optional package.
    from siamfast_cli.report import open_report
    from siamfast_model.evaluation.suite import EvaluationSuite, select_sequences

    if not args.detections and (args.every, args.delay) != (1, 0):
        raise InvalidInput("--every and --delay need --detections")
    suite = EvaluationSuite(
        select_sequences(args.directories, args.exclude), args.class_id, args.max_frames
    )
    with open_report(args.json) as report, open_backend(args, warm_up=True) as open_session:
        if args.detections:
            report.add_rows(
                suite.evaluate_with_detections(
                    lambda _: open_session(False), args.every, args.delay
                )
            )
        elif args.whole_life:
            report.add_rows(suite.evaluate_one_pass(lambda _: open_session(False)))
        else:
            for fps in [None, *args.realtime]:
                report.add_rows(suite.evaluate_supervised(lambda _: open_session(False), fps))
    return 0
