"""The whole-frame model's torch runners, on a CPU except in the tests marked `cuda`."""

import logging
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from siamfast_model import Detections, Engine, Job, Request, Tracker
from siamfast_model.modeling.architectures.fpn import pooler
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.architectures.fpn.frame_sizes import (
    count_pyramid_cells,
    list_padded_sizes,
    select_padded_size,
)
from siamfast_model.modeling.architectures.fpn.queries import PYRAMID_QUERY_SIZE
from siamfast_model.modeling.architectures.fpn.step import BackboneStep, HeadStep
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.backends.cuda_graph import CudaGraphFrameRunner
from siamfast_model.runtime.backends.torch.batching import MAX_FRAMES_PER_BATCH
from siamfast_model.runtime.frame_runner import InputFrame
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR
from siamfast_testing.scenes import Scene
from tests.model.fpn_models import (
    TINY_CONFIG,
    SampleFrame,
    create_sample_frame,
    create_tiny_engine,
    create_tiny_network,
    execute_samples,
    save_tiny_weights,
)

NO_REGIONS = np.empty((0, 4), np.float32)
MIXED_SIZES = [(320, 240), (200, 160), (640, 480), (1280, 720), (300, 200), (240, 600)]


@pytest.fixture
def fpn_engine():
    return create_tiny_engine()


@pytest.fixture
def backbone_shapes(monkeypatch):
    """The (V, H, W) of every backbone call."""
    shapes, forward = [], BackboneStep.forward

    def record_shape(step, frames):
        shapes.append(tuple(frames.shape[:3]))
        return forward(step, frames)

    monkeypatch.setattr(BackboneStep, "forward", record_shape)
    return shapes


def create_mixed_samples():
    return [
        create_sample_frame(*size, 2 + 3 * index, index) for index, size in enumerate(MIXED_SIZES)
    ]


@pytest.mark.parametrize("target_count", [1, 20])
def test_a_batch_of_frames_has_one_backbone_call(fpn_engine, backbone_shapes, target_count):
    scene = Scene(320, 240, target_count, object_size=20)
    request = Request.from_new_targets(scene.get_boxes(0))
    jobs = [Job(fpn_engine.create_session(), request, scene.render_frame(0)) for _ in range(3)]
    states = [outcome.state for outcome in fpn_engine.step(jobs)]
    # The session without targets has no region, and the new target uses the tracked frame.
    request = Request(track=True)._replace(new_boxes=np.float32([[5, 5, 30, 30]]))
    jobs = [Job(state, request, scene.render_frame(1)) for state in states]
    jobs.append(Job(fpn_engine.create_session(), Request(track=True), scene.render_frame(1)))
    outcomes = fpn_engine.step(jobs)
    assert [len(outcome.result) for outcome in outcomes] == [target_count + 1] * 3 + [0]
    assert backbone_shapes == [(3, 241, 321)] * 2


def test_detections_use_the_features_of_the_tracked_frame(fpn_engine, backbone_shapes):
    scene, tracker = Scene(320, 240, 3), Tracker(engine=fpn_engine)
    tracker.init_targets(scene.render_frame(0), scene.get_boxes(0)[:1])
    result = tracker.track(
        scene.render_frame(1), detections=Detections(scene.get_boxes(1), [0.9] * 3)
    )
    assert result.ids.tolist() == [1, 2, 3]
    assert backbone_shapes == [(1, 241, 321)] * 2


def test_small_and_large_targets_in_one_frame_use_different_levels(fpn_engine, monkeypatch):
    levels, assign_levels = [], pooler.assign_levels
    monkeypatch.setattr(
        pooler, "assign_levels", lambda sizes: levels.append(assign_levels(sizes)) or levels[-1]
    )
    boxes = [[300, 200, 300 + side, 200 + side] for side in (20, 45, 90, 180)]
    Tracker(engine=fpn_engine).init_targets(Scene(640, 480, 1).render_frame(0), boxes)
    assert levels[0][:4].tolist() == [1, 2, 3, 4]


