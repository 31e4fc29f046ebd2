"""The int8 ONNX backend, which is the default on a CPU."""

import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.special import expit

from siamfast_core.devices import CPU
from siamfast_model import Engine, Tracker
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.queries import PREDICTION_SIZE, Predictions
from siamfast_model.modeling.step import TileStep
from siamfast_model.runtime.backends.onnx import export, graph_cache
from siamfast_model.runtime.backends.onnx.base import create_inference_session
from siamfast_model.runtime.backends.onnx.frame_runner import OnnxFrameRunner
from siamfast_model.runtime.backends.onnx.runner import OnnxRunner
from siamfast_model.runtime.backends.torch.frame_runner import TorchFrameRunner
from siamfast_model.runtime.backends.torch.sample_inputs import generate_sample_inputs
from siamfast_model.structures.boxes import from_corners
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.weights.files import SHIPPED_DIRECTORY, list_shipped_weights, load_weights
from siamfast_testing.scenes import Scene
from tests.model.fpn_models import (
    SampleFrame,
    create_sample_frame,
    execute_samples,
    save_tiny_weights,
)

CUSTOM_WEIGHTS = Path(__file__).parent / "version_2" / "weights.safetensors"


def run_graph_and_torch(graph, network):
    """Return the predictions of the graph and of torch, and then their templates."""
    inputs = generate_sample_inputs(network, 128)
    table, templates = create_inference_session(graph).run(None, inputs._asdict())
    expected_table, expected_templates = (
        tensor.numpy() for tensor in TileStep(network)(*map(torch.from_numpy, inputs))
    )
    return (
        Predictions.unpack(table),
        Predictions.unpack(expected_table),
        templates,
        expected_templates,
    )


def assert_graph_matches_torch(graph, network):
    """Bound the error of every output in every row."""
    actual, expected, templates, expected_templates = run_graph_and_torch(graph, network)
    box_errors = np.abs(actual.boxes - expected.boxes).max(1)
    assert np.percentile(box_errors, 90) < 0.15
    assert box_errors.max() < 1
    presence_errors = np.abs(actual.presence_logits - expected.presence_logits)
    assert np.percentile(presence_errors, 95) < 0.2
    assert presence_errors.max() < 0.4
    assert np.abs(actual.log_errors - expected.log_errors).max() < 0.25
    assert (actual.embeddings * expected.embeddings).sum(1).min() > 0.97
    correlations = [
        np.corrcoef(pair)[0, 1] for pair in zip(templates, expected_templates, strict=True)
    ]
    assert min(correlations) > 0.98
    assert np.corrcoef(templates.ravel(), expected_templates.ravel())[0, 1] > 0.99


def create_scene_samples():
    """Return frames of two sizes that every backend pads equally, with objects at four levels."""
    scenes = [Scene(320, 240, 6, object_size=size, seed=size) for size in (18, 40)]
    scenes += [Scene(640, 480, 3, object_size=size, seed=size) for size in (80, 170)]
    return [
        SampleFrame(ScaledImage.from_array(scene.render_frame(0)), from_corners(scene.get_boxes(0)))
        for scene in scenes
    ]


def assert_frame_runner_matches_torch(runner, network, tolerance_factor=1.0, box_percentile=100):
    """Bound the error of every output in every row. Box errors are relative to the sides."""
    samples, reference = create_scene_samples(), TorchFrameRunner(network, CPU, "fp32")
    actual, expected = (
        np.concatenate(execute_samples(item, samples)) for item in (runner, reference)
    )
    errors = np.abs(actual - expected) / tolerance_factor
    assert (
        np.percentile((errors[:, :4] / np.tile(expected[:, 2:4], 2)).max(1), box_percentile) < 0.05
    )
    assert errors[:, 4:8].max() < 0.5
    presence_errors = np.abs(expit(actual[:, 8]) - expit(expected[:, 8]))
    assert presence_errors.max() < 0.1 * tolerance_factor
    for columns in (slice(9, PREDICTION_SIZE), slice(PREDICTION_SIZE, None)):
        norms = np.linalg.norm([errors[:, columns], expected[:, columns]], axis=2)
        assert (norms[0] / norms[1]).max() < 0.25


