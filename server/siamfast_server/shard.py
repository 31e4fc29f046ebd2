"""Assemble the sessions of one process with their pipeline and service."""

import asyncio
import time
from collections.abc import Callable, Iterable
from functools import partial

from prometheus_client import Metric

from siamfast.v1 import tracker_pb2 as pb
from siamfast_model import Engine
from siamfast_server.api.calls import Call
from siamfast_server.api.service import TrackerService
from siamfast_server.config import ServerConfig
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.scheduling.engine_executor import EngineExecutor
from siamfast_server.scheduling.pipeline import RequestPipeline
from siamfast_server.sessions.store import SessionStore, StoreCoordinator

_POLL_INTERVAL_S = 0.25


class Shard:
    """A `Backend`. Create it on the event loop that it will run on."""

    def __init__(
        self,
        config: ServerConfig,
        engine: Engine,
        info: pb.ServerInfo,
        budget: MemoryBudget,
        metrics: Metrics,
        clock: Callable[[], float] = time.monotonic,
        coordinator: StoreCoordinator | None = None,
    ) -> None:
        self._config, self._limits = config, budget.limits
        self._executor = executor = EngineExecutor(engine, metrics, budget.limits.worker_count)
        self._pipeline = pipeline = RequestPipeline(executor, config, budget, metrics)
        self.store = SessionStore(config, budget, pipeline.cancel_requests, clock, coordinator)
        self._service = TrackerService(info, self.store, pipeline, executor, config, budget)

    async def start(self) -> None:
        warm_up = partial(self._executor.engine.warm_up, self._limits.max_total_targets)
        await self._executor.submit_call(warm_up)
        self._service.is_warmed_up = True

    async def handle_call(self, call: Call) -> None:
        await self._service.handle_call(call)

    async def wait_for_failure(self) -> str:
        """Close expired sessions until the device fails or hangs."""
        while self._executor.failure is None:
            is_timed_out = self._executor.get_longest_call_s() > self._config.step_timeout_s
            if self._service.is_warmed_up and is_timed_out:
                return f"a model step has exceeded {self._config.describe_limit('step_timeout_s')}"
            self.store.close_expired_sessions()
            await asyncio.sleep(_POLL_INTERVAL_S)
        return self._executor.failure

    def collect_worker_metrics(self) -> list[Iterable[Metric]]:
        return []

    def drain(self) -> None:
        self._service.drain()

    async def close(self) -> bool:
        self._pipeline.close()
        self._executor.close()
        return not self._executor.get_longest_call_s()
