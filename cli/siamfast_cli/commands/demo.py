"""`siamfast demo`: start a server, track through the SDK, and write an annotated video."""

import argparse
import tempfile
from pathlib import Path

from siamfast_cli.arguments import (
    add_box_argument,
    add_detector_arguments,
    add_model_arguments,
    parse_positive_int,
)
from siamfast_cli.backend import ModelChoice, load_detector
from siamfast_cli.result_writer import OutputPaths
from siamfast_cli.source_runner import MultiSourceRunner, TrackingSource
from siamfast_client import Client
from siamfast_core.checks import check_targets
from siamfast_core.errors import InvalidInput
from siamfast_core.outputs import check_output_paths
from siamfast_core.video import DEFAULT_FPS, Video, open_video_writer
from siamfast_core.video.detector_runner import DEFAULT_FILE_DETECTION_INTERVAL
from siamfast_testing.scenes import Scene

SCENE_FRAME_COUNT = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("video", nargs="?", metavar="VIDEO", help="default: a generated scene")
    add_box_argument(parser)
    add_detector_arguments(parser)
    parser.add_argument(
        "--output", type=Path, default=Path("out/demo.mp4"), help="default: out/demo.mp4"
    )
    parser.add_argument(
        "--max-frames", type=parse_positive_int, metavar="N", help="stop after N frames"
    )
    add_model_arguments(parser)


def _create_source(args: argparse.Namespace, temporary_directory: Path) -> TrackingSource:
    source = TrackingSource(args.video, OutputPaths(args.output), max_frames=args.max_frames)
    uses_detector = args.detector is not None or (args.video and not args.box)
    if args.classes and not uses_detector:
        raise InvalidInput("--classes needs --detector")
    if not args.video:
        if args.box or args.detector is not None:
            raise InvalidInput(
                'boxes and detectors need a video: make demo VIDEO=clip.mp4 BOXES="x0,y0,x1,y1"'
            )
        scene = Scene(960, 540, count=8)
        source.location, source.boxes = str(temporary_directory / "scene.mp4"), scene.get_boxes(0)
        with open_video_writer(Path(source.location), DEFAULT_FPS) as write_frame:
            for image in scene.render_frames(args.max_frames or SCENE_FRAME_COUNT):
                write_frame(image)
        return source
    if "://" not in args.video:
        check_output_paths(Video(args.video).files, [args.output])
    source.boxes, _ = check_targets([box for _, box in args.box], None)
    if uses_detector:
        source.detector = detector = load_detector(args)
        source.class_names, source.file_detect_every = (
            detector.class_names,
            DEFAULT_FILE_DETECTION_INTERVAL,
        )
    return source


def run(args: argparse.Namespace) -> int:
    # Imported here, so that --help needs no optional package.
    from siamfast_cli.local_server import run_local_server

    with tempfile.TemporaryDirectory() as temporary_directory:
        source = _create_source(args, Path(temporary_directory))
        print("Starting a server...", flush=True)
        with (
            run_local_server(ModelChoice.from_args(args)) as server,
            Client(server.address) as client,
        ):
            print(f"Tracking through {server.address}", flush=True)
            exit_code = MultiSourceRunner(
                lambda drop_late: client.session(drop_late=drop_late)
            ).run([source])
    if not exit_code:
        print(f"Wrote {args.output}")
    return exit_code
