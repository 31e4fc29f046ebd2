"""The chart against a real Kubernetes API server, which has no nodes."""

import json
import shutil
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack

import pytest
import trustme

from siamfast_testing.network import find_free_address, find_free_port
from siamfast_testing.polling import wait_until
from tests.deploy.test_manifests import ALL_FEATURES, get_tool_output, render_chart

pytestmark = pytest.mark.skipif(
    not shutil.which("kube-apiserver"), reason="needs kube-apiserver and etcd: make tools"
)


class Cluster:
    def __init__(self, directory):
        self.directory, self.port, authority = directory, find_free_port(), trustme.CA()
        self.url = f"https://127.0.0.1:{self.port}"
        authority.cert_pem.write_to_path(directory / "ca.pem")
        certificate = authority.issue_cert("127.0.0.1")
        certificate.private_key_and_cert_chain_pem.write_to_path(directory / "server.pem")
        (directory / "tokens.csv").write_text("secret,admin,1,system:masters\n")
        tls = urllib.request.HTTPSHandler(
            context=ssl.create_default_context(cafile=directory / "ca.pem")
        )
        self._opener = urllib.request.build_opener(tls, urllib.request.ProxyHandler({}))

    def generate_commands(self):
        client_url, peer_url = f"http://{find_free_address()}", f"http://{find_free_address()}"
        yield [
            "etcd",
            "--listen-client-urls",
            client_url,
            "--advertise-client-urls",
            client_url,
            "--listen-peer-urls",
            peer_url,
        ]
        yield [
            "kube-apiserver",
            f"--etcd-servers={client_url}",
            f"--secure-port={self.port}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.0.0.0/24",
            "--token-auth-file=tokens.csv",
            "--tls-cert-file=server.pem",
            "--tls-private-key-file=server.pem",
            "--service-account-issuer=test",
            "--service-account-key-file=server.pem",
            "--service-account-signing-key-file=server.pem",
        ]

    def send_request(self, path, body=None):
        headers = {"Authorization": "Bearer secret", "Content-Type": "application/json"}
        request = urllib.request.Request(
            self.url + path, body and json.dumps(body).encode(), headers
        )
        with self._opener.open(request, timeout=30) as response:
            return json.load(response)

    def is_ready(self):
        try:
            return self.send_request("/api/v1/namespaces/default")
        except urllib.error.HTTPError as error:
            error.close()
        except OSError:
            pass
        return False


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    with ExitStack() as stack:
        for command in cluster.generate_commands():
            process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
            stack.callback(stack.enter_context(process).kill)
        wait_until(cluster.is_ready, "the API server")
        yield cluster


def test_chart_installs_and_pod_passes_the_restricted_security_policy(cluster):
    labels = {"pod-security.kubernetes.io/enforce": "restricted"}
    cluster.send_request("/api/v1/namespaces", {"metadata": {"name": "video", "labels": labels}})
    cluster.send_request(
        "/api/v1/namespaces/video/serviceaccounts", {"metadata": {"name": "default"}}
    )
    runtime = {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
    cluster.send_request("/apis/node.k8s.io/v1/runtimeclasses", runtime)
    # The Prometheus Operator's kinds are not installed here.
    settings = *ALL_FEATURES, "--set=monitoring.serviceMonitor=false,monitoring.alerts=false"
    access_flags = (
        f"--kube-apiserver={cluster.url}",
        f"--kube-ca-file={cluster.directory / 'ca.pem'}",
    )
    install_arguments = (
        "install",
        "siamfast",
        "deploy/helm",
        "--namespace=video",
        "--kube-token=secret",
    )
    get_tool_output(
        "helm",
        *install_arguments,
        *access_flags,
        *settings,
        KUBECONFIG=str(cluster.directory / "none"),
    )

    headless = cluster.send_request("/api/v1/namespaces/video/services/siamfast-pods")["spec"]
    assert (headless["clusterIP"], headless["ports"][0]["port"]) == ("None", 50051)
    pod = render_chart(*settings)["Deployment"]["spec"]["template"]
    pod["metadata"]["name"] = "one"
    assert (
        cluster.send_request("/api/v1/namespaces/video/pods", pod)["status"]["phase"] == "Pending"
    )
