"""The channel between the server and a worker: ordered messages, and requests with replies."""

import asyncio
import itertools
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from siamfast_core.errors import Unavailable
from siamfast_model.runtime.ipc.transport import AsyncChannel, Message
from siamfast_server.workers.messages import ControlReply, ControlRequest, MetricFamily

log = logging.getLogger(__name__)


class IpcChannel[Incoming, Outgoing: Message](
    AsyncChannel[Incoming | ControlReply, Outgoing | ControlRequest | ControlReply]
):
    """Sending needs no flow control, because a worker requests each of a client's messages."""

    def __init__(self, incoming_type: Any, handle_message: Callable[[Incoming], None]) -> None:
        super().__init__(incoming_type | ControlReply, self._dispatch_message)
        self._handle_peer_message = handle_message
        self._request_ids = itertools.count()
        self._pending_replies: dict[int, asyncio.Future[ControlReply]] = {}
        self._reply_tasks: set[asyncio.Task[None]] = set()

    async def send_request(self, request_type: type[ControlRequest]) -> ControlReply:
        """Wait for the peer's reply. Raises Unavailable if the channel closes first."""
        request_id, reply = next(self._request_ids), self._loop.create_future()
        self._pending_replies[request_id] = reply
        try:
            if self.closed.is_set():
                self._fail_pending_requests()
            self.send_message(request_type(request_id))
            return await reply
        finally:
            del self._pending_replies[request_id]

    def reply_when_done(
        self, request: ControlRequest, result: Awaitable[list[MetricFamily] | None]
    ) -> None:
        """Reply to `request` when `result` completes. If it raises, the channel is closed."""
        task = asyncio.create_task(self._send_reply(request.request_id, result))
        self._reply_tasks.add(task)
        task.add_done_callback(self._reply_tasks.discard)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._fail_pending_requests()

    def _dispatch_message(self, message: Incoming | ControlReply) -> None:
        if not isinstance(message, ControlReply):
            self._handle_peer_message(message)
        elif (reply := self._pending_replies.get(message.request_id)) and not reply.done():
            reply.set_result(message)

    async def _send_reply(
        self, request_id: int, result: Awaitable[list[MetricFamily] | None]
    ) -> None:
        try:
            self.send_message(ControlReply(request_id, await result or []))
        except Exception:
            log.exception("a request between the server's processes failed")
            self.close()

    def _fail_pending_requests(self) -> None:
        for reply in self._pending_replies.values():
            if not reply.done():
                reply.set_exception(Unavailable("a worker process has exited; see the server log"))
