"""Tracking, serving and compiling write nothing in the home directory, telemetry included."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

SMALL_WEIGHTS = Path(__file__).resolve().parents[1] / "model" / "version_3" / "weights.safetensors"
TRACK_IN_PROCESS = """
import sys

from siamfast_testing.scenes import Scene
from siamfast_model import Tracker

scene = Scene(160, 120, 1, object_size=32)
tracker = Tracker(*sys.argv[1:], device="cpu")
tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
assert len(tracker.track(scene.render_frame(1)).ids) == 1
"""


@pytest.fixture
def home_directory(tmp_path):
    directory = tmp_path / "home"
    directory.mkdir()
    return directory


def run_python(home_directory, *arguments, **variables):
    # A minimal environment, because this process may already have set ORT_DISABLE_TELEMETRY.
    inherited = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    process = subprocess.run(
        [sys.executable, *arguments],
        env={**inherited, "HOME": str(home_directory), **variables},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stderr
    return process


def test_tracker_writes_nothing_in_home(home_directory):
    process = run_python(home_directory, "-c", TRACK_IN_PROCESS)
    assert list(home_directory.iterdir()) == []
    assert process.stderr == ""


def test_server_and_sdk_write_nothing_in_home(home_directory, tmp_path):
    output_path = tmp_path / "demo.mp4"
    flags = "--device=cpu", "--max-frames=2", f"--output={output_path}"
    run_python(home_directory, "-m", "siamfast_cli", "demo", *flags)
    assert output_path.stat().st_size > 0
    assert list(home_directory.iterdir()) == []


def test_compiling_weights_writes_only_the_cached_graph(home_directory, tmp_path):
    cache_directory = tmp_path / "cache"
    arguments = "-c", TRACK_IN_PROCESS, SMALL_WEIGHTS
    run_python(home_directory, *arguments, XDG_CACHE_HOME=str(cache_directory))
    assert list(home_directory.iterdir()) == []
    [graph_path] = (path for path in cache_directory.rglob("*") if path.is_file())
    assert graph_path.is_relative_to(cache_directory / "siamfast")
    assert graph_path.suffix == ".onnx"