@pytest.mark.parametrize("name", list_shipped_weights())
def test_shipped_graph_matches_its_weights_and_the_network_code(name):
    """If this fails, run `make graphs`."""
    weights = load_weights(name)
    graphs = [
        (SHIPPED_DIRECTORY / file_name).read_bytes()
        for file_name in graph_cache.list_file_names(weights)
    ]
    if isinstance(weights.config, FpnConfig):
        runner = OnnxFrameRunner(weights.config, *graphs)
        assert_frame_runner_matches_torch(runner, weights.load_network())
    else:
        assert_graph_matches_torch(*graphs, weights.load_network())
    assert not any(b"site-packages" in graph for graph in graphs)


def test_no_stale_graph_is_shipped():
    all_weights = map(load_weights, list_shipped_weights())
    expected_names = {
        name for weights in all_weights for name in graph_cache.list_file_names(weights)
    }
    assert {path.name for path in SHIPPED_DIRECTORY.glob("*.onnx")} == expected_names


def test_whole_frame_graphs_match_torch_and_are_served_without_torch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(export, "quantize_graph", spy := Mock(wraps=export.quantize_graph))
    weights = load_weights(save_tiny_weights(tmp_path))
    runner, network = Engine(weights.path, "cpu").runner, weights.load_network()
    # A random network has flat scores, so int8 changes the best proposal of some rows.
    assert_frame_runner_matches_torch(runner, network, box_percentile=50)
    fp32_graphs = [call.args[0].SerializeToString() for call in spy.call_args_list]
    assert_frame_runner_matches_torch(OnnxFrameRunner(weights.config, *fp32_graphs), network, 0.004)

    samples = [create_sample_frame(*size, 5) for size in [(90, 70), (1280, 720), (200, 333)]]
    for sample, actual in zip(samples, execute_samples(runner, samples), strict=True):
        np.testing.assert_allclose(actual, *execute_samples(runner, [sample]), atol=0.01)

    script = (
        "import sys; sys.modules['torch'] = None; from siamfast_model import Engine; "
        "Engine(sys.argv[1], 'cpu').warm_up()"
    )
    subprocess.run([sys.executable, "-c", script, weights.path], check=True)


def test_custom_weights_are_compiled_once_unless_the_cache_is_unwritable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    quantize_graph = Mock(wraps=export.quantize_graph)
    monkeypatch.setattr(export, "quantize_graph", quantize_graph)
    engine, scene = Engine(CUSTOM_WEIGHTS, "cpu"), Scene(160, 120, 2)
    assert isinstance(engine.runner, OnnxRunner)
    tracker = Tracker(engine=engine)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    assert np.isfinite(tracker.track(scene.render_frame(1)).boxes).all()
    [graph_path] = tmp_path.rglob("*.onnx")
    weights = load_weights(CUSTOM_WEIGHTS)
    fp32_graph, network = quantize_graph.call_args.args[0], weights.load_network()
    assert_graph_matches_torch(fp32_graph.SerializeToString(), network)
    # This network is nearly untrained, so its scores are flat and int8 changes some rows' argmax.
    actual, expected, *templates = run_graph_and_torch(graph_path.read_bytes(), network)
    assert np.median(np.abs(actual.boxes - expected.boxes)) < 0.15
    assert np.abs(actual.presence_logits - expected.presence_logits).max() < 0.2
    assert np.corrcoef(np.reshape(templates, (2, -1)))[0, 1] > 0.99

    monkeypatch.setattr(graph_cache, "_compile_graphs", lambda _: [b"compiled again"])
    assert graph_cache.load_graphs(weights) == [graph_path.read_bytes()]
    monkeypatch.setenv("XDG_CACHE_HOME", str(graph_path / "not a directory"))
    assert graph_cache.load_graphs(weights) == [b"compiled again"]


def test_template_pool_reuses_unleased_slots():
    engine, scene = Engine(device="cpu"), Scene(160, 120, 6)
    retained_tracker = Tracker(engine=engine)
    retained_tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
    expected_snapshot, capacity = (
        engine.create_snapshot(retained_tracker._state),
        engine.runner.template_pool.capacity,
    )
    for _ in range(20):
        tracker = Tracker(engine=engine)
        tracker.init_targets(scene.render_frame(5), scene.get_boxes(5))
        list(tracker.track_stream(map(scene.render_frame, range(6, 16))))
    assert engine.runner.template_pool.capacity == capacity < 20 * 10 * 6
    assert engine.create_snapshot(retained_tracker._state) == expected_snapshot
