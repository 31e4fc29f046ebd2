"""Start the workers, and send each call to the one that holds its session."""

import asyncio
import mmap
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from prometheus_client import Metric

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.shared_memory import create_memory_file
from siamfast_model import Engine
from siamfast_model.runtime.ipc.server import RunnerServer
from siamfast_server.api.calls import Call, deserialize_message
from siamfast_server.config import ServerConfig
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.counters import SharedCounters
from siamfast_server.scheduling.engine_executor import EngineExecutor
from siamfast_server.sessions.store import SessionKey
from siamfast_server.workers import messages
from siamfast_server.workers.proxy import WorkerProxy
from siamfast_server.workers.supervisor import WorkerSupervisor
from siamfast_server.workers.worker import WorkerSetup

_REQUEST_TYPES: dict[str, Any] = {
    "InitTargets": pb.InitTargetsRequest,
    "Track": pb.TrackRequest,
    "CloseSession": pb.CloseSessionRequest,
}
_METRICS_TIMEOUT_S = 10
_DEVICE_JOIN_TIMEOUT_S = 0.5


def _parse_session_key(call: Call, first_request: bytes | None) -> SessionKey:
    request = deserialize_message(_REQUEST_TYPES[call.method], first_request)
    new_session = getattr(request, "new_session", pb.NewSession())
    return call.owner, request.session_id or new_session.session_id


class WorkerPool:
    """A `Backend`. This process owns the gRPC server and the device."""

    def __init__(
        self,
        config: ServerConfig,
        engine: Engine,
        info: pb.ServerInfo,
        budget: MemoryBudget,
        metrics: Metrics,
    ) -> None:
        self._config = config
        self._engine, self._info, self._budget = engine, info, budget
        self._loop = asyncio.get_running_loop()
        self._executor = EngineExecutor(engine, metrics)
        self._runner_server = RunnerServer(engine.runner)
        self._supervisors = [
            WorkerSupervisor(
                partial(self._spawn_worker, worker_index),
                partial(self._handle_worker_exit, worker_index),
                self._evict_sessions,
                config.worker_timeout_s,
            )
            for worker_index in range(budget.limits.worker_count)
        ]
        counters_bytes = SharedCounters.BYTES_PER_PROCESS * len(self._supervisors)
        self._counters_descriptor = create_memory_file("siamfast-counters", counters_bytes)
        weakref.finalize(self, os.close, self._counters_descriptor)
        budget.counters = SharedCounters(mmap.mmap(self._counters_descriptor, 0))
        self._failure_counter = metrics.worker_failures
        self._is_running = False

    async def start(self) -> None:
        for supervisor in self._supervisors:
            await supervisor.spawn_worker()
        warm_up = partial(self._engine.warm_up, self._budget.limits.max_total_targets)
        await self._executor.submit_call(warm_up)
        self._runner_server.start()
        await asyncio.gather(*(supervisor.start_worker() for supervisor in self._supervisors))
        self._is_running = True

    async def handle_call(self, call: Call) -> None:
        first_request = await call.read_request(is_flushed=self._select_proxy().channel.drained)
        key = _parse_session_key(call, first_request)
        proxies = (supervisor.proxy for supervisor in self._supervisors)
        owners = (proxy for proxy in proxies if key[1] and proxy.has_session(key))
        proxy = next(owners, None) or self._select_proxy()
        await proxy.forward_call(proxy.open_call(key, call, first_request), call)

    async def wait_for_failure(self) -> str:
        """Replace workers that fail, until the device fails or a replacement does not start."""
        tasks = [
            asyncio.create_task(supervisor.supervise_worker()) for supervisor in self._supervisors
        ]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        return done.pop().result()

    def collect_worker_metrics(self) -> list[Iterable[Metric]]:
        async def collect_all() -> list[list[messages.MetricFamily]]:
            return await asyncio.gather(
                *(supervisor.collect_metrics() for supervisor in self._supervisors)
            )

        if not self._is_running:
            return []
        future = asyncio.run_coroutine_threadsafe(collect_all(), self._loop)
        return [
            [family.to_metric() for family in families]
            for families in future.result(_METRICS_TIMEOUT_S)
        ]

    def drain(self) -> None:
        for supervisor in self._supervisors:
            supervisor.drain()

    async def close(self) -> bool:
        self._is_running = False
        self._executor.close()
        await asyncio.gather(*(supervisor.close() for supervisor in self._supervisors))
        return await asyncio.to_thread(self._runner_server.join_threads, _DEVICE_JOIN_TIMEOUT_S)

    def _select_proxy(self) -> WorkerProxy:
        """Return the least loaded worker, preferring those that respond and have no backlog."""

        def get_rank(supervisor: WorkerSupervisor) -> tuple[bool, bool, int]:
            proxy = supervisor.proxy
            return not supervisor.is_responsive, not proxy.channel.drained.is_set(), proxy.load

        return min(self._supervisors, key=get_rank).proxy

    async def _evict_sessions(self) -> None:
        request_type = messages.EvictDetachedSessions
        await asyncio.gather(
            *(supervisor.try_request(request_type) for supervisor in self._supervisors)
        )

    def _handle_worker_exit(self, worker_index: int) -> None:
        self._budget.counters.reset_process(worker_index)
        self._failure_counter.inc()

    def _spawn_worker(self, worker_index: int) -> tuple[subprocess.Popen[bytes], socket.socket]:
        """Start a new interpreter, since neither CUDA nor gRPC is fork-safe."""
        engine, endpoint = self._engine, self._runner_server.add_client()
        server_socket, worker_socket = socket.socketpair()
        setup = WorkerSetup(
            worker_index,
            self._config,
            self._budget.limits,
            self._info.SerializeToString(),
            engine.info,
            engine.settings,
            endpoint,
            worker_socket.fileno(),
            self._counters_descriptor,
        )
        thread_count = max(engine.runner.executor.thread_count // len(self._supervisors), 1)
        with worker_socket, open(create_memory_file("siamfast-setup"), "w+b") as stdin:
            pickle.dump(setup, stdin)
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__],
                stdin=stdin,
                pass_fds=[*endpoint.descriptors, worker_socket.fileno(), self._counters_descriptor],
                env={**os.environ, "OMP_NUM_THREADS": str(thread_count)},
                process_group=0,
            )
        for descriptor in endpoint.descriptors:
            os.close(descriptor)
        return process, server_socket
