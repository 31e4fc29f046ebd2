"""The GPU code path through `Engine.step`, on a CPU except in the tests marked `cuda`."""

import logging
import threading
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from siamfast_core.devices import CPU
from siamfast_core.sequences import find_sequences
from siamfast_model import Detections, Engine, Frame, Job, Request, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.modeling.queries import QUERY_SIZE
from siamfast_model.modeling.step import TileStep
from siamfast_model.runtime.backends.cuda_graph import CudaGraphRunner
from siamfast_model.runtime.backends.torch.batching import CUDA_BATCHING
from siamfast_model.runtime.backends.torch.runner import TorchRunner
from siamfast_model.runtime.backends.torch.stream_context import StreamContext
from siamfast_model.weights.files import load_weights
from siamfast_testing.scenes import Scene

SCENE = Scene(320, 240, 3, seed=1)


def create_cuda_like_engine(max_tile_count=256, runner_class=TorchRunner):
    """Return a CPU engine with CUDA's stream contexts and buckets, up to `max_tile_count`."""
    engine = Engine(device="cpu", precision="fp32")
    batching = CUDA_BATCHING._replace(max_batch_pixels=max_tile_count * 64**2)
    engine.runner = runner_class(engine.runner.network, CPU, "fp32", batching)
    return engine


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        # Views and copies launch nothing that depends on a shape.
        if not function.is_view and function is not torch.ops.aten.copy_.default:
            self.counts[function, *(a.shape for a in args if isinstance(a, torch.Tensor))] += 1
        return function(*args, **kwargs or {})


def record_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "weights", ["siamfast", "siammt", "tests/model/version_2/weights.safetensors"]
)
def test_fp16_step_never_synchronizes_and_decodes_boxes_in_fp32(device, weights):
    """Tensors on `meta` have no values, so any host synchronization fails, as in a capture."""
    network = load_weights(weights).load_network().cast_parameters(torch.float16).to(device)
    predictions, templates = TileStep(network)(
        torch.zeros(
            4,
            network.config.tile_size,
            network.config.tile_size,
            3,
            dtype=torch.uint8,
            device=device,
        ),
        torch.zeros(4, 2, network.config.template_size, dtype=torch.float16, device=device),
        torch.ones(4, QUERY_SIZE, device=device),
    )
    assert (predictions.device.type, predictions.dtype) == (device, torch.float32)
    assert (templates.device.type, templates.dtype) == (device, torch.float16)


def test_a_cpu_and_a_gpu_get_the_same_tiles_for_the_same_session(engine, monkeypatch):
    tracker, gpu = Tracker(engine=engine), create_cuda_like_engine()
    tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
    list(tracker.track_stream(SCENE.render_frames(4)))
    snapshot, inputs = engine.create_snapshot(tracker._state), []
    for backend in (engine, gpu):
        calls = record_calls(monkeypatch, backend.runner, "execute_tiles")
        request = Request.from_frame(Frame(None, detections=Detections([[5, 5, 45, 45]], [0.9])))
        backend.step([Job(backend.restore_snapshot(snapshot), request, SCENE.render_frame(4))])
        [(crop, queries, _)] = calls
        tiles = np.empty((len(queries), 64, 64, 3), np.uint8)
        crop(slice(0, len(queries)), tiles)
        inputs.append((tiles, queries))
    assert len(tiles) == 4 and all(map(np.array_equal, *inputs))


def test_warm_up_covers_every_shape_of_eight_real_streams(shared_data):
    engine = create_cuda_like_engine()
    sequences = [
        sequence
        for sequence in find_sequences(shared_data / "eval")
        if sequence.detections is not None
    ]
    streams = [
        (islice(sequence.read_frames(), 20), sequence.detections.group_by_frame())
        for sequence in (sequences * 2)[:8]
    ]
    states, counts = [engine.create_session() for _ in streams], set()
    engine.runner.template_pool.reserve_capacity(4096)
    with OperationCounter() as warm_up:
        engine.warm_up()
    with OperationCounter() as tracking:
        for frame in range(20):
            jobs = []
            for stream_index, (state, (images, rows)) in enumerate(
                zip(states, streams, strict=True)
            ):
                detected_frame = frame - stream_index % 3
                detections = (
                    rows[detected_frame].to_detections(detected_frame)
                    if detected_frame % 4 == stream_index % 4 and detected_frame in rows
                    else None
                )
                request = Request.from_frame(Frame(None, detections=detections))
                removed = state.ids[: frame % 7 == stream_index]
                jobs.append(Job(state, request._replace(remove_ids=removed), next(images)))
            states = [outcome.state for outcome in engine.step(jobs)]
            counts.add(sum(map(len, states)))
    assert len(counts) > 10 and tracking.counts
    assert tracking.counts.keys() <= warm_up.counts.keys()


