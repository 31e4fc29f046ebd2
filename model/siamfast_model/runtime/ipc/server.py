"""Serves one runner to other processes. Steps that are pending together form one device call."""

import math
import selectors
import socket
import threading
import traceback
import weakref
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple, assert_never

import numpy as np

from siamfast_core.errors import Unavailable
from siamfast_core.shared_memory import create_memory_file
from siamfast_core.types import Pixels
from siamfast_model.modeling.architectures.fpn.frame_sizes import list_padded_sizes
from siamfast_model.runtime.frame_runner import FrameRunner, InputFrame
from siamfast_model.runtime.ipc import protocol
from siamfast_model.runtime.ipc.protocol import RunnerEndpoint, RunnerReply, RunnerRequest
from siamfast_model.runtime.ipc.transport import BlockingChannel
from siamfast_model.runtime.parallel import iterate_groups
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.runtime.template_pool import BLANK_SLOT, SCRATCH_SLOT, SlotLease, TemplatePool
from siamfast_model.runtime.tile_runner import TileRunner
from siamfast_model.structures.frames import ScaledImage

SHARED_MEMORY_BYTES = 2048 * 64**2 * 3
"""The size of each connection's buffer, which limits the pixels of one request."""


class _ClientState:
    """The device slots of one process. It reuses them, and they are freed when it disconnects."""

    def __init__(self) -> None:
        self.device_slots = np.array([BLANK_SLOT, SCRATCH_SLOT], np.int64)
        """Indexed by the client's slots."""
        self._leases: list[SlotLease] = []

    def grow_slots(self, pool: TemplatePool, capacity: int) -> None:
        self._leases.append(pool.allocate_slots(capacity - len(self.device_slots)))
        self.device_slots = np.concatenate([self.device_slots, self._leases[-1].slots])


class _Connection(NamedTuple):
    channel: BlockingChannel[RunnerRequest, RunnerReply]
    client: _ClientState
    shared_memory: Pixels

    def send_reply(self, reply: RunnerReply) -> None:
        with suppress(OSError):  # The client process has exited.
            self.channel.send_message(reply)


