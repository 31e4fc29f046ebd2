"""Time functions in interleaved rounds, so that drift in machine speed affects all equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tqdm import trange

CALLS_PER_ROUND = 10
IDLE_INTERVAL_S = 0.1


class Timing(NamedTuple):
    median_ms: float
    mean_ms: float


def time_interleaved(
    functions: Mapping[str, Callable[[], object]], round_count: int
) -> dict[str, Timing]:
    durations_ms: dict[str, list[float]] = {name: [] for name in functions}
    for _ in trange(round_count, leave=False, unit="round", disable=None):
        for name, function in functions.items():
            # Not timed: the previous function's threads stop spinning, and a call warms the caches.
            time.sleep(IDLE_INTERVAL_S)
            function()
            for _ in range(CALLS_PER_ROUND):
                start_time = time.perf_counter()
                function()
                durations_ms[name].append(1000 * (time.perf_counter() - start_time))
    return {
        name: Timing(statistics.median(ms), statistics.mean(ms))
        for name, ms in durations_ms.items()
    }
