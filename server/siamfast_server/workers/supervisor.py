"""Keep one worker running: detect that it has exited or hangs, and start its replacement."""

import asyncio
import logging
import socket
import subprocess
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from siamfast_core.errors import Unavailable
from siamfast_server.workers import messages
from siamfast_server.workers.messages import MetricFamily
from siamfast_server.workers.proxy import WorkerProxy

log = logging.getLogger(__name__)
HEARTBEAT_INTERVAL_S = 0.25
UNRESPONSIVE_INTERVAL_COUNT = 2
"""After this many intervals with no heartbeat, new sessions go to other workers."""
REQUEST_TIMEOUT_S = 1.0
"""For metrics and eviction, which proceed without a worker that does not reply."""
RESTART_TIMEOUT_S = 60.0
_CUMULATIVE_TYPES = ("counter", "histogram")

type Process = subprocess.Popen[bytes]


class WorkerSupervisor:
    """Owns the current process and proxy of one worker index."""

    def __init__(
        self,
        spawn_process: Callable[[], tuple[Process, socket.socket]],
        handle_exit: Callable[[], None],
        evict_sessions: Callable[[], Awaitable[None]],
        timeout_s: float,
    ) -> None:
        """
        Args:
            spawn_process: Starts a worker, and returns it with the server's end of its channel.
            handle_exit: Releases the capacity that a failed worker held, after it has exited.
            evict_sessions: Evicts the detached sessions of all workers.
            timeout_s: The time without a heartbeat after which the worker is replaced.
        """
        self._spawn_process, self._handle_exit = spawn_process, handle_exit
        self._evict_sessions, self._timeout_s = evict_sessions, timeout_s
        self.proxy = WorkerProxy(evict_sessions)
        self.process: Process | None = None
        self.is_responsive = False
        """Whether the worker has started, and has no overdue heartbeat."""
        self._is_started = asyncio.Event()
        self._is_stopping = False
        self._latest_metrics: list[MetricFamily] = []
        self._retired_samples = defaultdict[tuple[str, tuple[tuple[str, str], ...]], float](float)

    async def spawn_worker(self) -> None:
        self.process, channel_socket = self._spawn_process()
        await self.proxy.channel.connect(channel_socket)

    async def start_worker(self) -> None:
        """Raises Unavailable if the worker exits before it is ready."""
        await self.proxy.channel.send_request(messages.StartWorker)
        self.is_responsive = True
        self._is_started.set()

    async def supervise_worker(self) -> str:
        """Replace the worker whenever it fails. Returns the reason for a failure that is fatal."""
        await self._is_started.wait()
        while True:
            reason = await self._wait_for_failure()
            self.is_responsive = False
            if self.proxy.failure:
                return self.proxy.failure  # The device has failed, which a new worker cannot fix.
            try:
                async with asyncio.timeout(RESTART_TIMEOUT_S):
                    await self._replace_worker(reason)
            except (OSError, Unavailable) as error:
                if not self._is_stopping:
                    return f"a worker could not be replaced: {error!r}"
            if self._is_stopping:
                await asyncio.Future()  # The server's shutdown cancels this task.

    async def try_request(
        self, request_type: type[messages.ControlRequest]
    ) -> messages.ControlReply | None:
        """Return the worker's reply, or None if it gives none within REQUEST_TIMEOUT_S."""
        with suppress(TimeoutError, Unavailable):
            async with asyncio.timeout(REQUEST_TIMEOUT_S):
                return await self.proxy.channel.send_request(request_type)
        return None

    async def collect_metrics(self) -> list[MetricFamily]:
        """Include the last counts of replaced workers, so that no summed counter decreases."""
        if reply := await self.try_request(messages.CollectMetrics):
            self._latest_metrics = reply.metrics
        samples = [
            (name, dict(labels), value) for (name, labels), value in self._retired_samples.items()
        ]
        return [*self._latest_metrics, MetricFamily("retired", "", "untyped", samples)]

    def drain(self) -> None:
        self._is_stopping = True
        self.proxy.channel.send_message(messages.Drain())

    async def close(self) -> None:
        self._is_stopping = True
        await self._kill_worker()

    async def _wait_for_failure(self) -> str:
        channel = self.proxy.channel
        while not channel.closed.is_set():
            heartbeat = asyncio.create_task(channel.send_request(messages.Heartbeat))
            # Intervals are counted, not seconds, so a pause of the server is not a worker's fault.
            missed_count = 0
            try:
                while not (await asyncio.wait([heartbeat], timeout=HEARTBEAT_INTERVAL_S))[0]:
                    missed_count += 1
                    self.is_responsive = missed_count < UNRESPONSIVE_INTERVAL_COUNT
                    if missed_count * HEARTBEAT_INTERVAL_S >= self._timeout_s:
                        return f"no heartbeat for {self._timeout_s:g} s (--worker-timeout-s)"
            finally:
                heartbeat.cancel()
            if not heartbeat.exception():
                self.is_responsive = True
                with suppress(TimeoutError):
                    await asyncio.wait_for(channel.closed.wait(), HEARTBEAT_INTERVAL_S)
        return "the process has exited"

    async def _replace_worker(self, reason: str) -> None:
        exit_code = await self._kill_worker()
        # The capacity is released first, because the calls' clients resume at once.
        self._handle_exit()
        self.proxy.abort_calls()
        if self._is_stopping:
            return
        log.error("replacing a worker", extra={"reason": reason, "exit_code": exit_code})
        self._retire_metrics()
        self.proxy = WorkerProxy(self._evict_sessions)
        await self.spawn_worker()
        await self.start_worker()

    async def _kill_worker(self) -> int | None:
        self.proxy.channel.close()
        if not self.process:
            return None
        self.process.kill()
        return await asyncio.to_thread(self.process.wait)

    def _retire_metrics(self) -> None:
        for family in self._latest_metrics:
            if family.type in _CUMULATIVE_TYPES:
                for name, labels, value in family.samples:
                    self._retired_samples[name, tuple(labels.items())] += value
        self._latest_metrics = []
