"""Argument parsers and flag groups that the subcommands and the benchmarks share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from siamfast_core.options import MAX_DETECTION_AGE_FRAMES

DEFAULT_REALTIME_FPS = [20.0, 25.0]


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer >= 1, got {text!r}")
    return int(text)


def parse_positive_float(text: str) -> float:
    with suppress(ValueError):
        if 0 < (value := float(text)) < math.inf:
            return value
    raise argparse.ArgumentTypeError(f"expected a finite number > 0, got {text!r}")


def parse_non_negative_int(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected an integer >= 0, got {text!r}")
    return int(text)


def _parse_box(text: str) -> tuple[int | None, list[float]]:
    """Parse `[SOURCE:]X0,Y0,X1,Y1` into the source number (None for all sources) and corners."""
    source, _, corners = text.rpartition(":")
    try:
        x0, y0, x1, y1 = map(float, corners.strip("()[] ").split(","))
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected x0,y0,x1,y1, got {text!r}") from None
    return parse_positive_int(source) if source else None, [x0, y0, x1, y1]


def add_detector_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--detector",
        nargs="?",
        const="",
        metavar="MODEL",
        help="detect targets with a Hugging Face model, by name or directory (default: DETR)",
    )
    parser.add_argument(
        "--classes", nargs="+", metavar="NAME", help="the detector's classes to track"
    )


def add_box_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--box",
        type=_parse_box,
        nargs="+",
        action="extend",
        default=[],
        metavar="X0,Y0,X1,Y1",
        help="targets' corners in the first frame, in pixels; write --box=-5,... if X0 is "
        "negative, and 2:X0,... for only the second source",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument(
        "--weights", metavar="NAME_OR_FILE", help="siamfast (default), siammt or a file"
    )
    group.add_argument(
        "--device", default="auto", help="auto, cpu, cuda or cuda:N (default: %(default)s)"
    )
    group.add_argument(
        "--precision", default="auto", help="auto (default), int8, fp32, bf16 or fp16"
    )


def add_replay_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--every",
        type=parse_positive_int,
        default=1,
        metavar="N",
        help="detect on every Nth frame only",
    )
    add_delay_argument(parser)


def add_delay_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--delay",
        type=int,
        default=0,
        choices=range(MAX_DETECTION_AGE_FRAMES + 1),
        metavar="D",
        help="deliver detections D frames late",
    )


def add_sequence_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories",
        nargs="+",
        type=Path,
        metavar="DIRECTORY",
        help="a sequence, or a tree of sequences",
    )
    parser.add_argument(
        "--exclude", nargs="+", default=[], metavar="NAME", help="sequences to exclude"
    )
    parser.add_argument(
        "--class",
        dest="class_id",
        type=int,
        metavar="ID",
        help="score every row of this class, including rows marked as ignored",
    )
    parser.add_argument(
        "--max-frames",
        type=parse_positive_int,
        metavar="N",
        help="stop each sequence after N frames",
    )


class _FrameRatesAction(argparse.Action):
    def __call__(
        self, parser: object, namespace: object, values: object, option_string: object = None
    ) -> None:
        setattr(namespace, self.dest, values or DEFAULT_REALTIME_FPS)


def add_realtime_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--realtime",
        nargs="*",
        type=parse_positive_float,
        default=[],
        action=_FrameRatesAction,
        metavar="FPS",
        help="also run VOT-RT at these rates (20 and 25 if none is given)",
    )


def add_whole_life_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--whole-life",
        action="store_true",
        help="initialize each target once, and report HOTA and IDF1",
    )


def create_path_parser(*suffixes: str) -> Callable[[str], Path]:
    """Return a parser that requires one of `suffixes`, so an output cannot overwrite labels."""

    def parse_path(text: str) -> Path:
        if not text.lower().endswith(suffixes):
            raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(suffixes)}")
        return Path(text)

    return parse_path


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json",
        type=create_path_parser(".json"),
        metavar="FILE",
        help="also save the rows as JSON",
    )
