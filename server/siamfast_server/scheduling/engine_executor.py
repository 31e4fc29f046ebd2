"""The threads that call the engine, and the handling of device errors."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from siamfast_core.errors import SiamFastError, Unavailable
from siamfast_model import Engine, Job, Outcome
from siamfast_server.errors import InternalError, OutOfMemory
from siamfast_server.observability.metrics import Metrics

log = logging.getLogger(__name__)


class EngineExecutor:
    def __init__(self, engine: Engine, metrics: Metrics, worker_count: int = 1) -> None:
        self.engine = engine
        self.thread_count = engine.runner.steps_in_flight
        self.failure: str | None = None
        """The reason, once the device is unusable."""
        self._metrics = metrics
        self._busy_time_weight = 1 / (self.thread_count * worker_count)
        self._executor = ThreadPoolExecutor(self.thread_count, "engine")
        self._start_times: dict[int, float] = {}
        """By the id of each thread that is in a call."""

    def submit_call[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run `function` on an engine thread. Any exception becomes a `SiamFastError`."""
        return asyncio.get_running_loop().run_in_executor(self._executor, self._time_call, function)

    def submit_step(self, jobs: list[Job]) -> asyncio.Future[list[Outcome | SiamFastError]]:
        return self.submit_call(lambda: self._run_step(jobs))

    def get_longest_call_s(self) -> float:
        """Return the age of the oldest running call, or 0 if none is running."""
        start_times = list(self._start_times.values())
        return time.monotonic() - min(start_times) if start_times else 0.0

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    def _time_call[T](self, function: Callable[[], T]) -> T:
        self._start_times[threading.get_ident()] = time.monotonic()
        try:
            return self._convert_errors(function)
        finally:
            busy_s = time.monotonic() - self._start_times.pop(threading.get_ident())
            self._metrics.busy_seconds.inc(busy_s * self._busy_time_weight)

    def _run_step(self, jobs: list[Job]) -> list[Outcome | SiamFastError]:
        """A failed batch is retried job by job, so that only the failing jobs get errors."""
        try:
            return self._convert_errors(lambda: self.engine.step(jobs))
        except SiamFastError as error:
            if len(jobs) == 1 or self.failure:
                return [error] * len(jobs)
        return [outcome for job in jobs for outcome in self._run_step([job])]

    def _convert_errors[T](self, function: Callable[[], T]) -> T:
        error: SiamFastError
        try:
            return function()
        except SiamFastError:
            raise
        except MemoryError:
            log.warning("the device is out of memory")
            error = OutOfMemory()
        except Exception:
            log.exception("the engine failed")
            error = InternalError()
        # Outside the except clauses, whose tracebacks reference the failed step's tensors.
        self._metrics.engine_faults.inc()
        try:
            self.engine.check_device()
        except Unavailable as device_error:
            self.failure = str(device_error)
        raise error
