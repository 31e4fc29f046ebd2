"""Installs from a wheel and a git URL serve and track, outside the checkout and offline."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from siamfast_core.sequences.mot import read_mot
from siamfast_testing.scenes import Scene
from siamfast_testing.server_process import ServerProcess

ROOT = Path(__file__).resolve().parents[2]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--quiet"]
# Python imports sitecustomize at start-up. gRPC has its own sockets, which this does not see.
NO_NETWORK = """
import sys

def reject_connections(event, arguments):
    if event == "socket.connect":
        raise OSError(f"tried to connect to {arguments[1]}")

sys.addaudithook(reject_connections)
"""


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A new repository of the working tree, so that uncommitted changes are tested too."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    copy = tmp_path_factory.mktemp("repository")
    names = run_command(
        "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT
    )
    for name in filter(lambda name: (ROOT / name).is_file(), names.split("\0")):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@localhost"
    environment = {"PATH": os.environ["PATH"]}
    for step in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        run_command(*git, *step, cwd=copy, env=environment)
    return copy


def install_package(requirement, prefix):
    """Install into a new environment that reuses the dependencies of this one."""
    venv.create(prefix, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    python = prefix / "bin" / "python"
    run_command(
        python, "-m", "pip", "install", *OFFLINE, "--ignore-installed", requirement, cwd=prefix
    )
    (packages / "sitecustomize.py").write_text(NO_NETWORK)
    origin = run_command(
        python, "-c", "import siamfast_core; print(siamfast_core.__file__)", cwd=prefix
    )
    assert Path(origin.strip()).is_relative_to(packages)
    return prefix / "bin" / "siamfast"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_serves_and_tracks(repository, write_sequence, tmp_path, source):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run_command(
            sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", tmp_path, repository
        )
        [requirement] = tmp_path.glob("*.whl")
    siamfast = install_package(requirement, tmp_path / "environment")

    scene = Scene(160, 120, 1, object_size=32)
    box = ",".join(map(str, scene.get_boxes(0)[0]))
    track = siamfast, "track", write_sequence(scene, 3) / "img1", "--box", box
    run_command(*track, "--mot", "local.txt", cwd=tmp_path)
    with ServerProcess(command=[siamfast, "serve"]) as server:
        run_command(*track, "--mot", "served.txt", "--server", server.address, cwd=tmp_path)
    for name in ("local.txt", "served.txt"):
        assert read_mot(tmp_path / name).boxes[-1] == pytest.approx(scene.get_boxes(2)[0], abs=8)
