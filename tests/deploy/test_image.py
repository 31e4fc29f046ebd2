"""A smoke test of a built image. It needs a Docker engine:

docker build -t siamfast:cpu --build-arg VARIANT=cpu .
SMOKE_IMAGE=siamfast:cpu pytest tests/deploy/test_image.py
"""

import os

import docker
import numpy as np
import pytest

from siamfast_client import Client
from siamfast_testing.polling import wait_until
from tests.server.harness import BOXES, IMAGE, SCENE

SMOKE_IMAGE = os.environ.get("SMOKE_IMAGE")
pytestmark = pytest.mark.skipif(
    not SMOKE_IMAGE, reason="needs a Docker engine: set SMOKE_IMAGE to a built CPU image"
)


@pytest.fixture
def start_container():
    engine, containers = docker.from_env(), []

    def run(**options):
        containers.append(engine.containers.run(SMOKE_IMAGE, detach=True, **options))
        return containers[-1]

    yield run
    for container in containers:
        container.remove(force=True)


def test_image_exits_without_access_control(start_container):
    container = start_container()
    assert container.wait(timeout=120)["StatusCode"] == 2
    assert b"--insecure" in container.logs()


def test_image_tracks_as_non_root_user_and_drains(start_container):
    container = start_container(
        environment={"SIAMFAST_TOKEN": "secret"},
        ports={"50051/tcp": ("127.0.0.1", None)},
        read_only=True,
        tmpfs={"/tmp": ""},
    )
    wait_until(lambda: container.reload() or container.health == "healthy", "the health check")
    assert container.exec_run("id -u").output.strip() == b"10001"
    port = container.ports["50051/tcp"][0]["HostPort"]
    with Client(f"127.0.0.1:{port}", token="secret") as client, client.session() as session:
        session.init_targets(IMAGE, BOXES)
        *_, last_result = session.track_stream(SCENE.render_frames(5))
    np.testing.assert_allclose(last_result.boxes, SCENE.get_boxes(4), atol=6)
    container.stop(timeout=25)
    assert container.wait()["StatusCode"] == 0
