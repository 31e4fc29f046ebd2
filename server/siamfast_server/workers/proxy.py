"""The server's proxy for one worker: it forwards calls, and records the worker's sessions."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import assert_never

from siamfast_core.errors import SiamFastError
from siamfast_core.wire import MAX_IN_FLIGHT_REQUESTS
from siamfast_server.api.calls import Call
from siamfast_server.errors import WorkerCallError, WorkerLost
from siamfast_server.sessions.store import SessionKey
from siamfast_server.workers import messages
from siamfast_server.workers.channel import IpcChannel
from siamfast_server.workers.messages import ServerMessage, WorkerMessage


class _ForwardedCall:
    def __init__(self, key: SessionKey) -> None:
        self.key = key
        self.responses = asyncio.Queue[bytes | SiamFastError | None]()
        """Serialized responses, followed by the call's error or None."""
        self.read_requests = asyncio.Queue[bool]()
        """The `is_large` argument of each read that the worker has requested."""
        self.response_written = asyncio.Event()


class WorkerProxy:
    def __init__(self, evict_sessions: Callable[[], Awaitable[None]]) -> None:
        self.channel = IpcChannel[WorkerMessage, ServerMessage](WorkerMessage, self._handle_message)
        self.failure: str | None = None
        self._evict_sessions = evict_sessions
        self._sessions: dict[SessionKey, bool] = {}
        """Whether each session ends with its stream."""
        self._calls: dict[int, _ForwardedCall] = {}
        """A call is removed on `CallEnded`, which follows any `SessionOpened` that it caused."""
        self._call_ids = itertools.count()

    def has_session(self, key: SessionKey) -> bool:
        return key in self._sessions or key in self._call_keys

    @property
    def load(self) -> int:
        """The number of open calls, plus that of sessions that wait for a stream."""
        retained_keys = {
            key for key, ends_with_stream in self._sessions.items() if not ends_with_stream
        }
        return len(self._calls) + len(retained_keys - self._call_keys)

    @property
    def _call_keys(self) -> set[SessionKey]:
        return {call.key for call in self._calls.values()}

    def open_call(self, key: SessionKey, call: Call, first_request: bytes | None) -> int:
        """Return the call id to pass to `forward_call`. Raises WorkerLost if the worker exited."""
        if self.channel.closed.is_set():
            raise WorkerLost()
        call_id = next(self._call_ids)
        self._calls[call_id] = _ForwardedCall(key)
        self.channel.send_message(
            messages.OpenCall(call_id, call.method, call.owner, first_request)
        )
        return call_id

    async def forward_call(self, call_id: int, call: Call) -> None:
        forwarded = self._calls[call_id]
        reader = asyncio.create_task(self._forward_requests(call_id, forwarded, call))
        try:
            while isinstance(response := await forwarded.responses.get(), bytes):
                await call.write_response(response)
                forwarded.response_written.set()
        finally:
            reader.cancel()
            if call_id in self._calls:
                self.channel.send_message(messages.CancelCall(call_id))
        if response:
            raise response

    def abort_calls(self) -> None:
        """End every call with UNAVAILABLE, on which clients resume. The worker has exited."""
        self._sessions.clear()
        while self._calls:
            self._calls.popitem()[1].responses.put_nowait(WorkerLost())

    async def _forward_requests(self, call_id: int, forwarded: _ForwardedCall, call: Call) -> None:
        while True:
            is_large = await forwarded.read_requests.get()
            # The worker's writes never block, so backpressure on a non-reading client applies here.
            while forwarded.responses.qsize() >= MAX_IN_FLIGHT_REQUESTS:
                forwarded.response_written.clear()
                await forwarded.response_written.wait()
            request = await call.read_request(is_large, self.channel.drained)
            self.channel.send_message(messages.DeliverRequest(call_id, request))

    def _handle_message(self, message: WorkerMessage) -> None:
        match message:
            case messages.ReadRequest(call_id, is_large):
                self._calls[call_id].read_requests.put_nowait(is_large)
            case messages.WriteResponse(call_id, response):
                self._calls[call_id].responses.put_nowait(response)
            case messages.CallEnded(call_id, error):
                result = WorkerCallError(error.status, error.details) if error else None
                self._calls.pop(call_id).responses.put_nowait(result)
            case messages.SessionOpened(key, ends_with_stream):
                self._sessions[key] = ends_with_stream
            case messages.SessionClosed(key):
                del self._sessions[key]
            case messages.RequestEviction():
                self.channel.reply_when_done(message, self._evict_sessions())
            case messages.WorkerFailed(reason):
                self.failure = reason
                self.channel.close()
            case _:
                assert_never(message)
