"""Loopback ports, and HTTP requests that ignore proxy settings."""

import socket
from urllib.request import ProxyHandler, build_opener

from siamfast_core.addresses import split_address

HTTP_TIMEOUT_S = 30


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def find_free_address() -> str:
    return f"127.0.0.1:{find_free_port()}"


def is_listening(address: str) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex(split_address(address)) == 0


def fetch_text(url: str) -> str:
    with build_opener(ProxyHandler({})).open(url, timeout=HTTP_TIMEOUT_S) as response:
        return str(response.read().decode())
