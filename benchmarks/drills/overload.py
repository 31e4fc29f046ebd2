"""Twice the sustainable load, with a client that never reads and one that sends invalid frames."""

import itertools
import random
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc
import numpy as np

from benchmarks.drills.common import (
    SCENE,
    DrillResult,
    create_initial_targets,
    encode_raw_image,
    generate_at_fixed_rate,
)
from siamfast.v1 import tracker_pb2 as pb
from siamfast.v1.tracker_pb2_grpc import TrackerStub
from siamfast_client import Client
from siamfast_testing.server_process import ServerProcess

STREAM_COUNT = 4
CALIBRATION_FRAME_COUNT = 100
DURATION_S = 20
INVALID_FRAME_INTERVAL_S = 0.02
_SEPARATE_CONNECTION_OPTIONS = [("grpc.use_local_subchannel_pool", 1)]


class StreamStatistics(NamedTuple):
    skipped_count: int
    rejected_count: int
    latencies_s: list[float]
    """Of tracked frames only. A skipped frame's response does not wait for the model."""


def _measure_throughput(address: str) -> float:
    with Client(address) as client, client.session() as session:
        session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
        start_time = time.monotonic()
        frame_count = sum(
            1 for _ in session.track_stream(SCENE.render_frames(CALIBRATION_FRAME_COUNT))
        )
        return frame_count / (time.monotonic() - start_time)


def _track_at_fixed_rate(
    address: str, fps: float, drop_late: bool, stop: threading.Event
) -> StreamStatistics:
    send_times: list[float] = []
    skipped_count, rejected_count, latencies_s = 0, 0, []
    with Client(address) as client, client.session(drop_late=drop_late) as session:
        session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
        for index, result in enumerate(
            session.track_stream(generate_at_fixed_rate(SCENE.render_frame, fps, stop, send_times))
        ):
            if result.error:
                rejected_count += 1
            elif result.skipped:
                skipped_count += 1
            else:
                latencies_s.append(time.monotonic() - send_times[index])
    return StreamStatistics(skipped_count, rejected_count, latencies_s)


def _send_without_reading(address: str, stop: threading.Event) -> None:
    image = encode_raw_image(SCENE.render_frame(0))
    first_request = pb.TrackRequest(
        new_session=pb.NewSession(), image=image, add_targets=create_initial_targets()
    )
    with grpc.insecure_channel(address, _SEPARATE_CONNECTION_OPTIONS) as channel:
        request_iterator = itertools.chain(
            [first_request], itertools.repeat(pb.TrackRequest(image=image))
        )
        call = TrackerStub(channel).Track(request_iterator)
        stop.wait()
        call.cancel()


def _send_invalid_frames(address: str, stop: threading.Event) -> int:
    """Return the number of rejected frames."""
    rng = random.Random(0)

    def generate_requests() -> Iterator[pb.TrackRequest]:
        yield pb.TrackRequest(new_session=pb.NewSession())
        while not stop.wait(INVALID_FRAME_INTERVAL_S):
            data = rng.choice([b"", b"\xff\xd8", b"\x89PNG\r\n\x1a\n"]) + rng.randbytes(50_000)
            yield pb.TrackRequest(image=pb.Image(encoded=data))

    with grpc.insecure_channel(address, _SEPARATE_CONNECTION_OPTIONS) as channel:
        return sum(
            response.HasField("error")
            for response in TrackerStub(channel).Track(generate_requests())
        )


def _monitor_server(replica: ServerProcess) -> tuple[float, float]:
    """Return the maximum health check latency in seconds, and the maximum queued bytes."""
    max_health_latency_s, max_queued_bytes, deadline = 0.0, 0.0, time.monotonic() + DURATION_S
    with grpc.insecure_channel(replica.address, _SEPARATE_CONNECTION_OPTIONS) as channel:
        check_health = channel.unary_unary("/grpc.health.v1.Health/Check", bytes, bytes)
        while (start_time := time.monotonic()) < deadline:
            check_health(b"", timeout=30)
            max_health_latency_s = max(max_health_latency_s, time.monotonic() - start_time)
            max_queued_bytes = max(max_queued_bytes, replica.scrape_metric("siamfast_queued_bytes"))
            time.sleep(0.2)
    return max_health_latency_s, max_queued_bytes


def run_drill(device: str) -> DrillResult:
    """Half of the streams are in live mode, and the others accumulate a backlog."""
    stop = threading.Event()
    with (
        ServerProcess(["--device", device]) as replica,
        ThreadPoolExecutor(STREAM_COUNT + 2) as executor,
    ):
        address = replica.address
        sustainable_fps = sum(executor.map(_measure_throughput, [address] * STREAM_COUNT))
        fps = 2 * sustainable_fps / STREAM_COUNT
        try:
            futures = [
                executor.submit(_track_at_fixed_rate, address, fps, index % 2 == 0, stop)
                for index in range(STREAM_COUNT)
            ]
            non_reading_client = executor.submit(_send_without_reading, address, stop)
            invalid_client = executor.submit(_send_invalid_frames, address, stop)
            max_health_latency_s, max_queued_bytes = _monitor_server(replica)
        finally:
            stop.set()
        statistics, invalid_rejected_count = (
            [future.result() for future in futures],
            invalid_client.result(),
        )
        non_reading_client.result()

    tracked_counts = [len(stream.latencies_s) for stream in statistics]
    live_p99_s = np.percentile(
        np.concatenate([stream.latencies_s for stream in statistics[::2]]), 99
    )
    return DrillResult(
        measurements={
            "sustainable load, frames/s": round(sustainable_fps),
            "offered load, frames/s": round(fps * STREAM_COUNT),
            "frames tracked by stream": tracked_counts,
            "frames skipped by stream": [stream.skipped_count for stream in statistics],
            "live p99 latency of tracked frames, ms": round(1000 * live_p99_s),
            "invalid frames rejected": invalid_rejected_count,
            "peak queue size, KB": round(max_queued_bytes / 1e3),
            "maximum health check latency, ms": round(1000 * max_health_latency_s),
        },
        checks={
            "no valid frame rejected": not any(stream.rejected_count for stream in statistics),
            "streams' throughputs within 25%": min(tracked_counts)
            >= 0.75 * max(tracked_counts)
            > 0,
            "live p99 latency under 1 s": bool(live_p99_s < 1),
            "health check latency under 1 s": max_health_latency_s < 1,
        },
    )
