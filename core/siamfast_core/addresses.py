"""Parsing of `host:port` addresses."""

import ipaddress

from siamfast_core.errors import InvalidInput

WILDCARD_HOSTS = ("0.0.0.0", "::")
"""As in gRPC, either one means every interface, in every IP version that the host has."""


def split_address(address: str) -> tuple[str, int]:
    """Return the host, without the brackets of an IPv6 address, and the port."""
    host, _, port = address.rpartition(":")
    if not host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise InvalidInput(f"an address must be host:port, like 127.0.0.1:50051, got {address!r}")
    return host.strip("[]"), int(port)


def replace_port(address: str, port: int) -> str:
    return f"{address.rpartition(':')[0]}:{port}"


def is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
