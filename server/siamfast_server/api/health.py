"""The gRPC health service, with Watch streams that end when the server drains."""

import asyncio
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2

from siamfast_server.errors import Draining

WATCH_GRACE_S = 0.25
"""The time for a Watch stream to send NOT_SERVING before it is ended."""


class HealthService(health.aio.HealthServicer):  # type: ignore[attr-defined,misc,name-defined]
    """The library's Watch never returns, so it would block a drain until its timeout."""

    def __init__(self) -> None:
        super().__init__()
        self._watch_timeouts: set[asyncio.Timeout] = set()
        self._is_draining = False

    async def Watch(
        self, request: health_pb2.HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(WATCH_GRACE_S if self._is_draining else None) as timeout:
                self._watch_timeouts.add(timeout)
                try:
                    await super().Watch(request, context)
                finally:
                    self._watch_timeouts.remove(timeout)
        await context.abort(grpc.StatusCode.UNAVAILABLE, str(Draining()))

    async def enter_graceful_shutdown(self) -> None:
        self._is_draining = True
        for timeout in self._watch_timeouts:
            if timeout.when() is None:
                timeout.reschedule(asyncio.get_running_loop().time() + WATCH_GRACE_S)
        await super().enter_graceful_shutdown()
