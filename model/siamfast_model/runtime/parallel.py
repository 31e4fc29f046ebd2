"""The host's thread count, and the partitioning of rows between threads and device calls."""

import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import cv2

_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def get_thread_count() -> int:
    """Return `OMP_NUM_THREADS` or else the physical core count, capped at the usable CPUs."""
    # OpenCV's count is the minimum of the affinity mask, the cpuset and the cgroup v1 or v2 quota.
    cpu_count = cv2.getNumberOfCPUs()
    # OpenMP permits a list with one count per nesting level.
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        return min(int(requested), cpu_count)
    return min(_count_physical_cores() or cpu_count, cpu_count)


def _count_physical_cores() -> int | None:
    """Count the cores in the affinity mask. Returns None if the topology is unavailable."""
    try:
        cpus = os.sched_getaffinity(0)
        paths = [_CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list" for cpu in cpus]
        return len({path.read_text() for path in paths})
    except (AttributeError, OSError):
        return None


class ParallelExecutor:
    """Runs functions that release the GIL on the calling thread and on a shared thread pool."""

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self._pool = ThreadPoolExecutor(max(thread_count - 1, 1), "siamfast")

    def run_all[T](self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call `function` on every item. No call is still running when this returns or raises."""
        if len(items) < 2:
            for item in items:
                function(item)
            return
        pending, lock = deque(items), threading.Lock()

        def process_pending() -> None:
            while True:
                with lock:
                    if not pending:
                        return
                    item = pending.popleft()
                function(item)

        task_count = min(self.thread_count, len(items)) - 1
        futures = [self._pool.submit(process_pending) for _ in range(task_count)]
        try:
            process_pending()
        finally:
            wait(started := [future for future in futures if not future.cancel()])
        for future in started:
            future.result()


def split_rows(row_count: int, max_slice_count: int) -> list[slice]:
    """Partition `row_count` rows into at most `max_slice_count` slices of nearly equal length."""
    count = min(max_slice_count, row_count)
    return [slice(row_count * i // count, row_count * (i + 1) // count) for i in range(count)]


def iterate_groups(group_ends: list[int], rows: slice) -> Iterator[tuple[int, int, int]]:
    """Yield the index, start and end of each intersection of `rows` with consecutive groups."""
    start = rows.start
    while start < rows.stop:
        group_index = bisect_right(group_ends, start)
        end = min(group_ends[group_index], rows.stop)
        yield group_index, start, end
        start = end
