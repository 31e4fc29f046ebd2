"""Batches, precisions, template slots and resumption from snapshots."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

from siamfast_core.errors import Overloaded, Unavailable
from siamfast_model import Engine, Job, Outcome, Request
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene

SCENES = [
    Scene(320, 240, 4, seed=1),
    Scene(320, 240, 4, seed=2),
    Scene(161, 203, 9, object_size=20, seed=3),
    Scene(640, 360, 2, seed=4),
]


def track_scenes(engine, scenes, frames, states=None):
    if states is None:
        jobs = [
            Job(
                engine.create_session(),
                Request.from_new_targets(scene.get_boxes(0)),
                scene.render_frame(0),
            )
            for scene in scenes
        ]
        states = [outcome.state for outcome in engine.step(jobs)]
    for frame in frames:
        images = [scene.render_frame(frame) for scene in scenes]
        outcomes = engine.step(
            [
                Job(state, Request(track=True), image)
                for state, image in zip(states, images, strict=True)
            ]
        )
        states = [outcome.state for outcome in outcomes]
    return outcomes


@pytest.fixture(scope="module")
def snapshot(engine):
    return engine.create_snapshot(track_scenes(engine, SCENES[:1], [1])[0].state)


@pytest.mark.parametrize("weights", ["siamfast", "siammt"])
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_each_session_in_a_batch_gets_the_boxes_of_its_unbatched_run(weights, precision):
    engine = Engine(weights, "cpu", precision)
    for scene, batched in zip(SCENES, track_scenes(engine, SCENES, range(1, 8)), strict=True):
        [unbatched] = track_scenes(engine, [scene], range(1, 8))
        np.testing.assert_allclose(batched.result.boxes, unbatched.result.boxes, atol=0.05)


def test_step_does_not_modify_its_input_state(engine):
    [before] = track_scenes(engine, SCENES[:1], [1])
    first, second = (track_scenes(engine, SCENES[:1], [2, 3], [before.state])[0] for _ in range(2))
    assert np.array_equal(first.result.boxes, second.result.boxes)


def test_step_frees_the_template_slots_that_no_state_retains(engine, monkeypatch):
    pool, leases = engine.runner.template_pool, []
    allocate_slots = pool.allocate_slots

    def record_lease(slot_count):
        leases.append(allocate_slots(slot_count))
        return leases[-1]

    monkeypatch.setattr(pool, "allocate_slots", record_lease)
    [outcome] = track_scenes(engine, SCENES[:1], [1])
    assert np.array_equal(outcome.state.lease.slots, outcome.state.tracks.template_slots)
    monkeypatch.setattr(engine.runner, "execute", Mock(side_effect=MemoryError))
    with pytest.raises(MemoryError):
        track_scenes(engine, SCENES[:1], [2], [outcome.state])
    assert [len(lease.slots) for lease in leases] == [0, 0, 0]


def test_rejected_job_does_not_affect_the_others(engine):
    image, boxes = SCENES[0].render_frame(0), SCENES[0].get_boxes(0)
    jobs = [
        Job(engine.create_session(), Request.from_new_targets(boxes), image, limit)
        for limit in (3, 4)
    ]
    assert [type(outcome) for outcome in engine.step(jobs)] == [Overloaded, Outcome]


@pytest.mark.parametrize(
    ("device", "precision"),
    [("cpu", "int8"), ("cpu", "bf16"), pytest.param("cuda", "fp16", marks=pytest.mark.cuda)],
)
def test_reduced_precision_gives_nearly_the_same_boxes(device, precision):
    [exact] = track_scenes(Engine(device="cpu", precision="fp32"), SCENES[:1], range(1, 4))
    [reduced] = track_scenes(Engine(device=device, precision=precision), SCENES[:1], range(1, 4))
    assert (compute_corner_iou(exact.result.boxes, reduced.result.boxes) > 0.95).all()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_cuda_without_a_gpu_raises_unavailable():
    with pytest.raises(Unavailable, match="cannot use device cuda"):
        Engine(device="cuda")


@pytest.mark.parametrize("weights", ["siamfast", "siammt"])
def test_restored_session_continues_like_the_original(weights):
    engine = Engine(weights)
    [before] = track_scenes(engine, SCENES[:1], range(1, 5))
    restored = engine.restore_snapshot(engine.create_snapshot(before.state))
    expected, resumed = (
        track_scenes(engine, SCENES[:1], [5, 6], [state])[0] for state in (before.state, restored)
    )
    assert np.array_equal(resumed.result.boxes, expected.result.boxes)
    assert (resumed.result.frame_id, resumed.state.next_id) == (5, 5)
    assert len(engine.restore_snapshot(engine.create_snapshot(engine.create_session()))) == 0


def test_snapshot_over_max_targets_is_rejected(engine, snapshot):
    with pytest.raises(Overloaded, match="4 targets"):
        engine.restore_snapshot(snapshot, max_targets=3)


def test_snapshot_templates_are_extracted_again_with_different_weights(snapshot):
    other = Engine("siammt")
    [outcome] = track_scenes(other, SCENES[:1], range(2, 8), [other.restore_snapshot(snapshot)])
    assert outcome.result.ids.tolist() == [1, 2, 3, 4]
    assert (compute_corner_iou(outcome.result.boxes, SCENES[0].get_boxes(7)) > 0.6).all()
