"""Tokens, TLS, and the rule that an unauthenticated server listens only on loopback."""

import json
import logging
import shutil
import socket
import subprocess
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import trustme

from siamfast_client import Client, InvalidInput, Tls, Unavailable
from siamfast_core.addresses import split_address
from siamfast_server.api.authentication import AccessPolicy
from siamfast_server.config import ServerConfig
from siamfast_server.observability.logs import (
    MAX_LINES_PER_WINDOW,
    RATE_WINDOW_S,
    RateLimitedLogger,
)
from siamfast_testing.polling import wait_until
from siamfast_testing.server_process import ServerProcess
from tests.server.harness import SMALL_IMAGE, RawStream, TrackerStub, expect_rpc_error, grpc, pb


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
    ca = str(directory / "ca.pem")
    authority.cert_pem.write_to_path(ca)

    def issue_certificate(name, issuer=authority):
        files = str(directory / f"{name}.pem"), str(directory / f"{name}.key")
        certificate = issuer.issue_cert(name)
        certificate.cert_chain_pems[0].write_to_path(files[0])
        certificate.private_key_pem.write_to_path(files[1])
        return files

    cert, key = issue_certificate("127.0.0.1")
    return SimpleNamespace(
        ca=ca, issue_certificate=issue_certificate, server={"tls_cert": cert, "tls_key": key}
    )


@pytest.fixture
def no_connection_retry(monkeypatch):
    monkeypatch.setattr("siamfast_client.transport.resumable_stream._CONNECT_TIMEOUT_S", 0)


def create_metadata(token):
    return (("authorization", f"Bearer {token}"),)


@pytest.mark.parametrize("listen", ["0.0.0.0:1", "[::]:1", "192.0.2.1:1", "example.org:1"])
def test_non_loopback_address_requires_access_control(pki, listen):
    for unauthenticated_settings in ({}, pki.server):
        with pytest.raises(InvalidInput, match="--insecure"):
            AccessPolicy(ServerConfig(listen=listen, **unauthenticated_settings))
    assert AccessPolicy(ServerConfig(listen=listen, token="secret")).token_digests
    assert AccessPolicy(ServerConfig(listen=listen, tls_client_ca=pki.ca, **pki.server)).tls
    assert not AccessPolicy(ServerConfig(listen=listen, insecure=True)).token_digests


def test_invalid_access_settings_are_rejected(pki, tmp_path):
    (empty := tmp_path / "empty").write_text("\n")
    for settings, expected in [
        ({"token_file": str(empty)}, "contains no token"),
        ({"token_file": str(tmp_path / "absent")}, "cannot read"),
        ({"token": "two words"}, "printable"),
        ({"tls_client_ca": pki.ca}, "needs both"),
        ({**pki.server, "tls_key": str(empty)}, "not a PEM"),
    ]:
        with pytest.raises(InvalidInput, match=expected):
            AccessPolicy(ServerConfig(**settings))


def test_every_call_but_health_needs_the_token(serve):
    server = serve(token="secret")
    assert server.is_healthy()
    for token in (None, "wrong"):
        with pytest.raises(InvalidInput, match="token"):
            server.create_client(token=token).session()
        with pytest.raises(InvalidInput, match="token"):
            server.create_client(token=token).server_info()
    assert server.get_metric("failed_calls_total", code="UNAUTHENTICATED") == 4
    assert server.create_client(token="secret").session().track(SMALL_IMAGE).frame_id == 0


def test_a_session_belongs_to_its_token(serve, tmp_path):
    (tokens := tmp_path / "tokens").write_text("first\r\nsecond\n")
    server = serve(token_file=str(tokens))
    stream = server.open_stream(create_metadata("first"))
    stream.send_and_receive(new_session={"session_id": "door"})
    with expect_rpc_error("NOT_FOUND"):
        server.open_stream(create_metadata("second")).send_and_receive(session_id="door")
    close = pb.CloseSessionRequest(session_id="door")
    with expect_rpc_error("NOT_FOUND"):
        server.create_stub().CloseSession(close, metadata=create_metadata("second"))
    server.create_stub().CloseSession(close, metadata=create_metadata("first"))
    server.wait_for_metric("sessions", 0)


def test_tls_with_a_token(serve, pki, no_connection_retry):
    server = serve(token="secret", **pki.server)
    assert (
        server.create_client(token="secret", tls=Tls(pki.ca)).session().track(SMALL_IMAGE).frame_id
        == 0
    )
    for tls_without_ca in (None, True):
        with pytest.raises(Unavailable):
            server.create_client(token="secret", tls=tls_without_ca).session()


