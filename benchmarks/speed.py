"""Time per frame against the peers, and the cost of detections, gRPC, scale and SiamMT."""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from benchmarks.interleave import time_interleaved
from benchmarks.peers import (
    PerTargetTracker,
    add_tracker_arguments,
    create_instance_factory,
    create_target_executor,
)
from siamfast_cli.arguments import add_json_argument, add_model_arguments, parse_positive_int
from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.engine_path import measure_engine
from siamfast_cli.benchmarking.workload import SIZES, Case, Clip, cycle_ping_pong
from siamfast_cli.local_server import run_local_server
from siamfast_cli.main import run_script
from siamfast_cli.report import Row, count_usable_cores, open_report
from siamfast_client import Client
from siamfast_model import Detections, Engine, TargetState, Tracker
from siamfast_model.evaluation.interfaces import TargetTracker

FRAME_COUNT = 50
SCENES = [
    ("kinds/uavdt-S1301", (960, 540), 1),
    ("eval/TUD-Stadtmitte", SIZES["vga"], 7),
    ("eval/MOT17-02", SIZES["720p"], 10),
    ("kinds/urban-crossing", SIZES["720p"], 15),
    ("eval/MOT17-13", SIZES["1080p"], 22),
    ("eval/MOT20-05", SIZES["720p"], 100),
]
OTHER_SCENES = [
    ("kinds/otb-Boy", SIZES["vga"], 1),
    ("kinds/dtb70-Gull2", SIZES["4k"], 1),
    ("eval/PETS09-S2L1", (768, 576), 3),
    ("eval/MOT17-09", SIZES["1080p"], 5),
    ("eval/MOT20-05", SIZES["1080p"], 50),
]
SCALING_CASES = [
    Case(size, targets, object_size=40)
    for size, targets in [
        (SIZES["720p"], 100),
        (SIZES["720p"], 1000),
        (SIZES["4k"], 100),
        ((4000, 4000), 1000),
    ]
]
TABLES = ["peers", "other-scenes", "detections", "grpc", "growth", "models"]
STREAMED_FRAME_COUNT = 16
DETECTION_NOISE_STD = 0.03


def _create_step_function(tracker: TargetTracker, clip: Clip) -> Callable[[], object]:
    tracker.init_targets(clip.frames[0], clip.boxes)
    images = cycle_ping_pong(clip.frames)
    return lambda: tracker.track(next(images))


def _call_with_one_opencv_thread(track_next_frame: Callable[[], object]) -> None:
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    track_next_frame()
    cv2.setNumThreads(thread_count)


def measure_peers(case: Case, engine: Engine, args: argparse.Namespace) -> Row:
    """Time each peer with inter-target and intra-op parallelism, and report the faster."""
    clip, peers = case.load_clip(), [name for name in args.trackers if name != "siamfast"]
    functions = {"siamfast": _create_step_function(Tracker(engine=engine), clip)}
    with create_target_executor() as executor:
        for name in peers:
            parallel_tracker = PerTargetTracker(create_instance_factory(name, args.peers), executor)
            functions[f"{name} pooled"] = partial(
                _call_with_one_opencv_thread, _create_step_function(parallel_tracker, clip)
            )
            functions[name] = _create_step_function(
                PerTargetTracker(create_instance_factory(name, args.peers, count_usable_cores())),
                clip,
            )
        timings = time_interleaved(functions, args.rounds)
    peer_timings = {name: np.minimum(timings[name], timings[f"{name} pooled"]) for name in peers}
    timing = timings["siamfast"]
    row = case.describe() | {"median_ms": timing.median_ms, "mean_ms": timing.mean_ms}
    if peer_timings:
        row |= {f"{name}_ms": float(median) for name, (median, _) in peer_timings.items()}
        row["speed_up"], row["mean_speed_up"] = (
            np.min([*peer_timings.values()], 0) / timing
        ).tolist()
    return row


