"""A worker process: a shard that gets its calls from the server and uses the server's device."""

import asyncio
import logging
import mmap
import os
import pickle
import signal
import socket
import sys
from functools import partial
from typing import NamedTuple, assert_never

import cv2

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import SiamFastError
from siamfast_model import Engine
from siamfast_model.engine import ModelInfo
from siamfast_model.runtime.factory import create_remote_runner
from siamfast_model.runtime.ipc.protocol import RunnerEndpoint
from siamfast_model.runtime.memory import configure_malloc
from siamfast_model.settings import TrackingSettings
from siamfast_server.config import ServerConfig
from siamfast_server.errors import InternalError, get_status_code
from siamfast_server.observability.logs import configure_logging
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget, ResourceLimits
from siamfast_server.resources.counters import SharedCounters
from siamfast_server.sessions.session import Session
from siamfast_server.shard import Shard
from siamfast_server.workers import messages
from siamfast_server.workers.channel import IpcChannel
from siamfast_server.workers.messages import MetricFamily, ServerMessage, WorkerMessage

log = logging.getLogger(__name__)
_Channel = IpcChannel[ServerMessage, WorkerMessage]


class WorkerSetup(NamedTuple):
    """The start-up parameters, which a worker unpickles from its standard input."""

    worker_index: int
    config: ServerConfig
    limits: ResourceLimits
    server_info: bytes
    model_info: ModelInfo
    settings: TrackingSettings
    runner_endpoint: RunnerEndpoint
    channel_descriptor: int
    counters_descriptor: int


class _RemoteCall:
    """A `Call` whose gRPC stream is in the server process."""

    def __init__(self, channel: _Channel, message: messages.OpenCall) -> None:
        self.method, self.owner = message.method, message.owner
        self.requests = asyncio.Queue[bytes | None]()
        self.requests.put_nowait(message.first_request)
        self._channel, self._call_id = channel, message.call_id

    async def read_request(
        self, is_large: bool = True, is_flushed: asyncio.Event | None = None
    ) -> bytes | None:
        if self.requests.empty():
            self._channel.send_message(messages.ReadRequest(self._call_id, is_large))
        return await self.requests.get()

    async def write_response(self, message: bytes) -> None:
        self._channel.send_message(messages.WriteResponse(self._call_id, message))


class Worker:
    """Handles the server's messages, and implements `StoreCoordinator` for its shard."""

    def __init__(self, setup: WorkerSetup) -> None:
        runner = create_remote_runner(setup.runner_endpoint)
        engine = Engine.from_runner(runner, setup.model_info, setup.settings)
        cv2.setNumThreads(runner.executor.thread_count)
        budget = MemoryBudget(setup.config, setup.limits)
        budget.counters = SharedCounters(
            mmap.mmap(setup.counters_descriptor, 0), setup.worker_index
        )
        self._metrics, self._channel = Metrics(), _Channel(ServerMessage, self._handle_message)
        info = pb.ServerInfo.FromString(setup.server_info)
        self._shard = Shard(setup.config, engine, info, budget, self._metrics, coordinator=self)
        self._calls: dict[int, tuple[_RemoteCall, asyncio.Task[None]]] = {}

    async def serve_calls(self, channel_socket: socket.socket) -> None:
        """Serve until the channel closes, then exit the process."""
        await self._channel.connect(channel_socket)
        watchdog = asyncio.create_task(self._shard.wait_for_failure())
        watchdog.add_done_callback(
            lambda task: self._channel.send_message(messages.WorkerFailed(task.result()))
        )
        await self._channel.closed.wait()
        os._exit(0)  # A normal exit would join an engine thread that waits for the server.

    def report_session_change(self, session: Session) -> None:
        key = session.owner, session.id
        if session.is_closed:
            self._channel.send_message(messages.SessionClosed(key))
        else:
            self._channel.send_message(messages.SessionOpened(key, session.ends_with_stream))

    async def evict_detached_sessions(self) -> None:
        await self._channel.send_request(messages.RequestEviction)

    def _handle_message(self, message: ServerMessage) -> None:
        match message:
            case messages.DeliverRequest(call_id, request):
                if call_id in self._calls:
                    self._calls[call_id][0].requests.put_nowait(request)
            case messages.OpenCall():
                call = _RemoteCall(self._channel, message)
                task = asyncio.create_task(self._shard.handle_call(call))
                task.add_done_callback(partial(self._end_call, message.call_id))
                self._calls[message.call_id] = call, task
            case messages.CancelCall(call_id):
                if call_id in self._calls:
                    self._calls[call_id][1].cancel()
            case messages.StartWorker():
                self._channel.reply_when_done(message, self._shard.start())
            case messages.Heartbeat(request_id):
                self._channel.send_message(messages.ControlReply(request_id, []))
            case messages.CollectMetrics():
                self._channel.reply_when_done(message, self._collect_metrics())
            case messages.EvictDetachedSessions():
                self._channel.reply_when_done(message, self._evict_local_sessions())
            case messages.Drain():
                self._shard.drain()
            case _:
                assert_never(message)

    async def _collect_metrics(self) -> list[MetricFamily]:
        return [MetricFamily.from_metric(metric) for metric in self._metrics.registry.collect()]

    async def _evict_local_sessions(self) -> None:
        self._shard.store.evict_detached_sessions()

    def _end_call(self, call_id: int, task: asyncio.Task[None]) -> None:
        del self._calls[call_id]
        error, call_error = None if task.cancelled() else task.exception(), None
        if error and not isinstance(error, SiamFastError):
            log.error("a call failed", exc_info=error)
            error = InternalError()
        if isinstance(error, SiamFastError):
            call_error = messages.CallError(get_status_code(error).name, str(error))
        self._channel.send_message(messages.CallEnded(call_id, call_error))


def main() -> None:
    # A supervisor may signal every process. The server drains first, and then ends its workers.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, signal.SIG_IGN)
    setup: WorkerSetup = pickle.load(sys.stdin.buffer)
    configure_logging(setup.config.log_level)
    configure_malloc()

    async def run_worker() -> None:
        await Worker(setup).serve_calls(socket.socket(fileno=setup.channel_descriptor))

    asyncio.run(run_worker())
