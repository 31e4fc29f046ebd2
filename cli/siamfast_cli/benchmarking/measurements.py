"""Latency percentiles and peak memory."""

import threading
from collections.abc import Callable
from typing import Self

import numpy as np
import psutil

from siamfast_cli.report import Row

MEGABYTE = 1e6
_SAMPLE_INTERVAL_S = 0.02


def compute_latency_percentiles(latencies_s: list[float]) -> Row:
    p50, p99 = (
        (1000 * np.percentile(latencies_s, [50, 99])).tolist() if latencies_s else (None, None)
    )
    return {"p50_ms": p50, "p99_ms": p99}


def create_memory_reader(pid: int | None = None) -> Callable[[], int]:
    """Return a reader of the RSS of a process and its workers. Shared pages count once."""
    process = psutil.Process(pid)
    workers = process.children() if pid else []

    def read_resident_bytes() -> int:
        worker_usages = [worker.memory_info() for worker in workers]
        return process.memory_info().rss + sum(usage.rss - usage.shared for usage in worker_usages)

    return read_resident_bytes


class PeakMemorySampler:
    """Samples the resident memory of a process, by default this one, during a `with` block."""

    def __init__(self, pid: int | None = None) -> None:
        self.peak_bytes = 0
        self._read_resident_bytes = create_memory_reader(pid)
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample_memory)

    def __enter__(self) -> Self:
        self.peak_bytes = self._read_resident_bytes()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _sample_memory(self) -> None:
        while not self._done.wait(_SAMPLE_INTERVAL_S):
            self.peak_bytes = max(self.peak_bytes, self._read_resident_bytes())