class RunnerServer:
    """Clients can be added, and can disconnect, at any time."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._selector = selectors.DefaultSelector()
        # While this pair is open, the threads keep running even with no client.
        self._stop_sender, stop_receiver = socket.socketpair()
        self._selector.register(stop_receiver, selectors.EVENT_READ)
        for end in (self._stop_sender, stop_receiver):
            weakref.finalize(self, end.close)
        self._receive_lock = threading.Lock()
        self._threads = [
            threading.Thread(target=self._serve_requests, name="device", daemon=True)
            for _ in range(runner.steps_in_flight)
        ]

    def add_client(self) -> RunnerEndpoint:
        """The caller closes the endpoint's descriptors after the client has inherited them."""
        runner, client, connections = self._runner, _ClientState(), []
        for _ in range(runner.steps_in_flight):
            memory = create_memory_file("siamfast-pixels", _get_shared_memory_bytes(runner))
            server_socket, client_socket = (end.detach() for end in socket.socketpair())
            channel = BlockingChannel[RunnerRequest, RunnerReply](server_socket, RunnerRequest)
            connection = _Connection(channel, client, protocol.map_shared_memory(memory))
            self._selector.register(server_socket, selectors.EVENT_READ, connection)
            connections.append(protocol.ConnectionDescriptors(client_socket, memory))
        return RunnerEndpoint(runner.config, runner.device, connections)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def join_threads(self, timeout_s: float) -> bool:
        """Let the threads exit after the last client, and wait up to `timeout_s` for each.

        Returns whether all have exited.
        """
        self._stop_sender.close()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(timeout_s)
        return not any(thread.is_alive() for thread in self._threads)

    def _serve_requests(self) -> None:
        while pending := self._receive_requests():
            steps, other_requests = [], []
            for connection, request in pending:
                if isinstance(request, protocol.StepRequest):
                    steps.append((connection, request))
                else:
                    other_requests.append((connection, request))
            if steps:
                for (connection, _), reply in zip(steps, self._execute_steps(steps), strict=True):
                    connection.send_reply(reply)
            for connection, other_request in other_requests:
                connection.send_reply(self._handle_request(connection.client, other_request))

    def _receive_requests(self) -> list[tuple[_Connection, RunnerRequest]]:
        """A connection has one request at a time, so no other thread reads it before the reply."""
        pending: list[tuple[_Connection, RunnerRequest]] = []
        with self._receive_lock:
            while not pending and self._selector.get_map():
                for key, _ in self._selector.select():
                    try:
                        if key.data is None:
                            raise EOFError
                        # A client that hangs within a message must not block the others.
                        if request := key.data.channel.try_receive_message():
                            pending.append((key.data, request))
                    except (EOFError, OSError):
                        self._selector.unregister(key.fd)
        return pending

    def _handle_request(
        self, client: _ClientState, request: protocol.ControlRequest
    ) -> RunnerReply:
        runner = self._runner
        try:
            match request:
                case protocol.ReadTemplates(slots):
                    return protocol.ArrayReply(runner.read_templates(client.device_slots[slots]))
                case protocol.WriteTemplates(slots, templates):
                    runner.write_templates(client.device_slots[slots], templates)
                case protocol.ResizeStorage(capacity):
                    client.grow_slots(runner.template_pool, capacity)
                case protocol.CheckDevice():
                    runner.check_device()
                case _:
                    assert_never(request)
        except Exception as error:
            return _create_error_reply(error)
        return protocol.EmptyReply()

    def _execute_steps(
        self, steps: list[tuple[_Connection, protocol.StepRequest]]
    ) -> list[RunnerReply]:
        runner = self._runner
        starts = [0, *accumulate(len(request.queries) for _, request in steps)]
        try:
            queries = np.concatenate([request.queries for _, request in steps])
            slots = np.concatenate(
                [
                    connection.client.device_slots[request.template_slots]
                    for connection, request in steps
                ]
            )
            if isinstance(runner, FrameRunner):
                predictions = runner.execute_frames(_collect_frames(steps), queries, slots)
            else:
                assert isinstance(runner, TileRunner)
                buffers = [connection.shared_memory for connection, _ in steps]
                predictions = runner.execute_tiles(
                    partial(_copy_tiles, buffers, starts), queries, slots
                )
            return [protocol.ArrayReply(rows) for rows in np.split(predictions, starts[1:-1])]
        except Exception as error:
            return [_create_error_reply(error)] * len(steps)


def _copy_tiles(buffers: list[Pixels], starts: list[int], rows: slice, out: Pixels) -> None:
    """Copy `rows` of the concatenated tiles. Those of `buffers[i]` begin at row `starts[i]`."""
    for index, start, end in iterate_groups(starts[1:], rows):
        tiles = protocol.view_as_tiles(buffers[index], out.shape[1])
        source = tiles[start - starts[index] : end - starts[index]]
        out[start - rows.start : end - rows.start] = source


def _collect_frames(steps: list[tuple[_Connection, protocol.StepRequest]]) -> list[InputFrame]:
    """Return views of the shared memory, with row indices into the concatenated requests."""
    frames, start = [], 0
    for connection, request in steps:
        assert isinstance(request, protocol.ExecuteFrames)
        images = protocol.view_as_frames(connection.shared_memory, request.sizes)
        for pixels, size, row_count in zip(images, request.sizes, request.row_counts, strict=True):
            frames.append(
                InputFrame(ScaledImage(pixels, size), size, np.arange(start, start + row_count))
            )
            start += row_count
    return frames


def _get_shared_memory_bytes(runner: ModelRunner) -> int:
    """A connection's buffer holds at least one frame of the largest size."""
    if not isinstance(runner, FrameRunner):
        return SHARED_MEMORY_BYTES
    largest_size = list_padded_sizes(runner.config.max_frame_pixels)[-1]
    return max(SHARED_MEMORY_BYTES, 3 * math.prod(largest_size))


def _create_error_reply(error: Exception) -> protocol.ErrorReply:
    if isinstance(error, MemoryError):
        return protocol.ErrorReply("out_of_memory", str(error))
    if isinstance(error, Unavailable):
        return protocol.ErrorReply("unavailable", str(error))
    details = "".join(traceback.format_exception(error))
    return protocol.ErrorReply("internal", f"in the device process: {details}")
