"""The extra `[cpu]`: tracking and serving with torch, onnx and onnxscript blocked."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from siamfast_client import Client
from siamfast_testing.scenes import Scene
from siamfast_testing.server_process import ServerProcess

CUSTOM_WEIGHTS = Path(__file__).parents[1] / "model" / "version_3" / "weights.safetensors"
SCENE = Scene(160, 120, 2, object_size=32)
TRACK_IN_PROCESS = """
import sys

from siamfast_testing.scenes import Scene
from siamfast_core.cuda_driver import has_nvidia_gpu
from siamfast_model import Tracker

scene = Scene(160, 120, 1, object_size=32)
for weights in ("siamfast", "siammt"):
    tracker = Tracker(weights, "cpu" if has_nvidia_gpu() else "auto")
    tracker.engine.warm_up()
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    assert tracker.track(scene.render_frame(1)).ids.tolist() == [1]
print({"onnx", "onnxscript", "torch", "siamfast_model.runtime.memory"} & sys.modules.keys())
"""


@pytest.fixture
def block_torch(tmp_path, monkeypatch):
    """Make the imports fail in every descendant process, as if the packages were not installed."""
    (directory := tmp_path / "blocked").mkdir()
    for name in ("onnx", "onnxscript", "torch"):
        statement = f"raise ModuleNotFoundError('No module named {name}', name='{name}')"
        (directory / f"{name}.py").write_text(statement)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run_python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def run_command(*arguments):
    return run_python("-m", "siamfast_cli", *arguments)


def test_tracker_imports_no_torch_when_it_is_installed_and_does_not_configure_malloc():
    process = run_python("-c", TRACK_IN_PROCESS)
    assert (process.stdout, process.stderr) == ("set()\n", "")


def test_demo_and_track_run(block_torch, tmp_path):
    video_path, results_path = tmp_path / "demo.mp4", tmp_path / "results.txt"
    process = run_command("demo", "--max-frames=3", f"--output={video_path}")
    assert process.returncode == 0, process.stderr
    process = run_command("track", video_path, "--box=20,20,60,60", f"--mot={results_path}")
    assert process.returncode == 0, process.stderr
    assert results_path.read_text().startswith("1,1,")


@pytest.mark.skipif(sys.platform != "linux", reason="workers need Linux")
def test_workers_load_no_torch_when_the_server_process_does():
    flags = ["--workers", "2", "--precision", "fp32"]
    with ServerProcess(flags) as replica, Client(replica.address) as client:
        session = client.session()
        session.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
        assert session.track(SCENE.render_frame(1)).ids.tolist() == [1, 2]
        server = psutil.Process(replica.process.pid)
        has_torch = [
            any("libtorch" in mapping.path for mapping in process.memory_maps())
            for process in (server, *server.children())
        ]
    assert has_torch == [True, False, False]


@pytest.mark.parametrize(
    ("flag", "feature"),
    [
        ("--device=cuda", "device cuda:0"),
        ("--precision=fp32", "precision fp32"),
        (f"--weights={CUSTOM_WEIGHTS}", "compiling the weights"),
    ],
)
def test_feature_that_needs_torch_names_the_extra(block_torch, flag, feature):
    process = run_command(
        "serve", "--listen=127.0.0.1:0", "--metrics-listen=off", "--device=cpu", flag
    )
    [message] = process.stderr.splitlines()
    assert process.returncode == 2
    assert feature in message and 'pip install ".[server]"' in message


def test_import_siamfc_names_the_extra(block_torch, tmp_path):
    process = run_command("import-siamfc", tmp_path / "in.pth", tmp_path / "out.safetensors")
    [message] = process.stderr.splitlines()
    assert process.returncode == 2
    assert 'pip install ".[server]"' in message
