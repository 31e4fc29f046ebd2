"""Bearer tokens, TLS, and the rule that an unauthenticated server listens only on loopback."""

import hashlib
import logging
import ssl
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import grpc

from siamfast_core.addresses import is_loopback
from siamfast_core.errors import InvalidInput
from siamfast_core.wire import AUTHORIZATION_HEADER, BEARER_PREFIX, check_token, read_credential
from siamfast_server.config import ServerConfig
from siamfast_server.observability.logs import RateLimitedLogger
from siamfast_server.observability.metrics import Metrics

log = logging.getLogger(__name__)
_HEALTH_PREFIX = "/grpc.health.v1.Health/"


def _hash_token(token: str) -> bytes:
    """Tokens are compared by digest, which prevents a timing attack."""
    return hashlib.sha256(token.encode()).digest()


def _get_token_digest(metadata: Iterable[tuple[str, str | bytes]] | None) -> bytes:
    for key, value in metadata or ():
        if (
            key == AUTHORIZATION_HEADER
            and str(value[: len(BEARER_PREFIX)]).lower() == BEARER_PREFIX.lower()
        ):
            return _hash_token(str(value[len(BEARER_PREFIX) :]))
    return b""


def get_credential(context: "grpc.aio.ServicerContext[Any, Any]") -> bytes:
    """Return the token's digest and the certificate's names, which a renewal does not change."""
    subject = context.auth_context().get("x509_subject", ())
    names = (sorted(subject), sorted(context.peer_identities() or ()))
    return _get_token_digest(context.invocation_metadata()) + repr(names).encode()


class AccessPolicy:
    """Loads and validates the tokens and TLS files at start-up. Raises `InvalidInput`."""

    def __init__(self, config: ServerConfig) -> None:
        self.token_digests = {_hash_token(check_token(token)) for token in _load_tokens(config)}
        self.tls = _load_tls_credentials(config)
        if is_loopback(config.listen):
            return
        if not (self.token_digests or config.tls_client_ca or config.insecure):
            raise InvalidInput(
                f"cannot listen on {config.listen} without access control: set a token "
                "(SIAMFAST_TOKEN or --token-file), mutual TLS (--tls-client-ca), or --insecure"
            )
        if self.tls is None:
            log.warning("listening on a non-loopback address without TLS: traffic is not encrypted")


class TokenInterceptor(grpc.aio.ServerInterceptor):
    """Rejects a call by its headers, before any message is read. Health checks need no token."""

    def __init__(self, token_digests: set[bytes], metrics: Metrics) -> None:
        self._token_digests = token_digests
        self._metrics = metrics
        self._rejection_log = RateLimitedLogger(__name__)

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        is_authorized = (
            _get_token_digest(handler_call_details.invocation_metadata) in self._token_digests
        )
        if is_authorized or handler_call_details.method.startswith(_HEALTH_PREFIX):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(self._reject_call)

    async def _reject_call(self, _: object, context: "grpc.aio.ServicerContext[Any, Any]") -> None:
        status = grpc.StatusCode.UNAUTHENTICATED
        self._metrics.failed_calls.labels(status.name).inc()
        details, peer = "the bearer token is missing or invalid", context.peer()
        self._rejection_log.log(logging.WARNING, "token rejected", status.name, details, peer=peer)
        await context.abort(status, details)


def _load_tokens(config: ServerConfig) -> list[str]:
    tokens = [config.token.strip()] if config.token else []
    if config.token_file:
        file_tokens = read_credential(config.token_file).decode(errors="replace").splitlines()
        file_tokens = [line.strip() for line in file_tokens if line.strip()]
        if not file_tokens:
            raise InvalidInput(f"--token-file {config.token_file} contains no token")
        tokens += file_tokens
    return tokens


def _load_tls_credentials(config: ServerConfig) -> grpc.ServerCredentials | None:
    if not (config.tls_cert or config.tls_key or config.tls_client_ca):
        return None
    if not (config.tls_cert and config.tls_key):
        raise InvalidInput("TLS needs both --tls-cert and --tls-key")
    key_pair = (read_credential(config.tls_key), read_credential(config.tls_cert))
    client_ca = read_credential(config.tls_client_ca) if config.tls_client_ca else None
    # gRPC reports an invalid file only as a bind failure.
    try:
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ssl_context.load_cert_chain(config.tls_cert, config.tls_key, password="")
        if config.tls_client_ca:
            ssl_context.load_verify_locations(config.tls_client_ca)
    except ssl.SSLError as error:
        raise InvalidInput(
            f"the TLS files are not a PEM certificate, key and CA: {error}"
        ) from None
    return grpc.ssl_server_credentials(
        [key_pair], client_ca, require_client_auth=client_ca is not None
    )
