"""Replica resolution and load balancing. Each IP address of a host name is one replica."""

import random
import socket
import threading
import urllib.request
from collections import Counter
from collections.abc import Collection

from siamfast_client.transport.channel import Channel, TlsConfig
from siamfast_core.addresses import split_address
from siamfast_core.errors import InvalidInput, Unavailable


class ReplicaPool:
    """One channel per replica of `address`, with its session count. Thread-safe."""

    def __init__(self, address: str, token: str | None, tls: TlsConfig, timeout_s: float) -> None:
        self.address = address
        self.default_channel = Channel(address, token, tls, timeout_s)
        """The channel to `address` itself, which gRPC resolves."""
        self._channel_arguments = token, tls, timeout_s
        self._channels = {address: self.default_channel}
        self._session_counts = Counter[Channel]()
        self._lock = threading.Lock()

    def acquire_channel(self, excluded: Collection[Channel] = ()) -> Channel | None:
        """Return the channel with the fewest sessions, or None if all are `excluded`.

        Every call resolves the host name again, to discover new replicas.
        """
        replica_addresses = self._resolve_replicas()
        with self._lock:
            if not self._channels:
                raise Unavailable("the client is closed")
            for address in self._channels.keys() - {self.address, *replica_addresses}:
                if not self._session_counts[self._channels[address]]:
                    self._channels.pop(address).close()
            for address in set(replica_addresses) - self._channels.keys():
                self._channels[address] = Channel(self.address, *self._channel_arguments, address)
            channels = (self._channels[address] for address in replica_addresses)
            selected_channel = min(
                (channel for channel in channels if channel not in excluded),
                key=lambda channel: (self._session_counts[channel], random.random()),
                default=None,
            )
            if selected_channel:
                self._session_counts[selected_channel] += 1
            return selected_channel

    def release_channel(self, channel: Channel) -> None:
        with self._lock:
            self._session_counts -= Counter([channel])

    def close(self) -> None:
        with self._lock:
            while self._channels:
                self._channels.popitem()[1].close()

    def _resolve_replicas(self) -> list[str]:
        """Return `[address]` for a single IP address, a proxy, a gRPC URI or a DNS failure."""
        try:
            host, port = split_address(self.address)
            records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (InvalidInput, OSError, UnicodeError):
            return [self.address]
        # Use one address family, since a replica may have an address in each.
        ip_addresses = {record[4][0] for record in records if record[0] == records[0][0]}
        proxy_schemes = {"grpc", "https", "http"} & urllib.request.getproxies().keys()
        if len(ip_addresses) < 2 or (proxy_schemes and not urllib.request.proxy_bypass(host)):
            return [self.address]
        return [f"[{ip}]:{port}" if ":" in str(ip) else f"{ip}:{port}" for ip in ip_addresses]
