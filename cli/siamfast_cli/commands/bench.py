"""`siamfast bench`: throughput, latency and memory over frame sizes, targets and streams."""

import argparse
from contextlib import ExitStack
from itertools import product
from pathlib import Path

from tqdm import tqdm

from siamfast_cli.arguments import (
    add_json_argument,
    add_model_arguments,
    create_path_parser,
    parse_positive_float,
    parse_positive_int,
)
from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.load import Load
from siamfast_cli.benchmarking.workload import SIZES, Case, parse_frame_size
from siamfast_core.outputs import atomic_write

PATHS = ["engine", "grpc"]
QUICK_GRID = ([SIZES["720p"]], [1, 10, 100], [1])
FULL_GRID = (list(SIZES.values()), [1, 10, 50, 100, 500], [1, 4])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--paths", nargs="+", choices=PATHS, default=PATHS, help="default: both")
    add("--sizes", nargs="+", type=parse_frame_size, help="vga, 720p (default), 1080p, 4k or WxH")
    add("--targets", nargs="+", type=parse_positive_int, help="in each stream (default: 1 10 100)")
    add("--streams", nargs="+", type=parse_positive_int, help="default: 1")
    add("--full", action="store_true", help="four sizes, 1 to 500 targets, 1 and 4 streams")
    frames = parser.add_mutually_exclusive_group()
    frames.add_argument("--footage", type=Path, metavar="DIRECTORY", help="use a labelled sequence")
    frames.add_argument(
        "--object-size",
        type=parse_positive_float,
        metavar="PX",
        help="side of the generated objects",
    )
    add("--seconds", type=parse_positive_float, default=3.0, help="measured per case (default: 3)")
    add("--fps", type=parse_positive_float, default=25.0, help="of each gRPC stream (default: 25)")
    add("--encoding", choices=["jpeg", "raw"], default="jpeg", help="over gRPC (default: jpeg)")
    add_json_argument(parser)
    add(
        "--plot",
        type=create_path_parser(".png", ".svg", ".pdf"),
        metavar="FILE",
        help="save a plot",
    )
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no optional package.
    from siamfast_cli.benchmarking.engine_path import measure_engine
    from siamfast_cli.benchmarking.grpc_path import measure_grpc
    from siamfast_cli.benchmarking.plot import save_plot
    from siamfast_cli.report import Row, open_report

    sizes, targets, streams = FULL_GRID if args.full else QUICK_GRID
    grid = product(args.sizes or sizes, args.targets or targets, args.streams or streams)
    cases = [
        Case(size, target_count, stream_count, args.footage, args.object_size)
        for size, target_count, stream_count in grid
    ]
    # Reject footage with too few targets before any case is measured.
    max(cases, key=lambda case: case.targets).load_clip()
    model, load = ModelChoice.from_args(args), Load(args.seconds, args.fps, args.encoding)

    def measure_case(path: str, case: Case) -> Row:
        if path == "engine":
            return measure_engine(case, model, args.seconds)
        return measure_grpc(case, model, load)

    with ExitStack() as stack:
        temporary_plot_path = stack.enter_context(atomic_write(args.plot)) if args.plot else None
        with open_report(args.json) as report:
            for path in args.paths:
                progress = tqdm(cases, path, leave=False, unit="case", disable=None)
                report.add_rows([measure_case(path, case) for case in progress])
        if temporary_plot_path:
            save_plot(
                report.tables["rows"], Path(model.weights or "siamfast").stem, temporary_plot_path
            )
    return 0
