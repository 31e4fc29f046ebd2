"""`siamfast track`: track videos and cameras; write annotated videos, MOT rows and JSON Lines."""

import argparse
from pathlib import Path

from siamfast_cli.arguments import (
    add_box_argument,
    add_delay_argument,
    add_detector_arguments,
    parse_non_negative_int,
    parse_positive_float,
    parse_positive_int,
)
from siamfast_cli.backend import add_backend_arguments, load_detector, open_backend
from siamfast_cli.result_writer import STANDARD_OUTPUT, OutputPaths
from siamfast_cli.source_runner import MultiSourceRunner, TrackingSource
from siamfast_core.checks import check_targets
from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import check_output_paths
from siamfast_core.sequences.mot import read_mot
from siamfast_core.sequences.replay import replay_detections
from siamfast_core.video import Video
from siamfast_core.video.detector_runner import DEFAULT_FILE_DETECTION_INTERVAL, DetectionIterator
from siamfast_core.video.source import DEFAULT_RECONNECT_S

SOURCE_NUMBER_PLACEHOLDER = "{n}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.epilog = (
        "Pass a FILE flag once per source, "
        f"or once with {SOURCE_NUMBER_PLACEHOLDER} for the source's number."
    )
    add("videos", nargs="+", metavar="VIDEO", help="files, image directories or camera URLs")
    add_box_argument(parser)
    add_detector_arguments(parser)
    for flag, text in {
        "--detections": "MOT rows that start and correct targets",
        "--output": "write an annotated video",
        "--mot": "write MOT rows",
        "--jsonl": "write JSON Lines; - is standard output",
    }.items():
        add(flag, action="append", default=[], metavar="FILE", help=text)
    add(
        "--every",
        type=parse_positive_int,
        metavar="N",
        help=f"detect on every Nth frame (for --detector: {DEFAULT_FILE_DETECTION_INTERVAL})",
    )
    add_delay_argument(parser)
    add(
        "--start",
        type=parse_non_negative_int,
        default=0,
        metavar="N",
        help="skip a file's first N frames",
    )
    add("--max-frames", type=parse_positive_int, metavar="N", help="stop after N frames")
    add(
        "--reconnect-s",
        type=parse_positive_float,
        default=DEFAULT_RECONNECT_S,
        metavar="SECONDS",
        help="timeout for reconnecting to a camera (default: %(default)g)",
    )
    add(
        "--camera-ca", metavar="FILE", help="a PEM certificate to trust for rtsps and https sources"
    )
    add_backend_arguments(parser)


def run(args: argparse.Namespace) -> int:
    _check_flags(args)
    detection_paths = _get_path_per_source(args, "detections")
    sources = [
        _create_source(args, index, detection_paths[index], outputs)
        for index, outputs in enumerate(_get_output_paths(args))
    ]
    video_paths = [path for source in sources if source.video for path in source.video.files]
    weights_path = Path(args.weights) if args.weights else None
    output_paths = [path for source in sources for path in source.outputs.files]
    check_output_paths([*video_paths, *detection_paths, weights_path], output_paths)
    if args.detector is not None:
        detector = load_detector(args)
        for source in sources:
            source.detector, source.class_names = detector, detector.class_names
            source.file_detect_every = args.every or DEFAULT_FILE_DETECTION_INTERVAL
            source.camera_detect_every = args.every
    # Only a server batches several sources, and skips a camera's late frames.
    needs_server = len(sources) > 1 or sources[0].video is None
    with open_backend(args, needs_server=needs_server) as open_session:
        return MultiSourceRunner(open_session).run(sources)


def _create_source(
    args: argparse.Namespace, index: int, detection_path: Path | None, outputs: OutputPaths
) -> TrackingSource:
    location = args.videos[index]
    boxes = [box for source_number, box in args.box if source_number in (None, index + 1)]
    return TrackingSource(
        location,
        outputs,
        boxes=check_targets(boxes, None)[0],
        detector=_load_detections(detection_path, args) if detection_path else None,
        start=args.start,
        max_frames=args.max_frames,
        reconnect_s=args.reconnect_s,
        ca_file=args.camera_ca,
        # Cameras are opened later, concurrently.
        video=None if "://" in location else Video(location, args.start),
    )


def _get_output_paths(args: argparse.Namespace) -> list[OutputPaths]:
    """Return each source's outputs. With no output flag, rows go to standard output."""
    is_single_source = len(args.videos) == 1
    default = (
        OutputPaths(mot=STANDARD_OUTPUT) if is_single_source else OutputPaths(jsonl=STANDARD_OUTPUT)
    )
    columns = (_get_path_per_source(args, flag) for flag in ("output", "mot", "jsonl"))
    return [OutputPaths(*paths) if any(paths) else default for paths in zip(*columns, strict=True)]


def _check_flags(args: argparse.Namespace) -> None:
    has_detector = args.detector is not None
    max_source_number = max((source_number or 0 for source_number, _ in args.box), default=0)
    for is_invalid, message in (
        (
            not (args.box or args.detections or has_detector),
            "there is nothing to track: give --detector, --box or --detections",
        ),
        (has_detector and args.detections, "give --detector or --detections, not both"),
        (
            args.every and not (has_detector or args.detections),
            "--every needs --detections or --detector",
        ),
        (args.delay and not args.detections, "--delay needs --detections"),
        (args.classes and not has_detector, "--classes needs --detector"),
        (
            max_source_number > len(args.videos),
            f"--box names source {max_source_number}, but the source count is {len(args.videos)}",
        ),
        (
            len(args.videos) > 1 and "-" in args.mot,
            "MOT rows have no source column: with several sources, use --jsonl -",
        ),
    ):
        if is_invalid:
            raise InvalidInput(message)


def _get_path_per_source(args: argparse.Namespace, flag: str) -> list[Path | None]:
    values, count = getattr(args, flag), len(args.videos)
    if len(values) == 1 and (SOURCE_NUMBER_PLACEHOLDER in values[0] or values == ["-"]):
        values = [
            values[0].replace(SOURCE_NUMBER_PLACEHOLDER, str(index + 1)) for index in range(count)
        ]
    if values and len(values) != count:
        raise InvalidInput(
            f"--{flag} must be passed once for each of the {count} sources, "
            f"or once with {SOURCE_NUMBER_PLACEHOLDER} in it"
        )
    return [Path(value) for value in values] or [None] * count


def _load_detections(path: Path, args: argparse.Namespace) -> DetectionIterator:
    rows = read_mot(path)
    if not len(rows):
        raise InvalidInput(f"{path} has no detections")
    return replay_detections(rows, args.every or 1, args.delay, args.start)
