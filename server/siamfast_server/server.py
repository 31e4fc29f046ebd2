"""Assemble the server, and run its life cycle: start, drain and close."""

import asyncio
import logging
import time
from collections.abc import Callable
from importlib.metadata import version

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.addresses import replace_port
from siamfast_core.errors import Unavailable
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_core.wire import MIN_PING_INTERVAL_S, SERVICE_NAME, build_keepalive_options
from siamfast_model import Engine
from siamfast_server.api.authentication import AccessPolicy, TokenInterceptor
from siamfast_server.api.calls import Backend
from siamfast_server.api.handlers import create_tracker_handler
from siamfast_server.api.health import HealthService
from siamfast_server.config import OFF, ServerConfig
from siamfast_server.observability.http_server import MonitoringServer
from siamfast_server.observability.metrics import Metrics, create_summed_registry
from siamfast_server.resources.budget import MemoryBudget, ResourceLimits, compute_limits
from siamfast_server.shard import Shard
from siamfast_server.workers.pool import WorkerPool

log = logging.getLogger(__name__)
_RECEIVE_WINDOW_BYTES = 2**20
_KEEPALIVE_TIMEOUT_S = 40


def _build_server_info(
    engine: Engine, config: ServerConfig, limits: ResourceLimits
) -> pb.ServerInfo:
    effective_settings = vars(config) | vars(limits)
    field_names = pb.Limits.DESCRIPTOR.fields_by_name
    values = {name: value for name, value in effective_settings.items() if name in field_names}
    return pb.ServerInfo(
        version=version("siamfast"),
        model_name=engine.info.name,
        model_fingerprint=engine.info.fingerprint,
        device=engine.info.device,
        precision=engine.info.precision,
        limits=pb.Limits(max_detection_age_frames=MAX_DETECTION_AGE_FRAMES, **values),
    )


class Server:
    """Create it on the event loop that it will run on."""

    def __init__(
        self,
        config: ServerConfig,
        access: AccessPolicy,
        engine: Engine,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.address = config.listen
        """After `start`, with the port that was bound."""
        self.metrics = metrics = Metrics()
        self.monitoring: MonitoringServer | None = None
        self._config = config
        self._access = access
        budget = MemoryBudget(config, compute_limits(config, engine))
        info = _build_server_info(engine, config, budget.limits)
        self.backend: Backend = (
            WorkerPool(config, engine, info, budget, metrics)
            if budget.limits.worker_count > 1
            else Shard(config, engine, info, budget, metrics, clock)
        )
        self.registry = create_summed_registry(metrics, self.backend.collect_worker_metrics)
        self._budget = budget
        self._is_ready = False
        self._health = HealthService()
        self._grpc = self._create_grpc_server(
            create_tracker_handler(self.backend, info, budget, metrics)
        )

        self._build_info = {"version": info.version, **engine.info._asdict()}
        metrics.build.info(self._build_info)
        metrics.sessions_limit.set(config.max_sessions)
        metrics.sessions.set_function(lambda: budget.counters.sessions.total)
        metrics.targets.set_function(lambda: budget.counters.targets.total)
        metrics.queued_bytes.set_function(lambda: budget.counters.queued_bytes.total)
        metrics.session_bytes.set_function(lambda: budget.counters.session_bytes.total)
        metrics.device_memory.set_function(engine.get_device_memory_bytes)

    async def start(self) -> None:
        """Listen, warm up the engine, and then report SERVING."""
        self._bind_port()
        if self._config.metrics_listen != OFF:
            self.monitoring = MonitoringServer(
                self._config.metrics_listen,
                self.registry,
                lambda: self._is_ready,
            )
        await self._set_health(health_pb2.HealthCheckResponse.NOT_SERVING)
        await self._grpc.start()
        await self.backend.start()
        self._is_ready = True
        await self._set_health(health_pb2.HealthCheckResponse.SERVING)
        addresses = {
            "listen": self.address,
            "metrics_listen": self.monitoring.address if self.monitoring else OFF,
        }
        details = {"workers": self._budget.limits.worker_count, "build": self._build_info}
        log.info("serving on %s", self.address, extra=addresses | details)

    async def drain(self) -> None:
        """Complete accepted requests and send each stream a snapshot, within the drain timeout."""
        log.info("draining", extra={"sessions": self._budget.counters.sessions.total})
        self._is_ready = False
        await self._health.enter_graceful_shutdown()
        self.backend.drain()
        await self._grpc.stop(self._config.drain_timeout_s)

    async def close(self) -> bool:
        """Return whether the device is idle."""
        if self.monitoring:
            await asyncio.to_thread(self.monitoring.close)
        is_idle = await self.backend.close()
        log.info("stopped")
        return is_idle

    def _create_grpc_server(self, tracker: grpc.GenericRpcHandler) -> grpc.aio.Server:
        token_digests = self._access.token_digests
        server = grpc.aio.server(
            interceptors=[TokenInterceptor(token_digests, self.metrics)] if token_digests else [],
            options=[
                # By default a second server could bind the same port and receive some of the calls.
                ("grpc.so_reuseport", 0),
                # With BDP probing, gRPC buffers tens of MB of unread frames per stream, outside
                # the memory budget.
                ("grpc.http2.bdp_probe", 0),
                ("grpc.http2.lookahead_bytes", _RECEIVE_WINDOW_BYTES),
                ("grpc.http2.max_frame_size", _RECEIVE_WINDOW_BYTES),
                ("grpc.max_receive_message_length", self._config.max_message_bytes),
                ("grpc.http2.min_ping_interval_without_data_ms", int(1000 * MIN_PING_INTERVAL_S)),
                ("grpc.keepalive_permit_without_calls", 1),
                *build_keepalive_options(_KEEPALIVE_TIMEOUT_S),
            ],
        )
        server.add_generic_rpc_handlers([tracker])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        services = [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(services, server)
        return server

    def _bind_port(self) -> None:
        listen = self._config.listen
        try:
            if self._access.tls:
                port = self._grpc.add_secure_port(listen, self._access.tls)
            else:
                port = self._grpc.add_insecure_port(listen)
        except RuntimeError:
            raise Unavailable(
                f"cannot listen on {listen} (--listen): the port is in use, or the address is not "
                "assigned to this host"
            ) from None
        self.address = replace_port(listen, port)

    async def _set_health(self, status: int) -> None:
        for service in ("", SERVICE_NAME):
            await self._health.set(service, status)