def test_mutual_tls_accepts_only_its_ca_and_isolates_sessions(serve, pki, no_connection_retry):
    server = serve(tls_client_ca=pki.ca, **pki.server)
    for untrusted_tls in (
        Tls(pki.ca),
        Tls(pki.ca, *pki.issue_certificate("untrusted.test", trustme.CA())),
    ):
        with pytest.raises(Unavailable):
            server.create_client(tls=untrusted_tls).session()

    owner, other = pki.issue_certificate("owner.test"), pki.issue_certificate("other.test")
    session = server.create_client(tls=Tls(pki.ca, *owner)).session()

    def close_session_as(cert, key):
        files = [Path(path).read_bytes() for path in (pki.ca, key, cert)]
        with grpc.secure_channel(server.address, grpc.ssl_channel_credentials(*files)) as channel:
            TrackerStub(channel).CloseSession(pb.CloseSessionRequest(session_id=session.id))

    with expect_rpc_error("NOT_FOUND"):
        close_session_as(*other)
    close_session_as(*owner)
    assert server.get_metric("sessions") == 0


def test_the_sdk_never_prints_a_token():
    with pytest.raises(InvalidInput) as exception_info:
        Client("127.0.0.1:1", token="secret\n")
    assert "secret" not in str(exception_info.value)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_grpcurl_works_by_reflection_over_tls_with_a_token(serve, pki):
    server = serve(token="secret", **pki.server)

    def run_grpcurl(*arguments):
        command = ["grpcurl", "-cacert", pki.ca, "-H", "authorization: Bearer secret"]
        return subprocess.check_output([*command, server.address, *arguments], text=True)

    assert "siamfast.v1.Tracker" in run_grpcurl("list")
    assert '"device": "cpu"' in run_grpcurl("siamfast.v1.Tracker/GetServerInfo")
    assert "SERVING" in run_grpcurl("grpc.health.v1.Health/Check")


def test_rate_limit_is_per_code_and_reports_the_suppressed_count(caplog):
    now = 0
    logger = RateLimitedLogger("rejections", lambda: now)
    for code in ["A"] * 100 + ["B"]:
        logger.log(logging.WARNING, "rejected", code, "x" * 10_000)
    now = RATE_WINDOW_S
    logger.log(logging.WARNING, "rejected", "A", "")
    expected = [("A", 0)] * MAX_LINES_PER_WINDOW + [("B", 0), ("A", 100 - MAX_LINES_PER_WINDOW)]
    assert [(record.code, record.suppressed) for record in caplog.records] == expected
    assert len(caplog.records[0].details) == 500


@pytest.mark.parametrize("workers", ["1", "2"])
def test_rejections_and_failed_handshakes_are_rate_limited_json_lines(pki, workers):
    flags = ["--tls-cert", pki.server["tls_cert"], "--tls-key", pki.server["tls_key"]]
    flags += ["--token", "hunter2", "--max-sessions", "1", "--workers", workers]
    credentials = grpc.ssl_channel_credentials(Path(pki.ca).read_bytes())
    with (
        ServerProcess(flags) as replica,
        grpc.secure_channel(replica.address, credentials) as channel,
    ):
        stub = TrackerStub(channel)
        stream = RawStream(stub, create_metadata("hunter2"))
        stream.send_and_receive(new_session={"session_id": "door"})
        for _ in range(30):
            assert stream.send_and_receive(image={"encoded": b"private pixels"}).HasField("error")
            with expect_rpc_error("UNAUTHENTICATED", "token"):
                stub.GetServerInfo(pb.GetServerInfoRequest(), metadata=create_metadata("hunter3"))
            with expect_rpc_error("RESOURCE_EXHAUSTED", "--max-sessions"):
                next(
                    stub.Track(
                        iter([pb.TrackRequest(new_session={})]), 60, create_metadata("hunter2")
                    )
                )
            with socket.create_connection(split_address(replica.address), 60) as connection:
                connection.sendall(b"PRI * HTTP/2.0\r\n\r\n")
                connection.recv(100)
        stream.close()
        wait_until(lambda: "TLS handshake failed" in replica.read_log(), "the handshake's log line")
        replica.process.terminate()
        assert replica.process.wait(60) == 0
        log = replica.read_log()
    events = [json.loads(line) for line in log.splitlines()]
    counts = Counter(event["message"] for event in events)
    for message in ("frame rejected", "token rejected", "call rejected", "TLS handshake failed"):
        assert 0 < counts[message] < 30, message
    rejected_frames = [event for event in events if event["message"] == "frame rejected"]
    assert {event["session"] for event in rejected_frames} == {"door"}
    assert "hunter" not in log and "private" not in log
