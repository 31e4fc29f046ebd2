"""Two replicas behind nginx are restarted in turn under 8 streams, by SIGTERM and then SIGKILL."""

import math
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import count, product

import numpy as np

from benchmarks.drills.common import DrillResult, generate_at_fixed_rate, wait_for_results
from benchmarks.drills.proxy import run_nginx
from siamfast_client import Client, TargetState, TrackResult
from siamfast_model import Engine, Tracker
from siamfast_testing.network import find_free_port
from siamfast_testing.panning_scene import SESSION_OPTIONS, PanningScene
from siamfast_testing.polling import wait_until
from siamfast_testing.server_process import ServerProcess

STREAM_COUNT = 8
FPS = 10
HOSTS = ("127.0.0.2", "127.0.0.3")
FRAMES_BETWEEN_EVENTS = 3


@dataclass
class Stream:
    scene: PanningScene
    send_times: list[float] = field(default_factory=list)
    results: list[TrackResult] = field(default_factory=list)
    latencies_s: list[float] = field(default_factory=list)
    session_ids: set[str] = field(default_factory=set)

    def track_scene(self, address: str, stop: threading.Event) -> None:
        with Client(address) as client, client.session(SESSION_OPTIONS) as session:
            for result in session.track_stream(
                generate_at_fixed_rate(self.scene.render_frame, FPS, stop, self.send_times)
            ):
                self.latencies_s.append(time.monotonic() - self.send_times[len(self.results)])
                self.results.append(replace(result, image=None))
                self.session_ids.add(session.id)

    def has_one_result_per_frame(self) -> bool:
        frame_ids = [result.frame_id for result in self.results if not result.error]
        return frame_ids == list(range(len(self.send_times)))

    def compute_difference_px(self, engine: Engine) -> float:
        """Return the largest box difference from an in-process run; inf if ids or states differ."""
        tracker, max_difference = Tracker(options=SESSION_OPTIONS, engine=engine), 0.0
        reference_results = tracker.track_stream(map(self.scene.render_frame, count()))
        for actual, expected in zip(self.results, reference_results, strict=False):
            if not (
                np.array_equal(actual.ids, expected.ids)
                and np.array_equal(actual.states, expected.states)
            ):
                return math.inf
            max_difference = max(
                max_difference, float(np.abs(actual.boxes - expected.boxes).max(initial=0))
            )
        return max_difference

    def has_lost_target(self) -> bool:
        return bool((self.results[-1].states == TargetState.LOST).any())


def run_drill(device: str) -> DrillResult:
    streams, stop = [Stream(PanningScene(seed)) for seed in range(STREAM_COUNT)], threading.Event()
    result_lists = [stream.results for stream in streams]
    drain_exit_codes, migrated_counts = [], {signal.SIGTERM: 0, signal.SIGKILL: 0}
    flags, port, lost_stream_count = ["--device", device], find_free_port(), 0
    with (
        ServerProcess(flags, address=f"{HOSTS[0]}:{port}") as first_replica,
        ServerProcess(flags, address=f"{HOSTS[1]}:{port}") as second_replica,
        run_nginx(HOSTS, port) as address,
        ThreadPoolExecutor(STREAM_COUNT) as executor,
    ):
        futures = [executor.submit(stream.track_scene, address, stop) for stream in streams]
        try:
            for stop_signal, replica in product(migrated_counts, (first_replica, second_replica)):
                wait_for_results(result_lists, futures, FRAMES_BETWEEN_EVENTS)
                wait_until(streams[0].has_lost_target, "a target to be lost")
                lost_stream_count += sum(map(Stream.has_lost_target, streams))
                migrated_counts[stop_signal] += int(replica.scrape_metric("siamfast_sessions"))
                replica.process.send_signal(stop_signal)
                exit_code = replica.process.wait(60)
                drain_exit_codes += [exit_code] if stop_signal == signal.SIGTERM else []
                wait_for_results(result_lists, futures, FRAMES_BETWEEN_EVENTS)
                replica.start()
        finally:
            stop.set()
        for future in futures:
            future.result()

    latencies_s = np.concatenate([stream.latencies_s for stream in streams])
    engine = Engine(device=device)
    max_difference_px = max(stream.compute_difference_px(engine) for stream in streams)
    return DrillResult(
        measurements={
            "frames": len(latencies_s),
            "sessions migrated by SIGTERM": migrated_counts[signal.SIGTERM],
            "sessions migrated by SIGKILL": migrated_counts[signal.SIGKILL],
            "streams with a lost target at a restart": f"{lost_stream_count} of {4 * STREAM_COUNT}",
            "median latency, ms": round(1000 * np.median(latencies_s)),
            "maximum latency, ms": round(1000 * latencies_s.max()),
            "difference from an in-process run, px": round(max_difference_px, 3),
        },
        checks={
            "one result per frame, in order": all(map(Stream.has_one_result_per_frame, streams)),
            "ids, states and boxes equal an in-process run": max_difference_px < 0.5,
            "every stream changed replica": all(len(stream.session_ids) > 2 for stream in streams),
            "maximum latency under 5 s": bool(latencies_s.max() < 5),
            "drained replicas exit with 0": drain_exit_codes == [0, 0],
        },
    )
