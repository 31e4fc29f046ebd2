"""A real Prometheus and a real nginx, with the shipped configurations, against real servers."""

import json
import shutil
import subprocess
import urllib.error
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pytest

from benchmarks.drills.proxy import run_nginx
from siamfast_client import Client, InvalidInput
from siamfast_server.observability import probe
from siamfast_testing.network import fetch_text, find_free_address, find_free_port
from siamfast_testing.polling import wait_until
from tests.server.harness import (
    BOXES,
    IMAGE,
    SMALL_IMAGE,
    TrackerStub,
    create_new_targets,
    create_raw_image,
    grpc,
    pb,
)

DEPLOY = Path(__file__).parents[2] / "deploy"


def load_dashboard_queries():
    dashboard = json.loads((DEPLOY / "helm/monitoring/dashboard.json").read_text())
    queries = (target["expr"] for panel in dashboard["panels"] for target in panel["targets"])
    return {query.replace("$__rate_interval", "1m").replace("$instance", ".*") for query in queries}


def has_data(prometheus, query):
    try:
        response = json.loads(
            fetch_text(f"http://{prometheus}/api/v1/query?{urlencode({'query': query})}")
        )
    except urllib.error.HTTPError as error:
        error.close()
        return False
    except urllib.error.URLError:
        return False
    return any(series["value"][1] != "NaN" for series in response["data"]["result"])


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus")
def test_prometheus_gets_data_for_every_dashboard_query(serve, tmp_path):
    server, address = serve(metrics_listen="127.0.0.1:0", token="secret"), find_free_address()
    config = (DEPLOY / "compose/prometheus.yml").read_text().replace("15s", "200ms")
    config = config.replace("siamfast:9090", server.server.monitoring.address)
    (tmp_path / "prometheus.yml").write_text(config)
    shutil.copy(DEPLOY / "helm/monitoring/alerts.yml", tmp_path)
    with pytest.raises(InvalidInput):
        server.open_session()
    session, pending_queries = (
        server.create_client(token="secret").session(),
        load_dashboard_queries(),
    )
    assert len(pending_queries) >= 9

    def poll_queries():
        session.track(SMALL_IMAGE)
        pending_queries.difference_update(
            [query for query in pending_queries if has_data(address, query)]
        )
        return not pending_queries

    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=tmp_path) as prometheus:
        try:
            wait_until(poll_queries, "data for every query", timeout_s=60)
        finally:
            prometheus.kill()


@pytest.mark.skipif(not shutil.which("nginx"), reason="needs nginx")
def test_nginx_discovers_replicas_and_routes_by_session_id(serve):
    hosts, port = ["127.0.0.2"], find_free_port()
    replicas = [serve(listen=f"127.0.0.{n}:{port}") for n in (2, 3)]
    with run_nginx(hosts, port) as address, Client(address) as client:
        sessions = [client.session()]
        assert sessions[0].track(np.zeros((1080, 1920, 3), np.uint8)).frame_id == 0
        hosts.append("127.0.0.3")

        def is_routed_to_new_replica():
            with client.session():
                return replicas[1].get_metric("sessions")

        wait_until(is_routed_to_new_replica, "nginx to find the new replica", timeout_s=30)
        sessions += [client.session() for _ in range(8)]
        with grpc.insecure_channel(address) as channel:
            for session in sessions[1:] * 3:
                request = pb.InitTargetsRequest(
                    session_id=session.id,
                    image=create_raw_image(IMAGE),
                    targets=create_new_targets(ids=[1, 2]),
                )
                TrackerStub(channel).InitTargets(request, 60, [("x-session-id", session.id)])
        sessions[0].init_targets(IMAGE, BOXES)
        replicas[0].drain().result(60)
        assert sessions[0].track(IMAGE).ids.tolist() == [1, 2]
        assert all(session.track(IMAGE).frame_id == 0 for session in sessions[1:])
        assert replicas[1].get_metric("sessions") == 9


def test_image_health_check_reflects_server_readiness(serve, monkeypatch):
    server = serve(metrics_listen="127.0.0.1:0")
    monkeypatch.setenv("SIAMFAST_METRICS_LISTEN", server.server.monitoring.address)
    assert probe.main() == 0
    server.drain().result(60)
    assert probe.main() == 1
