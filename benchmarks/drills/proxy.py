"""nginx with the shipped configuration, in front of replicas that a local DNS server lists."""

import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from getpass import getuser
from pathlib import Path

from dnslib import QTYPE, RR, A, DNSRecord
from dnslib.server import BaseResolver, DNSLogger, DNSServer

from siamfast_testing.network import find_free_address, is_listening
from siamfast_testing.polling import wait_until

_SHIPPED_CONFIG_PATH = Path(__file__).parents[2] / "deploy" / "nginx" / "siamfast.conf"
_TEMP_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


class _HostListResolver(BaseResolver):
    def __init__(self, hosts: Sequence[str]) -> None:
        self._hosts = hosts

    def resolve(self, request: DNSRecord, _: object) -> DNSRecord:
        reply = request.reply()
        for host in self._hosts if request.q.qtype == QTYPE.A else ():
            reply.add_answer(RR(request.q.qname, rdata=A(host), ttl=1))
        return reply


@contextmanager
def _run_dns_server(hosts: Sequence[str]) -> Iterator[str]:
    server = DNSServer(
        _HostListResolver(hosts), "127.0.0.1", 0, logger=DNSLogger(logf=lambda _: None)
    )
    server.start_thread()
    try:
        yield f"127.0.0.1:{server.server.server_address[1]}"
    finally:
        server.stop()
        server.server.server_close()


@contextmanager
def run_nginx(hosts: Sequence[str], port: int) -> Iterator[str]:
    """Yield the proxy's address. The Service's name resolves to what `hosts` holds at the time."""
    address = find_free_address()
    temp_paths = "".join(f"{name}_temp_path .;" for name in _TEMP_PATHS)
    with tempfile.TemporaryDirectory() as directory, _run_dns_server(hosts) as resolver:
        server_config = _SHIPPED_CONFIG_PATH.read_text().replace(
            "listen 50051", f"listen {address}"
        )
        server_config = server_config.replace("listen [::]:50051;", "")
        server_config = server_config.replace("kube-dns.kube-system.svc.cluster.local", resolver)
        server_config = server_config.replace(":50051 resolve", f":{port} resolve")
        Path(directory, "nginx.conf").write_text(
            f"daemon off; user {getuser()}; pid nginx.pid; error_log error.log; events {{}}\n"
            f"http {{ access_log off; {temp_paths}\n{server_config}\n}}"
        )
        command = ["nginx", "-p", directory, "-c", "nginx.conf", "-e", "error.log"]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: is_listening(address), "nginx to start", timeout_s=10)
                yield address
            finally:
                process.terminate()