def measure_detection_cost(case: Case, engine: Engine, round_count: int) -> Row:
    """Time frames with and without one noisy detection per tracked target."""
    clip, rng = case.load_clip(), np.random.default_rng(0)
    track_next_frame = _create_step_function(Tracker(engine=engine), clip)
    detections = []
    for _ in range(2 * len(clip.frames) - 2):
        result: Any = track_next_frame()
        boxes = result.boxes[result.states == TargetState.TRACKED]
        noise = rng.normal(0, DETECTION_NOISE_STD, boxes.shape) * np.tile(
            boxes[:, 2:] - boxes[:, :2], 2
        )
        detections.append(Detections(boxes + noise, np.full(len(boxes), 0.9)))
    detection_tracker = Tracker(engine=engine)
    frames = zip(cycle_ping_pong(clip.frames), cycle(detections), strict=False)
    detection_tracker.init_targets(clip.frames[0], clip.boxes)
    functions = {
        "without": _create_step_function(Tracker(engine=engine), clip),
        "with": lambda: detection_tracker.track(*next(frames)),
    }
    timings = time_interleaved(functions, round_count)
    row = case.describe() | {f"{name}_ms": timing.mean_ms for name, timing in timings.items()}
    return row | {"ratio": timings["with"].mean_ms / timings["without"].mean_ms}


def measure_grpc_overhead(case: Case, model: ModelChoice, round_count: int) -> Row:
    """Time raw frames through `track`, which blocks per frame, and through `track_stream`."""
    clip = case.load_clip()
    with run_local_server(model) as server, Client(server.address, encoding="raw") as client:
        streaming_session, images = client.session(), cycle_ping_pong(clip.frames)
        streaming_session.init_targets(clip.frames[0], clip.boxes)
        functions = {
            "in_process": _create_step_function(Tracker(engine=model.load()), clip),
            "track": _create_step_function(client.session(), clip),
            "track_stream": lambda: list(
                streaming_session.track_stream(islice(images, STREAMED_FRAME_COUNT))
            ),
        }
        timings = {
            name: timing.mean_ms
            for name, timing in time_interleaved(functions, round_count).items()
        }
    timings["track_stream"] /= STREAMED_FRAME_COUNT
    return case.describe() | {f"{name}_ms": ms for name, ms in timings.items()}


def measure_scaling(model: ModelChoice, seconds: float) -> Iterator[Row]:
    """Yield each case's pixel count and latency, relative to the first case."""
    rows: list[dict[str, Any]] = [measure_engine(case, model, seconds) for case in SCALING_CASES]
    for case, row in zip(SCALING_CASES, rows, strict=True):
        yield case.describe() | {
            "p50_ms": row["p50_ms"],
            "memory_mb": row["memory_mb"],
            "pixel_ratio": math.prod(case.size) / math.prod(SCALING_CASES[0].size),
            "time_ratio": row["p50_ms"] / rows[0]["p50_ms"],
        }


def measure_models(
    case: Case, engine: Engine, model: ModelChoice, round_count: int
) -> Iterator[Row]:
    engines = {"siamfast": engine, "siammt": model._replace(weights="siammt").load()}
    for target_count in (1, 10, 100):
        case = replace(case, targets=target_count)
        clip = case.load_clip()
        functions = {
            name: _create_step_function(Tracker(engine=engine), clip)
            for name, engine in engines.items()
        }
        timings = time_interleaved(functions, round_count)
        yield case.describe() | {f"{name}_ms": timing.median_ms for name, timing in timings.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="contains eval/ and kinds/")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument(
        "--rounds", type=parse_positive_int, default=9, help="per tracker (default: 9)"
    )
    add_tracker_arguments(parser)
    add_json_argument(parser)
    add_model_arguments(parser)
    args = parser.parse_args()
    model, round_count = ModelChoice.from_args(args), args.rounds
    engine = model.load()
    engine.warm_up()
    scenes, other_scenes = (
        [
            Case(size, targets, footage=args.data / name, frames=FRAME_COUNT)
            for name, size, targets in specifications
        ]
        for specifications in (SCENES, OTHER_SCENES)
    )
    tables = {
        "peers": (measure_peers(case, engine, args) for case in scenes),
        "other-scenes": (measure_peers(case, engine, args) for case in other_scenes),
        "detections": (measure_detection_cost(case, engine, 2 * round_count) for case in scenes),
        "grpc": (
            measure_grpc_overhead(case, model, round_count) for case in scenes[::2] + scenes[-1:]
        ),
        "growth": measure_scaling(model, seconds=round_count / 3),
        "models": measure_models(scenes[-1], engine, model, round_count),
    }
    with open_report(args.json) as report:
        report.metadata["model"] = engine.info._asdict()
        for name in args.tables:
            report.add_rows(list(tables[name]), name)
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
