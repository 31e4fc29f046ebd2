"""The proto, the chart, the alerts and the Compose file, through their own tools."""

import json
import os
import re
import shutil
import subprocess
import tomllib
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from siamfast_server.config import ServerConfig, get_flag_name, get_variable_name

ROOT = Path(__file__).parents[2]
IMAGE = "--set=image.repository=registry.example/siamfast"
ALL_FEATURES = [
    IMAGE,
    "--set=access.tokenSecret=tokens,access.tlsSecret=tls,access.requireClientCert=true",
    "--set=monitoring.serviceMonitor=true,monitoring.alerts=true,monitoring.dashboard=true",
    "--set=monitoring.labels.release=prometheus,autoscaling.enabled=true",
    "--set=runtimeClassName=nvidia",
    "--set-json=env.SIAMFAST_MAX_QUEUED_BYTES=8000000000",
]


def run_tool(tool, *arguments, **variables):
    if not shutil.which(tool):
        pytest.skip(f"needs {tool}")
    return subprocess.run(
        [tool, *arguments], cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )


def get_tool_output(tool, *arguments, **variables):
    result = run_tool(tool, *arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def render_chart(*settings):
    manifests = yaml.safe_load_all(
        get_tool_output("helm", "template", "a", "deploy/helm", *settings)
    )
    return {manifest["kind"]: manifest for manifest in manifests if manifest}


def test_the_proto_passes_buf_lint():
    assert get_tool_output("buf", "lint", "proto") == ""


def test_the_alerts_pass_their_promtool_tests():
    tests = "deploy/helm/monitoring/alerts_test.yml"
    assert "SUCCESS" in get_tool_output("promtool", "test", "rules", tests)


def test_the_chart_passes_helm_lint():
    assert "0 chart(s) failed" in get_tool_output(
        "helm", "lint", "--strict", "deploy/helm", *ALL_FEATURES
    )


def test_chart_fails_to_render_without_access_control():
    assert "access.tokenSecret" in run_tool("helm", "template", "deploy/helm", IMAGE).stderr


def test_chart_sets_gpu_secrets_and_grace_period():
    manifests = render_chart(*ALL_FEATURES)
    pod = manifests["Deployment"]["spec"]["template"]["spec"]
    [container] = pod["containers"]
    variables = {variable["name"]: variable["value"] for variable in container["env"]}
    assert set(variables) <= {get_variable_name(setting.name) for setting in fields(ServerConfig)}
    assert variables["SIAMFAST_MAX_QUEUED_BYTES"] == "8000000000"
    assert container["resources"]["limits"] == {"nvidia.com/gpu": 1, "memory": "11Gi"}
    assert pod["runtimeClassName"] == "nvidia"
    assert pod["terminationGracePeriodSeconds"] > float(variables["SIAMFAST_DRAIN_TIMEOUT_S"])
    files = [value for value in variables.values() if value.startswith("/")]
    mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
    assert len(files) == 4 and {os.path.dirname(file) for file in files} <= mounts
    assert {"HorizontalPodAutoscaler", "PodDisruptionBudget"} <= set(manifests)
    assert manifests["ServiceMonitor"]["metadata"]["labels"]["release"] == "prometheus"
    assert manifests["PrometheusRule"]["spec"]["groups"][0]["rules"]
    assert json.loads(manifests["ConfigMap"]["data"]["siamfast.json"])["panels"]


def test_the_chart_runs_without_a_gpu():
    manifests = render_chart(IMAGE, "--set=gpu=false,access.insecure=true")
    [container] = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert "nvidia.com/gpu" not in container["resources"]["limits"]
    assert {"name": "SIAMFAST_INSECURE", "value": "true"} in container["env"]


def test_compose_file_requires_a_token_and_publishes_only_on_loopback():
    files = ["-f", "deploy/compose/compose.yaml", "-f", "deploy/compose/gpu.yaml", "config"]
    assert "SIAMFAST_TOKEN" in run_tool("docker-compose", *files, SIAMFAST_TOKEN="").stderr
    services = yaml.safe_load(get_tool_output("docker-compose", *files, SIAMFAST_TOKEN="t"))[
        "services"
    ]
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        assert all(Path(volume["source"]).is_file() for volume in service.get("volumes", ()))


def test_the_operations_page_lists_every_setting():
    page = (ROOT / "docs" / "operations.md").read_text()
    assert [
        item.name for item in fields(ServerConfig) if get_flag_name(item.name) not in page
    ] == []


def test_chart_and_operations_page_have_the_package_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "deploy/helm/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (version, version)
    page = (ROOT / "docs/operations.md").read_text()
    assert set(re.findall(r"siamfast-([\d.]+)-py3", page)) == {version}


def test_nginx_listens_on_ipv4_and_ipv6():
    config = (ROOT / "deploy/nginx/siamfast.conf").read_text()
    assert re.findall(r"^ *listen (.*);", config, re.MULTILINE) == ["50051", "[::]:50051"]
