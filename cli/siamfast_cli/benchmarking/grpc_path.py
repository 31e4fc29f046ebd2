"""Time the gRPC service, with the server and the load generators in separate processes."""

import math
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from threading import BrokenBarrierError

from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.load import Load, StreamTimes, run_streams
from siamfast_cli.benchmarking.measurements import (
    MEGABYTE,
    PeakMemorySampler,
    compute_latency_percentiles,
)
from siamfast_cli.benchmarking.workload import Case, Clip
from siamfast_cli.local_server import run_local_server
from siamfast_cli.report import Row
from siamfast_client import Client
from siamfast_core.errors import Unavailable
from siamfast_testing.metrics import MetricsSnapshot, scrape_metrics
from siamfast_testing.server_process import ServerProcess

STAGES = ("queue", "decode", "model")
STREAMS_PER_PROCESS = 16
WARM_UP_TIMEOUT_S = 600


def apply_load(
    server: ServerProcess, clip: Clip, streams: int, load: Load
) -> tuple[MetricsSnapshot, list[StreamTimes]]:
    """Return the server's metrics after the warm-up, and each stream's timings after it."""
    # Cameras are not synchronized, so the streams' phases are spread over one frame period.
    delays_s = [index / streams / load.fps for index in range(streams)]
    process_count = math.ceil(streams / STREAMS_PER_PROCESS)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(process_count, context) as executor:
        barrier = manager.Barrier(streams + 1)
        futures = [
            executor.submit(
                run_streams,
                server.address,
                clip,
                load,
                delays_s[process_index::process_count],
                barrier,
            )
            for process_index in range(process_count)
        ]
        before = MetricsSnapshot()
        try:
            with suppress(BrokenBarrierError):
                barrier.wait(WARM_UP_TIMEOUT_S)
                before = scrape_metrics(server.metrics_address)
                barrier.wait()
            times = [stream_times for future in futures for stream_times in future.result()]
        finally:
            barrier.abort()
    if not times:
        raise Unavailable(f"{streams} streams did not warm up in {WARM_UP_TIMEOUT_S} s")
    return before, times


def measure_grpc(case: Case, model: ModelChoice, load: Load) -> Row:
    clip = case.load_clip()
    with run_local_server(model) as server, PeakMemorySampler(server.process.pid) as memory:
        with Client(server.address) as client:
            info = client.server_info()
        before, times = apply_load(server, clip, case.streams, load)
        after = scrape_metrics(server.metrics_address)
    latencies_s = [latency for stream_times in times for latency in stream_times.latencies_s]
    stage_histogram = "siamfast_frame_stage_seconds"
    return {
        "path": f"grpc {load.encoding}",
        **case.describe(),
        "device": f"{info.device} {info.precision}",
        "frames": len(latencies_s),
        "offered_fps": float(case.streams * load.fps),
        "fps": len(latencies_s) / max(stream_times.seconds for stream_times in times),
        **compute_latency_percentiles(latencies_s),
        "rejected": sum(stream_times.rejected_count for stream_times in times),
        "batch": after.compute_mean_since(before, "siamfast_batch_frames"),
        "memory_mb": memory.peak_bytes / MEGABYTE,
        "device_mb": after.get_total("siamfast_device_memory_bytes") / MEGABYTE or None,
        "stage_ms": {
            name: 1000 * after.compute_mean_since(before, stage_histogram, stage=name)
            for name in STAGES
        },
    }
