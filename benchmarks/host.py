"""GIL time per frame in each of the server's processes, excluding the device's work.

100 streams at 25 fps allow each process 0.4 ms per frame. Two cores cannot decode that many frames,
so the streams and the simulated device are slowed by the same factor, which preserves the batch
sizes. The server's threads use SCHED_FIFO, since time spent preempted would count as GIL time.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

from siamfast_cli import main as cli
from siamfast_cli.arguments import add_json_argument, parse_positive_float, parse_positive_int
from siamfast_cli.backend import ModelChoice
from siamfast_cli.benchmarking.grpc_path import apply_load
from siamfast_cli.benchmarking.load import Load
from siamfast_cli.benchmarking.workload import SIZES, WARM_UP_FRAMES, Case
from siamfast_cli.local_server import run_local_server
from siamfast_cli.report import Row, open_report
from siamfast_core.devices import Device
from siamfast_core.errors import Unavailable
from siamfast_model.runtime.backends.torch.batching import CUDA_BATCHING
from siamfast_model.runtime.backends.torch.runner import TorchRunner
from siamfast_model.runtime.backends.torch.stream_context import StreamContext
from siamfast_model.weights.files import ModelWeights
from siamfast_server.resources.budget import MAX_DEFAULT_WORKERS
from siamfast_testing.metrics import scrape_metrics
from siamfast_testing.server_process import ServerProcess

REAL_TIME_FPS = 25
SLOWDOWN_FACTOR = 32
DEVICE_STEP_S = 0.012
"""In real time. With two steps in flight and one queued, a frame's latency is under 40 ms."""
SAMPLE_RATE_HZ = 300
FRAME_COUNT_METRIC = "siamfast_frame_latency_seconds_count"


class SimulatedDeviceRunner(TorchRunner):
    """The GPU's host path, with a sleep instead of each graph. It returns each target's prior."""

    def __init__(self, model: ModelWeights, device: Device, _: str) -> None:
        super().__init__(model.load_network(), device, "fp32", CUDA_BATCHING)

    def warm_up(self, target_count: int) -> None:
        self.template_pool.reserve_capacity(20_000)

    def _launch_step(self, context: StreamContext, bucket: int) -> None:
        predictions = context.predictions.numpy()[:bucket]
        queries = context.get_device_inputs(bucket).queries.numpy()
        predictions[:, :4], predictions[:, 4:8], predictions[:, 8:] = queries[:, :4], -3, 4
        time.sleep(DEVICE_STEP_S * SLOWDOWN_FACTOR)


def _set_scheduling(cores: set[int], is_real_time: bool) -> None:
    """Set the affinity and policy of this thread, which its new threads and processes inherit."""
    os.sched_setaffinity(0, cores)
    policy = os.SCHED_FIFO if is_real_time else os.SCHED_OTHER
    os.sched_setscheduler(0, policy, os.sched_param(int(is_real_time)))


def _sample_gil_time(server: ServerProcess, seconds: int, profile: Path) -> Row:
    before = scrape_metrics(server.metrics_address)
    command = [str(Path(sys.executable).with_name("py-spy")), "record", "--gil", "--nonblocking"]
    command += ["--subprocesses"]
    command += [f"--pid={server.process.pid}", f"--duration={seconds}", f"--rate={SAMPLE_RATE_HZ}"]
    report = subprocess.check_output([*command, "--format=raw", f"--output={profile}"], text=True)
    after = scrape_metrics(server.metrics_address)
    frame_count = after.get_total(FRAME_COUNT_METRIC) - before.get_total(FRAME_COUNT_METRIC)
    samples = Counter[int]()
    for line in profile.read_text().splitlines():
        # A stack lists its process's ancestors first, and then the process.
        samples[int(re.findall(r"process (\d+):", line)[-1])] += int(line.rpartition(" ")[2])
    # A sample fails if its stack changes while it is read, so failures count as GIL time.
    failed_count = int(re.findall(r"Errors: (\d+)", report)[0])
    sample_ms = 1000 / SAMPLE_RATE_HZ * (1 + failed_count / samples.total())
    gil_ms_by_pid = {pid: count * sample_ms / frame_count for pid, count in samples.items()}
    return {
        "frames": int(frame_count),
        "batch": after.compute_mean_since(before, "siamfast_batch_frames"),
        "total_ms": sum(gil_ms_by_pid.values()),
        "server_ms": gil_ms_by_pid.pop(server.process.pid),
        "max_worker_ms": max(gil_ms_by_pid.values(), default=None),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--streams", type=parse_positive_int, default=100)
    add("--targets", type=parse_positive_int, default=50)
    add("--workers", type=parse_positive_int, default=MAX_DEFAULT_WORKERS)
    add("--seconds", type=parse_positive_int, default=40, help="sampled (default: 40)")
    add(
        "--fps",
        type=parse_positive_float,
        default=REAL_TIME_FPS / SLOWDOWN_FACTOR,
        help="per stream",
    )
    add("--profile", type=Path, metavar="FILE", help="save py-spy's stacks")
    add_json_argument(parser)
    args = parser.parse_args()
    case = Case(SIZES["720p"], args.targets, args.streams)
    flags = ["--workers", str(args.workers)]
    first_core, *other_cores = os.sched_getaffinity(0)
    try:
        _set_scheduling(set(other_cores), True)
    except OSError as error:
        raise Unavailable(
            f"this benchmark needs two cores and real-time scheduling: {error}"
        ) from None
    with (
        open_report(args.json) as report,
        tempfile.TemporaryDirectory() as temporary_directory,
        run_local_server(ModelChoice(device="cpu"), "benchmarks.host", flags) as server,
        ThreadPoolExecutor(1, "load", _set_scheduling, ({first_core}, False)) as executor,
    ):
        _set_scheduling({first_core}, True)
        load = Load(args.seconds + 6, args.fps)
        load_future = executor.submit(apply_load, server, case.load_clip(), case.streams, load)
        while (
            server.scrape_metric(FRAME_COUNT_METRIC) < (WARM_UP_FRAMES + 1) * case.streams
            and not load_future.done()
        ):
            time.sleep(0.5)
        row = _sample_gil_time(
            server, args.seconds, args.profile or Path(temporary_directory, "stacks")
        )
        load_future.result()
        report.add_rows([case.describe() | {"workers": args.workers} | row])
    return 0


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        with patch("siamfast_model.engine.create_runner", SimulatedDeviceRunner):
            raise SystemExit(cli.main())
    raise SystemExit(cli.run_script(main))
