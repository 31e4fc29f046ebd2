"""A gRPC channel to one server: its credentials, options, unary calls and error conversion."""

import ssl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc

from siamfast.v1 import tracker_pb2 as pb
from siamfast.v1.tracker_pb2_grpc import TrackerStub
from siamfast_core import wire
from siamfast_core.addresses import is_loopback, split_address
from siamfast_core.errors import InvalidInput, SiamFastError, Unavailable
from siamfast_core.tls import probe_tls

_CHANNEL_OPTIONS = [
    # A snapshot can be larger than the default of 4 MiB.
    ("grpc.max_receive_message_length", -1),
    # A restarted server is reconnected to within 1 s. The default back-off grows to 120 s.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Without it, all clients in a process share one connection, and so one replica.
    ("grpc.use_local_subchannel_pool", 1),
]
_MAX_CONNECT_TIMEOUT_S = 5.0


@dataclass(frozen=True)
class Tls:
    """PEM files for a TLS connection."""

    ca: str | Path | None = None
    """The certificate authority of the server's certificate. By default, the public ones."""
    cert: str | Path | None = None
    """The client's certificate, for mutual TLS."""
    key: str | Path | None = None
    """The private key of `cert`."""


type TlsConfig = Tls | grpc.ChannelCredentials | bool | None


def _load_credentials(tls: Tls | grpc.ChannelCredentials | bool) -> grpc.ChannelCredentials:
    if isinstance(tls, grpc.ChannelCredentials):
        return tls
    files = Tls() if tls is True else tls
    if not isinstance(files, Tls):
        raise InvalidInput(
            f"tls must be True, a Tls(ca=...) or grpc.ChannelCredentials, got {type(tls).__name__}"
        )
    if (files.cert is None) != (files.key is None):
        raise InvalidInput("mutual TLS needs both Tls.cert and Tls.key")
    paths = (files.ca, files.key, files.cert)
    return grpc.ssl_channel_credentials(
        *(wire.read_credential(path) if path else None for path in paths)
    )


class Channel:
    def __init__(
        self,
        address: str,
        token: str | None,
        tls: TlsConfig,
        timeout_s: float,
        replica_address: str | None = None,
    ) -> None:
        """Connect to `replica_address`, one resolution of `address`, if it is set."""
        if not isinstance(address, str) or address.startswith(("http://", "https://")):
            raise InvalidInput(f"address must be host:port, like localhost:50051, got {address!r}")
        self.address, self._tls = address, tls
        self._metadata: tuple[tuple[str, str], ...] = ()
        if token is not None:
            self._metadata = (
                (wire.AUTHORIZATION_HEADER, wire.BEARER_PREFIX + wire.check_token(token)),
            )
        # Keepalive, one reconnection and a resumption on another replica must fit in `timeout_s`.
        connect_timeout_s = min(max(timeout_s / 6, 0.5), _MAX_CONNECT_TIMEOUT_S)
        options: list[tuple[str, object]] = [
            *_CHANNEL_OPTIONS,
            *wire.build_keepalive_options(min(timeout_s / 2, 40)),
            # Despite its name, this is the timeout of one connection attempt.
            ("grpc.min_reconnect_backoff_ms", int(1000 * connect_timeout_s)),
            ("grpc.enable_http_proxy", int(not replica_address and not is_loopback(address))),
        ]
        if replica_address:
            options.append(("grpc.default_authority", address))
        if tls:
            self._channel = grpc.secure_channel(
                replica_address or address, _load_credentials(tls), options
            )
        else:
            self._channel = grpc.insecure_channel(replica_address or address, options)
        self.stub = TrackerStub(self._channel)

    def convert_rpc_error(self, error: grpc.RpcError) -> SiamFastError:
        return wire.error_from_status(error.code(), f"{self.address}: {error.details()}")

    def diagnose_tls(self, error: SiamFastError) -> SiamFastError:
        """Return a TLS-specific error if TLS caused the connection `error`, and else `error`.

        gRPC reports only the last address that it tried, or a closed socket. This method opens a
        connection, so call it only after a failure.
        """
        if not isinstance(error, Unavailable) or "failed to connect" not in str(error):
            return error
        files = self._tls if isinstance(self._tls, Tls) else Tls()
        try:
            failure = probe_tls(*split_address(self.address), files.ca, files.cert, files.key, "h2")
        except (InvalidInput, OSError, UnicodeError):
            return error
        is_untrusted = isinstance(failure, ssl.SSLCertVerificationError)
        if not self._tls:
            if failure and not is_untrusted:
                return error
            return Unavailable(f"{self.address} requires TLS: pass tls=True or tls=Tls(ca=...)")
        if isinstance(self._tls, grpc.ChannelCredentials):
            return Unavailable(f"the TLS handshake with {self.address} may have failed: {error}")
        if failure is None:
            return error
        hint = (
            "Tls(ca=...) must hold the server's CA, and the address must match its certificate"
            if is_untrusted
            else "it may not use TLS, or may require another client certificate"
        )
        return Unavailable(f"the TLS handshake with {self.address} failed ({failure}): {hint}")

    def build_session_metadata(self, session_id: str) -> tuple[tuple[str, str], ...]:
        return (*self._metadata, (wire.SESSION_HEADER, session_id))

    def fetch_server_info(self, timeout_s: float) -> pb.ServerInfo:
        try:
            return self.stub.GetServerInfo(
                pb.GetServerInfoRequest(), timeout_s, self._metadata
            ).server
        except grpc.RpcError as error:
            raise self.diagnose_tls(self.convert_rpc_error(error)) from None

    def close_session(self, session_id: str, timeout_s: float) -> None:
        """Errors are ignored, since the server expires a detached session anyway."""
        request = pb.CloseSessionRequest(session_id=session_id)
        with suppress(grpc.RpcError, ValueError):
            self.stub.CloseSession(request, timeout_s, self.build_session_metadata(session_id))

    def close(self) -> None:
        self._channel.close()
