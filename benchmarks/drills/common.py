"""Shared by the drills: a small scene, a fixed-rate frame generator and the result type."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.types import Pixels, TrackResult
from siamfast_testing.polling import wait_until
from siamfast_testing.scenes import Scene

SCENE = Scene(160, 120, 1, object_size=32, speed=0.03)


@dataclass
class DrillResult:
    measurements: dict[str, object]
    checks: dict[str, bool]


def generate_at_fixed_rate[T](
    create_frame: Callable[[int], T], fps: float, stop: threading.Event, send_times: list[float]
) -> Iterator[T]:
    """Yield frames at `fps`. `send_times` receives their scheduled times, not the actual ones."""
    start_time = time.monotonic()
    for index in itertools.count():
        scheduled_time = start_time + index / fps
        if stop.wait(max(0, scheduled_time - time.monotonic())):
            return
        send_times.append(scheduled_time)
        yield create_frame(index)


def wait_for_results(
    result_lists: Sequence[list[TrackResult]], futures: Sequence[Future[None]], result_count: int
) -> None:
    """Wait until every list has grown by `result_count`. Raise the error of a failed future."""
    expected_lengths = [len(results) + result_count for results in result_lists]

    def have_all_advanced() -> bool:
        for future in filter(Future.done, futures):
            future.result()
        pairs = zip(result_lists, expected_lengths, strict=True)
        return all(len(results) >= length for results, length in pairs)

    wait_until(have_all_advanced, f"{result_count} more results on every stream")


def encode_raw_image(image: Pixels) -> pb.Image:
    height, width = image.shape[:2]
    raw = pb.RawImage(
        format=pb.PIXEL_FORMAT_BGR, width_px=width, height_px=height, data=image.tobytes()
    )
    return pb.Image(raw=raw)


def create_initial_targets() -> pb.NewTargets:
    return pb.NewTargets(boxes_px=SCENE.get_boxes(0).ravel().tolist())
