"""Runners whose device belongs to another process."""

import math
import queue
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from siamfast_core.errors import Unavailable
from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.frame_runner import FrameRunner, InputFrame
from siamfast_model.runtime.ipc import protocol
from siamfast_model.runtime.ipc.protocol import RunnerEndpoint, RunnerReply, RunnerRequest
from siamfast_model.runtime.ipc.transport import BlockingChannel
from siamfast_model.runtime.parallel import split_rows
from siamfast_model.runtime.runner import ModelRunner, Templates
from siamfast_model.runtime.tile_runner import CropFunction, TileRunner

_ERROR_TYPES = {"out_of_memory": MemoryError, "unavailable": Unavailable, "internal": RuntimeError}


class _Connection:
    def __init__(self, descriptors: protocol.ConnectionDescriptors) -> None:
        self._channel = BlockingChannel[RunnerReply, RunnerRequest](descriptors.socket, RunnerReply)
        self.shared_memory = protocol.map_shared_memory(descriptors.shared_memory)

    def send_request(self, request: RunnerRequest) -> RunnerReply:
        """Wait for the reply, and raise an `ErrorReply` as an exception."""
        self._channel.send_message(request)
        if isinstance(reply := self._channel.receive_message(), protocol.ErrorReply):
            raise _ERROR_TYPES[reply.kind](reply.details)
        return reply

    def request_array(self, request: RunnerRequest) -> np.ndarray:
        reply = self.send_request(request)
        assert isinstance(reply, protocol.ArrayReply)
        return reply.array


class RemoteRunner(ModelRunner):
    """Forwards all but `execute`. The server maps this pool's slots to those of the device."""

    def __init__(self, endpoint: RunnerEndpoint) -> None:
        super().__init__(endpoint.config, endpoint.device)
        self.steps_in_flight = len(endpoint.connections)
        self._idle_connections = queue.SimpleQueue[_Connection]()
        for descriptors in endpoint.connections:
            self._idle_connections.put(_Connection(descriptors))

    def read_templates(self, slots: Ids) -> Templates:
        with self._acquire_connection() as connection:
            return connection.request_array(protocol.ReadTemplates(slots))

    def write_templates(self, slots: Ids, templates: Templates) -> None:
        self._send_request(protocol.WriteTemplates(slots, templates))

    def warm_up(self, target_count: int) -> None:
        """The server's process warms up the device."""

    def check_device(self) -> None:
        self._send_request(protocol.CheckDevice())

    def _resize_storage(self, capacity: int) -> None:
        self._send_request(protocol.ResizeStorage(capacity))

    def _send_request(self, request: RunnerRequest) -> None:
        with self._acquire_connection() as connection:
            connection.send_request(request)

    @contextmanager
    def _acquire_connection(self) -> Iterator[_Connection]:
        connection = self._idle_connections.get()
        try:
            yield connection
        finally:
            self._idle_connections.put(connection)


class RemoteTileRunner(RemoteRunner, TileRunner):
    """Crops tiles directly into shared memory."""

    def execute_tiles(self, crop: CropFunction, queries: Floats, template_slots: Ids) -> Floats:
        predictions = []
        with self._acquire_connection() as connection:
            tiles = protocol.view_as_tiles(connection.shared_memory, self.config.tile_size)
            for rows in split_rows(len(queries), math.ceil(len(queries) / len(tiles))):
                self._crop_in_parallel(crop, rows, tiles)
                request = protocol.ExecuteTiles(queries[rows], template_slots[rows])
                predictions.append(connection.request_array(request))
        return np.concatenate(predictions)


class RemoteFrameRunner(RemoteRunner, FrameRunner):
    """Converts and resizes frames into shared memory. The device process pads them."""

    def execute_frames(
        self, frames: Sequence[InputFrame], queries: Floats, template_slots: Ids
    ) -> Floats:
        predictions = np.empty((len(queries), PREDICTION_SIZE), np.float32)
        with self._acquire_connection() as connection:
            for batch in _split_frames(frames, len(connection.shared_memory)):
                sizes = [frame.size for frame in batch]
                buffers = protocol.view_as_frames(connection.shared_memory, sizes)
                self._write_frames(batch, buffers)
                rows = np.concatenate([frame.rows for frame in batch])
                row_counts = [len(frame.rows) for frame in batch]
                predictions[rows] = connection.request_array(
                    protocol.ExecuteFrames(sizes, row_counts, queries[rows], template_slots[rows])
                )
        return predictions


def _split_frames(frames: Sequence[InputFrame], max_bytes: int) -> Iterator[list[InputFrame]]:
    """Yield batches of at most `max_bytes` of pixels, with frames of one size adjacent."""
    batch: list[InputFrame] = []
    batch_bytes = 0
    for frame in sorted(frames, key=lambda frame: frame.size):
        frame_bytes = 3 * math.prod(frame.size)
        if batch_bytes + frame_bytes > max_bytes:
            yield batch
            batch, batch_bytes = [], 0
        batch.append(frame)
        batch_bytes += frame_bytes
    yield batch