def test_each_frame_equals_its_unbatched_run_in_a_batch_of_mixed_sizes(fpn_engine, backbone_shapes):
    samples = create_mixed_samples()
    samples += [create_sample_frame(160, 120, 1, seed) for seed in range(MAX_FRAMES_PER_BATCH)]
    batched_tables = execute_samples(fpn_engine.runner, samples)
    assert 1 < max(count for count, _, _ in backbone_shapes) <= MAX_FRAMES_PER_BATCH
    for sample, actual in zip(samples, batched_tables, strict=True):
        [expected] = execute_samples(fpn_engine.runner, [sample])
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    # The comparison is meaningful only if the outputs depend on the pixels.
    [other] = execute_samples(fpn_engine.runner, [samples[-1]._replace(image=samples[-2].image)])
    assert np.abs(other - batched_tables[-1])[:, :4].max() > 0.05


def test_a_4k_frame_is_encoded_as_its_area_downscaled_copy(backbone_shapes):
    runner = create_tiny_engine(config=replace(TINY_CONFIG, max_frame_pixels=480 * 270)).runner
    pixels = np.random.default_rng(0).integers(0, 256, (2160, 3840, 3), np.uint8)
    regions = np.float32([[1000, 800, 200, 320], [3800, 2100, 640, 400]])
    [actual] = execute_samples(runner, [SampleFrame(ScaledImage.from_array(pixels), regions)])
    assert set(backbone_shapes) == {(1, 273, 481)}
    downscaled = cv2.resize(pixels, (480, 270), interpolation=cv2.INTER_AREA)
    history_frame = SampleFrame(ScaledImage(downscaled, (3840, 2160)), regions)
    np.testing.assert_array_equal(actual, *execute_samples(runner, [history_frame]))
    small_frame = SampleFrame(ScaledImage.from_array(downscaled), regions / 8)
    [expected] = execute_samples(runner, [small_frame])
    expected[:, :4] *= 8
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@given(st.integers(1, 2**15), st.integers(1, 2**15), st.integers(64 * 64, 4096 * 2160))
def test_every_frame_fits_a_bounded_bucket_without_upscaling(width, height, max_pixels):
    config = FpnConfig(max_frame_pixels=max_pixels)
    size = config.compute_input_size((width, height), NO_REGIONS)
    assert 1 <= size[0] <= width and 1 <= size[1] <= height
    assert (size[0] - 0.5) * (size[1] - 0.5) <= max_pixels or min(size) == 1
    padded_size = select_padded_size(size, max_pixels)
    assert [side % 16 for side in padded_size] == [1, 1]
    assert math.prod(side - 17 for side in padded_size) <= max_pixels
    assert len(list_padded_sizes(max_pixels)) <= 14
    assert 4 * count_pyramid_cells(padded_size) < 2**24


@pytest.mark.parametrize("size", [(640, 480), (854, 480), (1280, 720), (1920, 1080), (1080, 1920)])
def test_common_sizes_keep_their_resolution_with_little_padding(size):
    config = FpnConfig()
    assert config.compute_input_size(size, NO_REGIONS) == size
    assert math.prod(select_padded_size(size, config.max_frame_pixels)) < 1.02 * math.prod(size)


@pytest.mark.parametrize("size", [(10, 6), (20, 12)])
def test_frames_are_padded_with_the_mean_color(size):
    frame = InputFrame(ScaledImage.from_array(np.full((12, 20, 3), 7, np.uint8)), size, None)
    expected = np.full((17, 33, 3), PIXEL_MEAN_BGR, np.uint8)
    expected[: size[1], : size[0]] = 7
    frame.write_pixels(actual := np.zeros_like(expected))
    np.testing.assert_array_equal(actual, expected)


def test_a_session_moves_between_the_two_models_with_its_ids(engine, fpn_engine):
    scene = Scene(320, 240, 3)
    request = Request.from_new_targets(scene.get_boxes(0))
    [outcome] = engine.step([Job(engine.create_session(next_id=7), request, scene.render_frame(0))])
    for source, destination in ((engine, fpn_engine), (fpn_engine, engine)):
        state = destination.restore_snapshot(source.create_snapshot(outcome.state))
        [outcome] = destination.step([Job(state, Request(track=True), scene.render_frame(0))])
        assert outcome.result.ids.tolist() == [7, 8, 9]
        np.testing.assert_allclose(outcome.result.boxes, scene.get_boxes(0), atol=0.5)
        assert (outcome.result.scores > 0.5).all()


