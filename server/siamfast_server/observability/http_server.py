"""The HTTP server: /metrics for Prometheus, and /ready for probes without gRPC or TLS support."""

import socket
import threading
from collections.abc import Callable, Iterable
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer
from wsgiref.types import StartResponse, WSGIEnvironment

from prometheus_client import CollectorRegistry, make_wsgi_app

from siamfast_core.addresses import WILDCARD_HOSTS, replace_port, split_address
from siamfast_core.errors import Unavailable


class _RequestHandler(WSGIRequestHandler):
    timeout = 10

    def log_message(self, format: str, *args: object) -> None:
        """Disable the access log, which would have a line for every probe and scrape."""


class MonitoringServer(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(
        self, listen: str, registry: CollectorRegistry, is_ready: Callable[[], bool]
    ) -> None:
        host, port = split_address(listen)
        self._is_dual_stack = host in WILDCARD_HOSTS and socket.has_dualstack_ipv6()
        if host in WILDCARD_HOSTS:
            host = "::" if self._is_dual_stack else "0.0.0.0"
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _RequestHandler)
        except OSError as error:
            raise Unavailable(
                f"cannot listen on {listen} (--metrics-listen): {error.strerror}"
            ) from None
        self.address = replace_port(listen, self.server_port)
        self._is_ready = is_ready
        self._metrics_app = make_wsgi_app(registry)
        self.set_app(self._route_request)
        threading.Thread(target=self.serve_forever, args=(0.1,), name="http", daemon=True).start()

    def server_bind(self) -> None:
        if self._is_dual_stack:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def _route_request(
        self, request: WSGIEnvironment, start_response: StartResponse
    ) -> Iterable[bytes]:
        if request["PATH_INFO"] != "/ready":
            return self._metrics_app(request, start_response)
        status = "200 OK" if self._is_ready() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [status.encode()]
