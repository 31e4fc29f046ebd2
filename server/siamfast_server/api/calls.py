"""The interfaces between gRPC and the sessions. Messages cross them in serialized form."""

import asyncio
from collections.abc import Iterable
from typing import Protocol

from google.protobuf.message import DecodeError, Message
from prometheus_client import Metric

from siamfast_core.errors import InvalidInput


class Call(Protocol):
    """One RPC, from gRPC or forwarded to a worker."""

    method: str
    owner: bytes
    """The caller's credential."""

    async def read_request(
        self, is_large: bool = True, is_flushed: asyncio.Event | None = None
    ) -> bytes | None:
        """Return the next message, or None at the end. The first read never returns None.

        Args:
            is_large: The result of `MemoryBudget.is_large_message` for the expected size.
            is_flushed: Clear while the message's destination has a backlog. A large read waits
                for it, so that messages do not accumulate in this process.
        """

    async def write_response(self, message: bytes) -> None: ...


class Backend(Protocol):
    """Handles calls, in this process or in workers."""

    async def start(self) -> None:
        """Return after warm-up."""

    async def handle_call(self, call: Call) -> None:
        """A `SiamFastError` becomes the call's status."""

    async def wait_for_failure(self) -> str:
        """Run periodic maintenance until a fatal failure, and return its reason."""

    def collect_worker_metrics(self) -> list[Iterable[Metric]]:
        """Blocks, so it must not be called on the event loop's thread."""

    def drain(self) -> None: ...

    async def close(self) -> bool:
        """Return whether the device is idle."""


def deserialize_message[M: Message](message_type: type[M], data: bytes | None) -> M:
    try:
        return message_type.FromString(data or b"")
    except DecodeError:
        raise InvalidInput(f"a message is not a {message_type.__name__}") from None
