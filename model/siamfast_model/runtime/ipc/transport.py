"""Typed messages between processes: length-prefixed MessagePack on a stream socket.

A message is a msgspec struct. Its fields may be annotated as `np.ndarray`.
"""

import asyncio
import socket
import struct
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, cast

import msgspec
import numpy as np

_LENGTH_PREFIX = struct.Struct("<Q")
_RECEIVE_BUFFER_BYTES = 2**18
_SEND_BUFFER_BYTES = 4 * 2**20


class Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    """The base class of messages. The class name is the tag that selects a union's member."""


def _encode_array(value: object) -> object:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot encode a value of type {type(value).__name__}")
    return value.dtype.str, value.shape, value.tobytes()


def _decode_array(_: type, fields: Any) -> np.ndarray:
    dtype, shape, data = fields
    return np.frombuffer(bytearray(data), dtype).reshape(shape)


_ENCODER = msgspec.msgpack.Encoder(enc_hook=_encode_array)


def append_message(buffer: bytearray, message: Message) -> None:
    """Append the length prefix and the encoding of `message` to `buffer`."""
    payload = _ENCODER.encode(message)
    buffer += _LENGTH_PREFIX.pack(len(payload))
    buffer += payload


class MessageDecoder[Incoming]:
    """Splits a byte stream into messages of `message_type`, a message class or a union of them."""

    def __init__(self, message_type: object) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=_decode_array)
        self._buffer = bytearray()

    def decode_messages(self, data: bytes | memoryview) -> Iterator[Incoming]:
        """Yield the messages that `data` completes. Raises msgspec.DecodeError on a wrong type."""
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH_PREFIX.size:
            end = _LENGTH_PREFIX.size + _LENGTH_PREFIX.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            with memoryview(buffer)[_LENGTH_PREFIX.size : end] as payload:
                message = self._decoder.decode(payload)
            del buffer[:end]
            yield message


class BlockingChannel[Incoming, Outgoing: Message]:
    """A channel for one thread at a time. It owns `descriptor`, a connected stream socket."""

    def __init__(self, descriptor: int, incoming_type: object) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)  # Overrides a process-wide default timeout.
        self._decoder = MessageDecoder[Incoming](incoming_type)
        self._receive_buffer = memoryview(bytearray(_RECEIVE_BUFFER_BYTES))
        self._received = deque[Incoming]()
        weakref.finalize(self, self._socket.close)

    def send_message(self, message: Outgoing) -> None:
        append_message(buffer := bytearray(), message)
        self._socket.sendall(buffer)

    def receive_message(self) -> Incoming:
        """Block until a message arrives. Raises EOFError if the peer has closed the socket."""
        while (message := self.try_receive_message()) is None:
            pass
        return message

    def try_receive_message(self) -> Incoming | None:
        """Read the socket at most once, and return None if no message is complete yet."""
        if not self._received:
            if not (byte_count := self._socket.recv_into(self._receive_buffer)):
                raise EOFError("the peer process closed the channel")
            self._received.extend(self._decoder.decode_messages(self._receive_buffer[:byte_count]))
        return self._received.popleft() if self._received else None


class AsyncChannel[Incoming, Outgoing: Message](asyncio.Protocol):
    """A channel on the running event loop, which calls `handle_message` in arrival order.

    Sending never blocks. A sender applies backpressure by waiting for `drained`.
    """

    def __init__(self, incoming_type: object, handle_message: Callable[[Incoming], None]) -> None:
        self.closed, self.drained = asyncio.Event(), asyncio.Event()
        self.drained.set()
        self._loop = asyncio.get_running_loop()
        self._decoder = MessageDecoder[Incoming](incoming_type)
        self._handle_message = handle_message
        self._transport: asyncio.Transport | None = None
        self._send_buffer = bytearray()

    async def connect(self, connected_socket: socket.socket) -> None:
        connected_socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
        await self._loop.create_unix_connection(lambda: self, sock=connected_socket)

    def send_message(self, message: Outgoing) -> None:
        """Messages from one iteration of the event loop are written in one system call."""
        if not self._send_buffer:
            self._loop.call_soon(self._flush_messages)
        append_message(self._send_buffer, message)

    def close(self) -> None:
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._flush_messages()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self.drained.set()  # The buffered data is discarded.

    def pause_writing(self) -> None:
        self.drained.clear()

    def resume_writing(self) -> None:
        self.drained.set()

    def data_received(self, data: bytes) -> None:
        for message in self._decoder.decode_messages(data):
            self._handle_message(message)

    def _flush_messages(self) -> None:
        if self._transport and self._send_buffer:
            data, self._send_buffer = self._send_buffer, bytearray()
            if not self._transport.is_closing():
                self._transport.write(data)
