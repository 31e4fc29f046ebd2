"""The snapshot format: migration from version 2, round trips and validation."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import load, save

from siamfast_model import Detections, Engine, Frame, InvalidInput, Job, Request
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.tracking.state.status import DEPARTED, LOST, TENTATIVE, TRACKED
from siamfast_testing.scenes import Scene

FIXTURES = Path(__file__).parent / "version_3"
RELEASED = (FIXTURES / "all_statuses_snapshot.safetensors").read_bytes()
"""Snapshot format 2 from release 0.4.0, after frame 12 of `SCENE`, with even timestamps."""
WITH_THUMBNAILS = (FIXTURES / "thumbnails_snapshot.safetensors").read_bytes()
"""The same session with bursty timestamps, and with the optional fields of format 2."""
SCENE = Scene(320, 240, 3, seed=1)


def track_frame(engine, state, index, detections=None, timestamp_s=None):
    image = SCENE.render_frame(index)
    request = Request.from_frame(Frame(image, index, detections, timestamp_s))
    [outcome] = engine.step([Job(state, request, image)])
    return outcome


def replace_header(snapshot, **changes):
    arrays = load(snapshot)
    header = json.loads(arrays["header"].tobytes()) | changes
    return save(arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})


@pytest.fixture(scope="module")
def snapshot(engine):
    """`WITH_THUMBNAILS` in the current format version."""
    return engine.create_snapshot(engine.restore_snapshot(WITH_THUMBNAILS))


@pytest.mark.parametrize("is_bursty", [False, True])
def test_version_2_snapshot_resumes_with_the_result_of_release_0_4_0(is_bursty):
    engine = Engine("siamfast", "cpu", "fp32")
    state = engine.restore_snapshot(WITH_THUMBNAILS if is_bursty else RELEASED)
    assert state.tracks.status.tolist() == [TRACKED, TRACKED, DEPARTED, LOST, TENTATIVE]
    assert state.detector_timing == pytest.approx((12, 4, 6))
    assert state.options.retire_after_frames == 90
    assert state.clock.unreliable_frames == (63 if is_bursty else 0)
    assert {frame.thumbnail is not None for frame in state.history} == {is_bursty}
    for index in range(13, 18):
        late_detections = Detections(
            SCENE.get_boxes(index - 2), [0.9, 0.9, 0.6], [3, 0, 5], index - 2
        )
        timestamp_s = 100 + (index // 3 * 0.12 + index % 3 * 0.001 if is_bursty else index / 25)
        detections = late_detections if index in (14, 16) else None
        state, result, _ = track_frame(engine, state, index, detections, timestamp_s)
    for name, expected in json.loads((FIXTURES / "resumed_result.json").read_text()).items():
        np.testing.assert_allclose(getattr(result, name), expected, atol=0.02, err_msg=name)


def test_version_2_columns_are_migrated_by_position(engine):
    arrays = load(RELEASED)
    floats = arrays["floats"] = arrays["floats"].copy()
    floats[:, 20:27] = np.arange(1, 8) / 8
    floats[[0, 1, 4], 24] = 0
    tracks = engine.restore_snapshot(save(arrays)).tracks
    assert tracks.reentry_depth.tolist() == [0, 0, 5 / 8, 0, 0]
    assert tracks.reid_evidence.tolist() == [0, 0, 0, 5 / 8, 0]
    float_columns = [
        *(tracks.boxes, tracks.velocity, tracks.variance, tracks.covariance),
        *(tracks.velocity_variance, tracks.innovation_variance, tracks.scores, tracks.age),
        *(tracks.time_since_update, tracks.reid_evidence + tracks.reentry_depth),
        *(tracks.missed_detection_time, tracks.class_vote_margin, tracks.embeddings),
    ]
    int_columns = [
        *(tracks.ids, tracks.keys, tracks.class_ids, tracks.status, tracks.is_caller_defined),
        *(tracks.hit_count, tracks.miss_count, tracks.exit_edges),
    ]
    assert np.array_equal(np.column_stack(float_columns), floats)
    assert np.array_equal(np.column_stack(int_columns), arrays["ints"][:, :8])


def test_current_version_round_trips_every_field(engine, snapshot):
    assert json.loads(load(snapshot)["header"].tobytes())["version"] == 3
    expected, actual = map(engine.restore_snapshot, (WITH_THUMBNAILS, snapshot))
    for name in vars(expected).keys() - {"tracks", "lease", "history"}:
        np.testing.assert_equal(getattr(actual, name), getattr(expected, name), err_msg=name)
    columns = [state.tracks.get_columns() for state in (actual, expected)]
    for table in columns:
        table["template_slots"] = engine.runner.read_templates(table["template_slots"])
    np.testing.assert_equal(*columns)
    for frame, expected_frame in zip(actual.history, expected.history, strict=True):
        np.testing.assert_equal(frame[:5], expected_frame[:5])
        assert np.abs(frame.thumbnail.pixels - expected_frame.thumbnail.pixels * 1.0).mean() < 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 4}, r"format version must be in \[1, 3\], got 4"),
        ({"next_frame_id": -1}, r"next_frame_id must be in \[0, \d+\], got -1"),
        ({"next_key": 10**30}, "next_key must be in"),
        ({"next_id": 40}, "tracks.ids must be in .* got 40"),
        ({"frozen_time": float("nan")}, "frozen_time must be in .* got nan"),
        ({"clock": {"steps": [0.0]}}, "clock.steps must be in"),
        ({"frame_size": [0, 240]}, "frame_size must be in"),
        ({"frozen_for": 0}, "frozen_for"),
    ],
)
def test_invalid_header_field_is_named(engine, snapshot, changes, message):
    with pytest.raises(InvalidInput, match=message):
        engine.restore_snapshot(replace_header(snapshot, **changes))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tracks.boxes", 0),
        ("tracks.variance", -1),
        ("tracks.embeddings", np.nan),
        ("tracks.status", 4),
        ("tracks.exit_edges", 4),
        ("tracks.template_slots", 99),
        ("templates", np.inf),
        ("history.times", np.nan),
        ("history.camera_matrices", 0),
    ],
)
def test_out_of_range_truncated_or_missing_array_is_named(engine, snapshot, name, value):
    arrays = load(snapshot)
    array = arrays.pop(name)
    for changes in [{name: np.full_like(array, value)}, {name: array[..., 1:].copy()}, {}]:
        with pytest.raises(InvalidInput, match=name):
            engine.restore_snapshot(save(arrays | changes))


@given(st.integers(0, 6000), st.binary(min_size=1, max_size=4), st.booleans(), st.booleans())
@example(0, b"", False, False)
@example(0, b"", False, True)
def test_corrupt_snapshot_is_rejected_or_gives_finite_boxes(
    engine, snapshot, offset, replacement, is_truncated, is_version_2
):
    original = RELEASED if is_version_2 else snapshot
    suffix = b"" if is_truncated else original[offset + len(replacement) :]
    data = original[:offset] + replacement + suffix
    try:
        state = engine.restore_snapshot(data)
    except InvalidInput:
        assert data != original
    else:
        assert not is_truncated
        assert np.isfinite(track_frame(engine, state, 13).result.boxes).all()


@given(
    st.sampled_from(["templates", "tracks.boxes", "tracks.variance", "history.boxes"]),
    st.integers(0, 2**16),
    st.integers(1, 255),
)
def test_snapshot_with_perturbed_low_bits_is_accepted_and_tracked(
    engine, snapshot, name, index, mask
):
    arrays = load(snapshot)
    array = arrays[name] = arrays[name].copy()
    array.view(f"u{array.itemsize}").flat[index % array.size] ^= mask
    result = track_frame(engine, engine.restore_snapshot(save(arrays)), 13).result
    assert (compute_corner_iou(result.boxes[:2], SCENE.get_boxes(13)[:2]) > 0.7).all()
