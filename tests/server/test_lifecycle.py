"""Start-up, metrics and draining."""

import socket
import urllib.error
from contextlib import suppress

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from siamfast_client import Client, InvalidInput, Unavailable
from siamfast_core.wire import result_from_proto
from siamfast_server.observability import probe
from siamfast_testing.metrics import scrape_metric
from siamfast_testing.network import fetch_text
from siamfast_testing.polling import wait_until
from tests.server.harness import (
    BOXES,
    IMAGE,
    SCENE,
    SMALL_IMAGE,
    InstrumentedEngine,
    assert_same_targets,
    create_new_targets,
    create_raw_image,
    create_reference_tracker,
    expect_rpc_error,
)


def get_readiness(server):
    try:
        return fetch_text(f"http://{server.server.monitoring.address}/ready")
    except urllib.error.HTTPError as error:
        with error:
            return str(error.code)


def test_the_server_is_ready_only_after_warm_up(serve):
    engine = InstrumentedEngine()
    with engine.block_steps():
        server = serve(engine=engine, started=False, metrics_listen="127.0.0.1:0")
        wait_until(lambda: server.server.monitoring, "the ports")
        assert (server.is_healthy(), get_readiness(server)) == (False, "503")
        with expect_rpc_error("UNAVAILABLE", "warming up"):
            server.open_stream().send_and_receive(new_session={})
    server.start_future.result()
    assert (server.is_healthy(), get_readiness(server)) == (True, "200 OK")


def test_a_second_server_on_the_same_port_fails_to_start(serve):
    first = serve(metrics_listen="127.0.0.1:0")
    with pytest.raises(Unavailable, match=r"\(--listen\)"):
        serve(listen=first.address)
    with pytest.raises(Unavailable, match=r"\(--metrics-listen\)"):
        serve(metrics_listen=first.server.monitoring.address)


def test_metrics_count_frames_and_name_no_session(serve):
    server = serve(metrics_listen="127.0.0.1:0")
    session, address = server.open_session(), server.server.monitoring.address
    session.init_targets(IMAGE, BOXES)
    session.track(IMAGE)
    with pytest.raises(InvalidInput):
        session.track(b"garbage")
    for name, labels, value in [
        ("frames_total", {"outcome": "tracked"}, 1),
        ("frames_total", {"outcome": "invalid"}, 1),
        ("frame_latency_seconds_count", {}, 1),
        ("frame_stage_seconds_count", {}, 3),
        ("batch_frames_sum", {}, 1),
        ("sessions", {}, 1),
        ("targets", {}, 2),
    ]:
        assert scrape_metric(address, f"siamfast_{name}", **labels) == value, name
    assert scrape_metric(address, "siamfast_engine_busy_seconds_total") > 0
    assert session.id not in fetch_text(f"http://{address}/metrics")


def test_drain_completes_accepted_frames_and_sends_a_handoff(serve):
    old, new, tracker = serve(metrics_listen="127.0.0.1:0"), serve(), create_reference_tracker()
    stream = old.open_session_stream()
    stream.send_and_receive(
        image=create_raw_image(IMAGE), add_targets=create_new_targets(), skip_tracking=True
    )
    tracker.init_targets(IMAGE, BOXES)
    with old.engine.block_steps():
        for frame in range(6):
            stream.send(image=create_raw_image(SCENE.render_frame(frame)))
        old.wait_for_metric("queued_bytes", 4 * IMAGE.nbytes)
        old.drain()
        wait_until(lambda: get_readiness(old) == "503", "/ready to return 503")
    assert [stream.receive().frame_id for _ in range(4)] == [0, 1, 2, 3]
    snapshot = stream.receive().handoff.snapshot
    with expect_rpc_error("UNAVAILABLE", "shutting down"):
        stream.receive()

    response = new.open_session_stream(snapshot=snapshot).send_and_receive(
        image=create_raw_image(SCENE.render_frame(4))
    )
    *_, expected = tracker.track_stream(SCENE.render_frames(5))
    assert response.frame_id == 4
    assert_same_targets(result_from_proto(response), expected, atol=1)
    assert new.get_metric("targets") == 2
    with expect_rpc_error("RESOURCE_EXHAUSTED"):
        serve(max_targets=1).open_session_stream(snapshot=snapshot)


def test_handoff_omits_thumbnails_only_if_they_exceed_max_message_bytes(serve):
    def get_handoff_snapshot(**settings):
        server = serve(**settings)
        stream = server.open_session_stream()
        stream.send_and_receive(image=create_raw_image(IMAGE), add_targets=create_new_targets())
        for frame_index in range(1, 30):
            stream.send_and_receive(image=create_raw_image(SCENE.render_frame(frame_index)))
        server.drain()
        return stream.receive().handoff.snapshot

    max_message_bytes = len(get_handoff_snapshot()) - 1000
    assert max_message_bytes > IMAGE.nbytes + 1000
    snapshot = get_handoff_snapshot(max_message_bytes=max_message_bytes)
    stream = serve(max_message_bytes=max_message_bytes).open_session_stream(snapshot=snapshot)
    response = stream.send_and_receive(image=create_raw_image(SCENE.render_frame(30)))
    assert (response.frame_id, list(response.targets.ids)) == (30, [1, 2])


def test_a_drain_ends_at_its_deadline(serve):
    server = serve(drain_timeout_s=0.1)
    stream = server.open_session_stream()
    with server.engine.block_steps():
        stream.send(image=create_raw_image(SMALL_IMAGE))
        assert server.engine.step_blocked.wait(60)
        server.drain().result(60)
        with expect_rpc_error("UNAVAILABLE"):
            stream.receive()


def test_open_health_watch_gets_not_serving_and_does_not_delay_the_drain(serve):
    server = serve(drain_timeout_s=3600)
    watch = health_pb2_grpc.HealthStub(server.create_channel()).Watch(
        health_pb2.HealthCheckRequest(), 60
    )
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    draining = server.drain()
    assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
    with expect_rpc_error("UNAVAILABLE", "shutting down"):
        next(watch)
    draining.result(60)


def has_ipv6_loopback():
    with suppress(OSError), socket.create_server(("::1", 0), family=socket.AF_INET6):
        return True
    return False


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
@pytest.mark.parametrize("client_host", ["127.0.0.1", "[::1]"])
def test_wildcard_addresses_accept_both_ip_versions(serve, wildcard, client_host):
    if client_host == "[::1]" and not has_ipv6_loopback():
        pytest.skip("needs IPv6")
    server = serve(listen=f"{wildcard}:0", metrics_listen=f"{wildcard}:0", token="secret")
    assert (
        fetch_text(f"http://{client_host}:{server.server.monitoring.server_port}/ready") == "200 OK"
    )
    with Client(server.address.replace(wildcard, client_host), token="secret") as client:
        assert client.server_info().version


@pytest.mark.parametrize("wildcard", ["0.0.0.0", "[::]"])
def test_probe_succeeds_on_a_host_without_ipv6(serve, monkeypatch, wildcard):
    monkeypatch.setattr(socket, "has_ipv6", False)
    monitoring = serve(metrics_listen=f"{wildcard}:0").server.monitoring
    monkeypatch.setenv("SIAMFAST_METRICS_LISTEN", monitoring.address)
    assert (monitoring.socket.family, probe.main()) == (socket.AF_INET, 0)