@pytest.mark.parametrize(("delay_frames", "expected_calls"), [(None, 1), (0, 1), (6, 5)])
def test_device_calls_and_waits_do_not_grow_with_the_sessions(
    monkeypatch, delay_frames, expected_calls
):
    engine = create_cuda_like_engine(1024)
    tracker = Tracker(engine=engine)
    tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0)[:1])
    list(tracker.track_stream(SCENE.render_frames(8)))
    request = Request(track=True)
    if delay_frames is not None:
        detections = Detections(
            SCENE.get_boxes(8 - delay_frames), [0.9] * 3, frame_id=8 - delay_frames
        )
        request = Request.from_frame(Frame(None, detections=detections))
        request = request._replace(new_boxes=np.float32([[5, 5, 30, 30]]))
    calls = [
        record_calls(monkeypatch, StreamContext, name)
        for name in ("upload_inputs", "download_predictions", "synchronize_stream")
    ]
    calls.append(record_calls(monkeypatch, TorchRunner, "_launch_step"))
    for sessions in (1, 4, 24):
        outcomes = engine.step([Job(tracker._state, request, SCENE.render_frame(8))] * sessions)
        assert {len(outcome.result) for outcome in outcomes} == {1 if delay_frames is None else 4}
        assert [len(arguments) for arguments in calls] == [expected_calls] * 4
        for arguments in calls:
            arguments.clear()


def test_two_concurrent_steps_equal_their_sequential_runs():
    barrier = threading.Barrier(2, timeout=60)

    class BarrierRunner(TorchRunner):
        def _launch_step(self, context, bucket):
            barrier.wait()
            super()._launch_step(context, bucket)

    def track_scene(engine, seed, results):
        scene, tracker = Scene(320, 240, 3, seed=seed), Tracker(engine=engine)
        tracker.init_targets(scene.render_frame(0), scene.get_boxes(0))
        results[seed] = list(tracker.track_stream(scene.render_frames(6)))[-1].boxes

    concurrent_boxes, sequential_boxes, engine = (
        {},
        {},
        create_cuda_like_engine(runner_class=BarrierRunner),
    )
    threads = [
        threading.Thread(target=track_scene, args=(engine, seed, concurrent_boxes))
        for seed in (0, 1)
    ]
    for thread in threads:
        thread.start()
    for seed, thread in enumerate(threads):
        thread.join()
        track_scene(create_cuda_like_engine(), seed, sequential_boxes)
    np.testing.assert_allclose(
        [concurrent_boxes[0], concurrent_boxes[1]],
        [sequential_boxes[0], sequential_boxes[1]],
        atol=0.01,
    )


def fail_capture(forward):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("capture", "warning"),
    [
        (lambda forward: forward, None),
        (fail_capture, "not permitted"),
        (lambda _: lambda: None, "differs"),
    ],
)
def test_failed_graph_capture_logs_a_warning_and_falls_back_to_eager(caplog, capture, warning):
    engine = create_cuda_like_engine(32, CudaGraphRunner)
    engine.runner._capture_graph = lambda _, forward: capture(forward)
    with caplog.at_level(logging.WARNING):
        engine.warm_up()
    assert engine.runner.has_all_graphs == (warning is None) == (not caplog.text)
    assert (warning or "") in caplog.text
    tracker = Tracker(engine=engine)
    tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
    assert (
        compute_corner_iou(tracker.track(SCENE.render_frame(1)).boxes, SCENE.get_boxes(1)) > 0.8
    ).all()


@pytest.mark.cuda
@pytest.mark.parametrize("weights", ["siamfast", "siammt"])
def test_a_gpu_captures_every_bucket_and_again_when_its_pool_has_grown(weights):
    engine = Engine(weights, "cuda")
    engine.warm_up(100)
    assert engine.runner.has_all_graphs
    tracker = Tracker(engine=engine)
    tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
    engine.runner.template_pool.reserve_capacity(2 * engine.runner.template_pool.capacity)
    assert (
        compute_corner_iou(tracker.track(SCENE.render_frame(1)).boxes, SCENE.get_boxes(1)) > 0.7
    ).all()


def test_torch_out_of_memory_error_is_raised_as_memory_error(monkeypatch):
    def fail_step(*_):
        raise torch.OutOfMemoryError("injected")

    tracker = Tracker(engine=create_cuda_like_engine(16))
    with monkeypatch.context() as patch:
        patch.setattr(TileStep, "forward", fail_step)
        # One more failure than there are stream contexts, which must be released each time.
        for _ in range(CUDA_BATCHING.steps_in_flight + 1):
            with pytest.raises(MemoryError, match="injected"):
                tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0))
    assert tracker.init_targets(SCENE.render_frame(0), SCENE.get_boxes(0)).tolist() == [1, 2, 3]
