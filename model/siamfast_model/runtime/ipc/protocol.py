"""The messages between a remote runner and a `RunnerServer`. Each request gets one reply.

Slots in requests are indices into the client's own template pool.
"""

import mmap
from collections.abc import Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from siamfast_core.devices import Device
from siamfast_core.types import Pixels
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.runtime.ipc.transport import Message


class ConnectionDescriptors(NamedTuple):
    socket: int
    shared_memory: int


class RunnerEndpoint(NamedTuple):
    """The parameters of a remote runner. Its process must inherit `descriptors`."""

    config: ArchitectureConfig
    device: Device
    connections: list[ConnectionDescriptors]
    """One per step in flight."""

    @property
    def descriptors(self) -> list[int]:
        return [descriptor for connection in self.connections for descriptor in connection]


def map_shared_memory(descriptor: int) -> Pixels:
    """Map a connection's shared memory as a flat byte array."""
    return np.frombuffer(mmap.mmap(descriptor, 0), np.uint8)


def view_as_tiles(shared_memory: Pixels, tile_size: int) -> Pixels:
    """Return an (N, S, S, 3) view with as many tiles as fit."""
    tile_count = len(shared_memory) // (3 * tile_size**2)
    return shared_memory[: tile_count * 3 * tile_size**2].reshape(-1, tile_size, tile_size, 3)


def view_as_frames(shared_memory: Pixels, sizes: Sequence[tuple[int, int]]) -> list[Pixels]:
    """Return consecutive (H, W, 3) views, one for each width and height in `sizes`."""
    ends = accumulate(3 * width * height for width, height in sizes)
    return [
        shared_memory[end - 3 * width * height : end].reshape(height, width, 3)
        for end, (width, height) in zip(ends, sizes, strict=True)
    ]


class ExecuteTiles(Message, frozen=True):
    """The tiles are at the start of the connection's shared memory. Returns the predictions."""

    queries: np.ndarray
    template_slots: np.ndarray


class ExecuteFrames(Message, frozen=True):
    """The frames are in the shared memory, as in `view_as_frames`. Returns the predictions."""

    sizes: list[tuple[int, int]]
    row_counts: list[int]
    """The number of regions in each frame. The rows below are in the order of the frames."""
    queries: np.ndarray
    template_slots: np.ndarray


class ReadTemplates(Message, frozen=True):
    """Returns the templates."""

    slots: np.ndarray


class WriteTemplates(Message, frozen=True):
    slots: np.ndarray
    templates: np.ndarray


class ResizeStorage(Message, frozen=True):
    capacity: int


class CheckDevice(Message, frozen=True):
    pass


class ArrayReply(Message, frozen=True):
    array: np.ndarray


class EmptyReply(Message, frozen=True):
    pass


class ErrorReply(Message, frozen=True):
    kind: Literal["out_of_memory", "unavailable", "internal"]
    details: str


ControlRequest = ReadTemplates | WriteTemplates | ResizeStorage | CheckDevice
StepRequest = ExecuteTiles | ExecuteFrames
RunnerRequest = StepRequest | ControlRequest
RunnerReply = ArrayReply | EmptyReply | ErrorReply
