"""Diagnose a failed TLS connection, whose cause neither gRPC nor FFmpeg reports reliably."""

import socket
import ssl
from pathlib import Path

PROBE_TIMEOUT_S = 1.0


def probe_tls(
    host: str,
    port: int,
    ca: str | Path | None = None,
    cert: str | Path | None = None,
    key: str | Path | None = None,
    protocol: str | None = None,
) -> OSError | None:
    """Attempt a handshake, and return its error, or None if it succeeds.

    Args:
        protocol: An ALPN protocol in which the server sends first. Its first byte is read, since
            TLS 1.3 rejects a client certificate only after the handshake.

    Raises:
        OSError: No TCP connection could be made.
    """
    with socket.create_connection((host, port), PROBE_TIMEOUT_S) as connection:
        try:
            context = ssl.create_default_context(cafile=ca)
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if cert:
                context.load_cert_chain(cert, key)
            if protocol:
                context.set_alpn_protocols([protocol])
            with context.wrap_socket(connection, server_hostname=host) as tls_socket:
                if protocol and not tls_socket.recv(1):
                    return ConnectionResetError("the server closed the connection")
        except OSError as error:
            return error
    return None