def test_late_detections_take_their_templates_from_the_detected_frame(fpn_engine, monkeypatch):
    scene, tracker = Scene(640, 360, 2), Tracker(engine=fpn_engine)
    monkeypatch.setattr(
        fpn_engine.runner, "execute_frames", spy := Mock(wraps=fpn_engine.runner.execute_frames)
    )
    for index in range(4):
        tracker.track(scene.render_frame(index), frame_id=index)
    assert not spy.called
    detections = Detections(scene.get_boxes(1), [0.9] * 2, frame_id=1)
    result = tracker.track(scene.render_frame(4), frame_id=4, detections=detections)
    assert result.ids.tolist() == [1, 2] and np.isfinite(result.boxes).all()
    images = [frame.source.pixels for call in spy.call_args_list for frame in call.args[0]]
    np.testing.assert_array_equal(
        [images[0], images[-1]], [scene.render_frame(1), scene.render_frame(4)]
    )


class HostTensorRecorder(TorchDispatchMode):
    """Records the operations that take a host tensor, which a capture cannot copy."""

    def __init__(self):
        super().__init__()
        self.functions = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if any(isinstance(value, torch.Tensor) and value.is_cpu and value.ndim for value in args):
            self.functions.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_fp16_steps_never_use_the_host(device):
    """Tensors on `meta` have no values, so any host synchronization fails, as in a capture."""
    network = create_tiny_network().cast_parameters(torch.float16).to(device)
    frames = torch.zeros(2, 33, 49, 3, dtype=torch.uint8, device=device)
    templates = torch.zeros(4, 2, TINY_CONFIG.template_size, dtype=torch.float16, device=device)
    queries = torch.ones(4, PYRAMID_QUERY_SIZE, device=device)
    with HostTensorRecorder() as recorder:
        table = BackboneStep(network)(frames)
        predictions, templates = HeadStep(network)(table, templates, queries)
    assert not recorder.functions
    assert table.shape == (2 * count_pyramid_cells((49, 33)), TINY_CONFIG.channels)
    assert predictions.dtype == torch.float32
    assert table.dtype == templates.dtype == torch.float16


@pytest.mark.parametrize("failure", [None, "backbone", "heads"])
def test_graphs_are_verified_and_fall_back_to_eager(fpn_engine, caplog, failure):
    runner, captures = create_tiny_engine(CudaGraphFrameRunner).runner, []

    def capture_graph(_, run_eagerly):
        captures.append("backbone" if "backbone" in run_eagerly.__qualname__ else "heads")
        return (lambda: None) if captures[-1] == failure else run_eagerly

    runner._capture_graph = capture_graph
    with caplog.at_level(logging.WARNING):
        runner.warm_up(10)
    assert runner.has_all_graphs == (failure is None) == ("differs" not in caplog.text)
    samples = [create_sample_frame(320, 240, 2, seed) for seed in range(2)]
    np.testing.assert_array_equal(
        execute_samples(runner, samples), execute_samples(fpn_engine.runner, samples)
    )
    assert runner.graph_count == len(captures) - (failure is not None)


@pytest.mark.cuda
def test_gpu_graphs_match_the_cpu_with_two_steps_in_flight_and_a_growing_pool(tmp_path):
    weights, samples = save_tiny_weights(tmp_path), create_mixed_samples()
    expected = np.concatenate(execute_samples(Engine(weights, "cpu", "fp32").runner, samples))
    runner = Engine(weights, "cuda").runner
    runner.warm_up(100)
    assert runner.has_all_graphs
    for _ in range(2):
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(execute_samples, [runner] * 6, [samples] * 6))
        for actual in map(np.concatenate, results):
            np.testing.assert_allclose(
                actual[:, PREDICTION_SIZE:], expected[:, PREDICTION_SIZE:], atol=0.02
            )
            # With random weights, fp16 changes the best proposal of some rows.
            box_errors = np.abs(actual - expected)[:, :4].max(1) / expected[:, 2:4].max(1)
            assert np.percentile(box_errors, 75) < 0.01
        assert runner._is_capture_enabled and runner.graph_count
        runner.template_pool.reserve_capacity(2 * runner.template_pool.capacity)
