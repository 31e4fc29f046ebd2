"""Single-object trackers, one instance per target, adapted to SiamFAST's interface."""

import argparse
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike

from benchmarks.nanotrack3 import NanoTrack3, NanoTrack3Sessions
from siamfast_cli.report import count_usable_cores
from siamfast_core.checks import convert_to_boxes, convert_to_ids
from siamfast_core.errors import InvalidInput
from siamfast_core.images import to_bgr
from siamfast_core.types import Ids, Image, TargetState, TrackResult

PEERS = ["nanotrack2", "nanotrack3", "vittrack"]
NANOTRACK_MIN_SCORE = 0.9
"""NanoTrack has no lost state, so a score at or below this is reported as `LOST`."""
_NANOTRACK_SOURCE = "https://github.com/HonglinChu/SiamTrackers, NanoTrack/models/"
_VITTRACK_SOURCE = "https://github.com/opencv/opencv_zoo, models/object_tracking_vittrack/"


def add_tracker_arguments(parser: argparse.ArgumentParser) -> None:
    names = ["siamfast", *PEERS]
    parser.add_argument("--trackers", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--peers",
        type=Path,
        default=Path("../peers"),
        metavar="DIRECTORY",
        help="contains the peers' ONNX files (default: ../peers)",
    )


def _find_weights(directory: Path, name: str, source: str) -> str:
    if not (directory / name).is_file():
        raise InvalidInput(f"{directory / name} is missing: download it from {source}")
    return str(directory / name)


def create_instance_factory(peer: str, directory: Path, thread_count: int = 1) -> Callable[[], Any]:
    """`thread_count` applies to ONNX Runtime. OpenCV's thread count is process-wide."""
    if peer == "nanotrack3":
        paths = [
            _find_weights(directory, f"nanotrack_{part}.onnx", _NANOTRACK_SOURCE)
            for part in ("backbone", "head")
        ]
        return partial(NanoTrack3, NanoTrack3Sessions(paths[0], paths[1], thread_count))
    # OpenCV 5 warns about its graph engine each time it makes an instance.
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)
    if peer == "nanotrack2":
        nanotrack_parameters = cv2.TrackerNano.Params()
        nanotrack_parameters.backbone = _find_weights(
            directory, "nanotrack_backbone_sim.onnx", _NANOTRACK_SOURCE
        )
        nanotrack_parameters.neckhead = _find_weights(
            directory, "nanotrack_head_sim.onnx", _NANOTRACK_SOURCE
        )
        return lambda: cv2.TrackerNano.create(nanotrack_parameters)
    vittrack_parameters = cv2.TrackerVit.Params()
    vittrack_parameters.net = _find_weights(
        directory, "object_tracking_vittrack_2023sep.onnx", _VITTRACK_SOURCE
    )
    return lambda: cv2.TrackerVit.create(vittrack_parameters)


def create_target_executor() -> Executor:
    """Create one thread per core, since one of these networks cannot saturate several cores."""
    return ThreadPoolExecutor(count_usable_cores())


class PerTargetTracker:
    def __init__(
        self,
        create_instance: Callable[[], Any],
        executor: Executor | None = None,
        min_score: float = 0,
    ) -> None:
        self.executor = executor
        """Updates the targets in parallel. With None they are updated sequentially."""
        self._create_instance, self._min_score = create_instance, min_score
        self._instances: dict[int, Any] = {}
        self._boxes: dict[int, list[float]] = {}
        self._frame_id = -1

    def init_targets(self, image: Image, boxes: ArrayLike, ids: ArrayLike | None = None) -> Ids:
        corners, pixels = convert_to_boxes(boxes), to_bgr(image)
        next_id = max(self._instances, default=-1) + 1
        ids = convert_to_ids(next_id + np.arange(len(corners)) if ids is None else ids)
        for target_id, (x0, y0, x1, y1) in zip(ids.tolist(), corners.tolist(), strict=True):
            self._instances[target_id] = self._create_instance()
            self._instances[target_id].init(
                pixels, [round(value) for value in (x0, y0, x1 - x0, y1 - y0)]
            )
            self._boxes[target_id] = [x0, y0, x1, y1]
        return ids

    def remove_targets(self, ids: ArrayLike) -> None:
        for target_id in convert_to_ids(ids).tolist():
            del self._instances[target_id], self._boxes[target_id]

    def track(self, image: Image) -> TrackResult:
        pixels = to_bgr(image)

        def update_target(target_id: int) -> bool:
            is_located, (x, y, width, height) = self._instances[target_id].update(pixels)
            if is_located:
                self._boxes[target_id] = [x, y, x + width, y + height]
            return bool(is_located)

        located_mask = list(
            (self.executor.map if self.executor else map)(update_target, self._instances)
        )
        self._frame_id += 1
        scores = np.array(
            [instance.getTrackingScore() for instance in self._instances.values()], "f"
        )
        return TrackResult(
            self._frame_id,
            ids=convert_to_ids(list(self._instances)),
            boxes=convert_to_boxes(list(self._boxes.values())),
            scores=scores,
            states=np.where(
                np.logical_and(located_mask, scores > self._min_score),
                TargetState.TRACKED,
                TargetState.LOST,
            ).astype(np.uint8),
        )
