"""The gRPC handlers: they limit concurrent large reads, and convert errors to statuses."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import grpc

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.errors import InvalidInput, SiamFastError
from siamfast_core.wire import SERVICE_NAME
from siamfast_server.api.authentication import get_credential
from siamfast_server.api.calls import Backend
from siamfast_server.errors import get_status_code
from siamfast_server.observability.logs import RateLimitedLogger
from siamfast_server.observability.metrics import Metrics
from siamfast_server.resources.budget import MemoryBudget

type _Context = grpc.aio.ServicerContext[bytes, bytes]
PERMIT_TIMEOUT_S = 0.25
"""A read that takes longer releases its permit, so that an idle stream blocks no other."""
CANCELLATION_DELAY_S = 0.01
"""gRPC reports a disconnect as the end of the stream, and cancels the call slightly later. Only
after a disconnect is a resumable session retained, so the end is reported after this delay."""
_FIRST_REQUEST_TIMEOUT_S = 60
# A status is sent in headers, which gRPC limits to 8 KiB.
_MAX_STATUS_CHARACTERS = 500


async def _read_message(context: _Context) -> bytes | None:
    message = await context.read()
    if isinstance(message, bytes):
        return message
    await asyncio.sleep(CANCELLATION_DELAY_S)
    return None


class _LargeReadLimiter:
    """A message's size is unknown until it is read, so each permit covers the maximum size."""

    def __init__(self, permit_count: int) -> None:
        self._semaphore = asyncio.Semaphore(permit_count)

    @asynccontextmanager
    async def acquire_permit(self, is_flushed: asyncio.Event | None) -> AsyncIterator[None]:
        await self._semaphore.acquire()
        # No permit is held during a backlog, so one slow worker delays only its own sessions.
        while is_flushed and not is_flushed.is_set():
            self._semaphore.release()
            await is_flushed.wait()
            await self._semaphore.acquire()
        with ExitStack() as permit:
            permit.callback(self._semaphore.release)
            timer = asyncio.get_running_loop().call_later(PERMIT_TIMEOUT_S, permit.close)
            permit.callback(timer.cancel)
            yield


class _GrpcCall:
    """A `Call` on a gRPC context. `unary_request` is None for a request stream."""

    def __init__(
        self,
        method: str,
        context: _Context,
        limiter: _LargeReadLimiter,
        unary_request: bytes | None,
    ) -> None:
        self.method, self.owner = method, get_credential(context)
        self._context, self._limiter = context, limiter
        self._unary_request, self._is_first_read = unary_request, True

    async def read_request(
        self, is_large: bool = True, is_flushed: asyncio.Event | None = None
    ) -> bytes | None:
        if self._is_first_read:
            self._is_first_read = False
            if self._unary_request is not None:
                return self._unary_request
            return await self._read_first_stream_request(is_flushed)
        if not is_large:
            return await _read_message(self._context)
        async with self._limiter.acquire_permit(is_flushed):
            return await _read_message(self._context)

    async def write_response(self, message: bytes) -> None:
        await self._context.write(message)

    async def _read_first_stream_request(self, is_flushed: asyncio.Event | None) -> bytes:
        try:
            async with (
                self._limiter.acquire_permit(is_flushed),
                asyncio.timeout(_FIRST_REQUEST_TIMEOUT_S),
            ):
                message = await _read_message(self._context)
        except TimeoutError:
            message = None
        if message is None:
            raise InvalidInput("a stream must begin with a request with new_session or session_id")
        return message


def create_tracker_handler(
    backend: Backend, info: pb.ServerInfo, budget: MemoryBudget, metrics: Metrics
) -> grpc.GenericRpcHandler:
    """Handle the methods of `siamfast.v1.Tracker`. Messages stay serialized, for the workers."""
    limiter = _LargeReadLimiter(budget.max_concurrent_large_reads)
    rejection_log = RateLimitedLogger(__name__)

    async def handle_call(method: str, unary_request: bytes | None, context: _Context) -> None:
        try:
            await backend.handle_call(_GrpcCall(method, context, limiter, unary_request))
        except SiamFastError as error:
            status, details = get_status_code(error), str(error)[:_MAX_STATUS_CHARACTERS]
            metrics.failed_calls.labels(status.name).inc()
            fields = {"method": method, "peer": context.peer()}
            rejection_log.log(logging.INFO, "call rejected", status.name, details, **fields)
            await context.abort(status, details)

    async def handle_track(_requests: object, context: _Context) -> None:
        with metrics.streams.track_inprogress():
            await handle_call("Track", None, context)

    async def get_server_info(_request: bytes, _context: _Context) -> bytes:
        return pb.GetServerInfoResponse(server=info).SerializeToString()

    # On the wire, a stream of one response is identical to a unary response.
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
        method: grpc.unary_stream_rpc_method_handler(partial(handle_call, method))
        for method in ("InitTargets", "CloseSession")
    }
    handlers["Track"] = grpc.stream_stream_rpc_method_handler(handle_track)
    handlers["GetServerInfo"] = grpc.unary_unary_rpc_method_handler(get_server_info)
    return grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)
