"""An open-loop load generator: each stream sends at a fixed rate, regardless of responses."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from threading import Barrier, BrokenBarrierError
from typing import NamedTuple

import simplejpeg

from siamfast_cli.benchmarking.workload import WARM_UP_FRAMES, Clip, cycle_ping_pong
from siamfast_client import Client, Session
from siamfast_core.types import Floats, Image

JPEG_QUALITY = 90
RESPONSE_TIMEOUT_S = 300


@dataclass(frozen=True)
class Load:
    seconds: float
    fps: float = 25
    """Per stream."""
    encoding: str = "jpeg"


class StreamTimes(NamedTuple):
    latencies_s: list[float]
    """Measured from each tracked frame's scheduled time, so they include send delays."""
    rejected_count: int
    seconds: float


def send_at_fixed_rate(
    session: Session, images: Iterator[Image], load: Load, delay_s: float
) -> StreamTimes:
    start_time = time.perf_counter() + delay_s
    end_time = start_time + load.seconds

    def generate_frames() -> Iterator[Image]:
        for index in count():
            scheduled_time, now = start_time + index / load.fps, time.perf_counter()
            if index and max(scheduled_time, now) >= end_time:
                return
            time.sleep(max(0, scheduled_time - now))
            yield next(images)

    latencies_s, rejected_count = [], 0
    for index, result in enumerate(session.track_stream(generate_frames())):
        if result.error:
            rejected_count += 1
        else:
            latencies_s.append(time.perf_counter() - start_time - index / load.fps)
    scheduled_s = (len(latencies_s) + rejected_count) / load.fps
    return StreamTimes(
        latencies_s, rejected_count, max(scheduled_s, time.perf_counter() - start_time)
    )


def _run_stream(
    address: str, frames: list[Image], boxes: Floats, load: Load, barrier: Barrier, delay_s: float
) -> StreamTimes | None:
    try:
        with Client(address, timeout_s=RESPONSE_TIMEOUT_S) as client, client.session() as session:
            session.init_targets(frames[0], boxes)
            images = cycle_ping_pong(frames)
            for image in islice(images, WARM_UP_FRAMES):
                session.track(image)
            barrier.wait()  # Every stream has warmed up.
            barrier.wait()  # The server's counters have been read.
            return send_at_fixed_rate(session, images, load, delay_s)
    except BrokenBarrierError:
        return None  # The stream that aborted the barrier raises its error.
    except BaseException:
        barrier.abort()
        raise


def run_streams(
    address: str, clip: Clip, load: Load, delays_s: list[float], barrier: Barrier
) -> list[StreamTimes]:
    """Run one stream per item of `delays_s`, each on its own thread."""
    frames: list[Image] = [
        simplejpeg.encode_jpeg(image, JPEG_QUALITY, "BGR", "420")
        if load.encoding == "jpeg"
        else image
        for image in clip.frames
    ]
    run_stream = partial(_run_stream, address, frames, clip.boxes, load, barrier)
    with ThreadPoolExecutor(len(delays_s)) as executor:
        return [times for times in executor.map(run_stream, delays_s) if times]
