"""The server as a process: signals and exit codes."""

import asyncio
import logging
import os
import signal

from siamfast_model import Engine
from siamfast_model.runtime.memory import configure_malloc
from siamfast_server.api.authentication import AccessPolicy
from siamfast_server.config import ServerConfig
from siamfast_server.observability.logs import configure_logging
from siamfast_server.observability.native_logs import redirect_native_logs
from siamfast_server.server import Server

log = logging.getLogger(__name__)
FAILURE_EXIT_CODE = 1


def run_server(config: ServerConfig) -> None:
    """Serve until SIGTERM or SIGINT, then drain."""
    configure_logging(config.log_level)
    configure_malloc()
    access = AccessPolicy(config)
    if access.tls:
        redirect_native_logs(config.log_level)
    engine = Engine(config.weights or None, config.device, precision=config.precision)
    asyncio.run(_serve_until_signal(config, access, engine))


async def _serve_until_signal(config: ServerConfig, access: AccessPolicy, engine: Engine) -> None:
    stop_requested = asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, stop_requested.set)
    server = Server(config, access, engine)
    watchdog = asyncio.create_task(server.backend.wait_for_failure())
    watchdog.add_done_callback(_exit_on_failure)
    await server.start()
    await stop_requested.wait()
    await server.drain()
    watchdog.cancel()
    if not await server.close():
        os._exit(0)  # The drain's deadline has passed, and a normal exit would wait for the step.


def _exit_on_failure(watchdog: asyncio.Task[str]) -> None:
    if not watchdog.cancelled():
        log.critical("fatal failure", extra={"reason": watchdog.result()})
        # A normal exit would wait for the engine thread, which may never return.
        os._exit(FAILURE_EXIT_CODE)
