"""Several real servers behind one host name, as with a headless Kubernetes Service."""

import socket

import pytest
import trustme

from siamfast_client import Client, Overloaded, Tls
from siamfast_testing.network import find_free_port
from tests.server.harness import BOXES, IMAGE

HOST_NAME = "siamfast-pods.test"


class Pods(list):
    def __init__(self, serve):
        self._serve, self.port = serve, find_free_port()
        self.address = f"{HOST_NAME}:{self.port}"

    def start_replica(self, **settings):
        self.append(self._serve(listen=f"127.0.0.{len(self) + 2}:{self.port}", **settings))

    def get_session_counts(self):
        return [pod.get_metric("sessions") for pod in self]


@pytest.fixture
def pods(serve, monkeypatch):
    pods, resolve = Pods(serve), socket.getaddrinfo

    def resolve_host(host, *args, **kwargs):
        hosts = [pod.address.partition(":")[0] for pod in pods] if host == HOST_NAME else [host]
        return [entry for address in hosts for entry in resolve(address, *args, **kwargs)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setenv("no_proxy", HOST_NAME)
    return pods


def test_sessions_are_balanced_and_discover_a_new_replica(pods):
    pods.start_replica()
    pods.start_replica()
    with Client(pods.address) as client:
        sessions = [client.session() for _ in range(4)]
        assert pods.get_session_counts() == [2, 2]
        pods.start_replica()
        sessions += [client.session() for _ in range(2)]
        assert pods.get_session_counts() == [2, 2, 2]


def test_full_replica_is_skipped_until_all_are_full(pods):
    pods.start_replica(max_sessions=1)
    pods.start_replica(max_sessions=3)
    with Client(pods.address) as client:
        sessions = [client.session() for _ in range(4)]
        assert (
            pods.get_session_counts() == [1, 3] and len({session.id for session in sessions}) == 4
        )
        with pytest.raises(Overloaded, match="--max-sessions"):
            client.session()


def test_sessions_fail_over_from_a_crashed_replica_with_tls(pods, tmp_path):
    authority, pem = trustme.CA(), str(tmp_path / "server.pem")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(HOST_NAME).private_key_and_cert_chain_pem.write_to_path(pem)
    for _ in range(3):
        pods.start_replica(tls_cert=pem, tls_key=pem)
    with Client(pods.address, tls=Tls(ca=tmp_path / "ca.pem")) as client:
        sessions = [client.session() for _ in range(6)]
        for session in sessions:
            session.init_targets(IMAGE, BOXES)
        pods[0].simulate_crash()
        assert all(session.track(IMAGE).ids.tolist() == [1, 2] for session in sessions)
        assert pods.get_session_counts()[1:] == [3, 3]
