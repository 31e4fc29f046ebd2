"""Wrong timestamps on consecutive frames do not affect results, and real gaps are measured."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from siamfast_core.request import Request
from siamfast_model import Detections, InvalidInput, Tracker
from siamfast_model.tracking.job import Job
from siamfast_model.tracking.state.clock import MAX_ELAPSED_FRAMES, Clock
from tests.model.synthetic_scene import SyntheticScene, create_detections, get_overlapping_ids

INDICES = np.arange(30)
EVEN_TIMESTAMPS = 1000 + INDICES / 25
TIMESTAMP_PATTERNS = {
    "outlier": np.where(INDICES == 12, 36_000, EVEN_TIMESTAMPS),
    "zero": np.where(INDICES == 12, 0, EVEN_TIMESTAMPS),
    "first outlier": np.where(INDICES == 0, 0, EVEN_TIMESTAMPS),
    "step of 1 s": EVEN_TIMESTAMPS + (INDICES >= 12),
    "step of 1 h": EVEN_TIMESTAMPS + 3600 * (INDICES >= 12),
    "reset": EVEN_TIMESTAMPS - 1000 * (INDICES >= 12),
    "bursts of 2": INDICES // 2 * 0.08 + INDICES % 2 * 0.001,
    "bursts of 5": INDICES // 5 * 0.2 + INDICES % 5 * 0.001,
    "bursts from a pause": (INDICES + 4) // 5 * 0.2 + (INDICES + 4) % 5 * 0.001,
    "equal in bursts": INDICES // 5 * 0.2,
    "one stall": np.where(
        (INDICES > 10) & (INDICES < 18),
        EVEN_TIMESTAMPS[18] + (INDICES - 18) * 1e-4,
        EVEN_TIMESTAMPS,
    ),
    "constant": np.zeros(30),
}


def track_moving_object(engine, frame_indices, timestamps):
    """Yield each result and true box of an object that moves 8 px per frame."""
    scene, tracker = SyntheticScene(1, frame_size=(720, 180)), Tracker(engine=engine)
    scene.initialize_targets(tracker, (10, 70))
    for index, timestamp_s in zip(frame_indices, timestamps, strict=True):
        result = tracker.track(
            scene.add_sensor_noise(scene.render_image((10 + 8 * index, 70))),
            None,
            None,
            timestamp_s,
        )
        assert result.timestamp_s == timestamp_s
        yield result, scene.object.get_box((10 + 8 * index, 70))


@pytest.fixture(scope="module")
def expected_boxes(engine):
    return [result.boxes for result, _ in track_moving_object(engine, INDICES, [None] * 30)]


@pytest.mark.parametrize("pattern", TIMESTAMP_PATTERNS)
def test_wrong_timestamps_on_continuous_frames_give_the_same_boxes(engine, expected_boxes, pattern):
    results = track_moving_object(engine, INDICES, TIMESTAMP_PATTERNS[pattern].tolist())
    np.testing.assert_allclose([result.boxes for result, _ in results], expected_boxes, atol=0.1)


@pytest.mark.parametrize("burst_length", [1, 5])
@pytest.mark.parametrize("gap", [10, 20])
def test_dropped_frames_count_as_a_gap_after_an_outlier(engine, burst_length, gap):
    indices = np.r_[:20, 20 + gap : 25 + gap]
    timestamps = indices // burst_length * burst_length / 25 + indices % burst_length * 0.001
    timestamps[7] = 36_000
    *_, (result, box) = track_moving_object(engine, indices, timestamps.tolist())
    assert get_overlapping_ids(result, box, 0.7) == [1]


def test_clock_jump_does_not_retire_an_undetected_target(tracker):
    scene = SyntheticScene(0)
    for index in range(12):
        boxes = scene.get_boxes((100, 100)) if index < 8 else np.empty((0, 4))
        image = scene.add_sensor_noise(scene.render_image(*[(100, 100)][: len(boxes)]))
        result = tracker.track(
            image, create_detections(boxes), timestamp_s=index / 25 + 3600 * (index > 9)
        )
    assert result.ids.tolist() == [1]


def test_snapshot_keeps_the_clock_of_a_bursty_stream(engine):
    scene, state = SyntheticScene(0), engine.create_session()
    for index in range(80):
        request = Request(True, timestamp_s=index // 5 * 0.2 + index % 5 * 0.001)
        [outcome] = engine.step([Job(state, request, scene.add_sensor_noise(scene.render_image()))])
        state = outcome.state
    assert state.clock.now == 80
    assert engine.restore_snapshot(engine.create_snapshot(state)).clock == state.clock


@pytest.mark.parametrize("timestamp_s", [1e308, -1e308, 1e20, 10**400, float("inf")], ids=range(5))
def test_out_of_range_timestamp_is_rejected_and_the_session_continues(tracker, timestamp_s):
    scene = SyntheticScene(0)
    scene.initialize_targets(tracker, (100, 100))
    tracker.track(scene.render_image((100, 100)), timestamp_s=0)
    with pytest.raises(InvalidInput, match="timestamp_s"):
        tracker.track(scene.render_image((101, 100)), timestamp_s=timestamp_s)
    result = tracker.track(scene.render_image((101, 100)), timestamp_s=0.04)
    assert get_overlapping_ids(result, scene.object.get_box((101, 100))) == [1]


def test_xywh_detections_set_detections_error_and_the_frame_is_tracked(tracker):
    scene = SyntheticScene(0)
    scene.initialize_targets(tracker, (100, 100))
    detections = Detections([[100, 100, 36, 36], [200, 20, 40, 60], [5, 5, 30, 30]], [0.9] * 3)
    result = tracker.track(scene.render_image((100, 100)), detections)
    assert "x, y, width, height" in str(result.detections_error)
    assert (
        result.ids.tolist() == get_overlapping_ids(result, scene.object.get_box((100, 100))) == [1]
    )


class FixedEvidence:
    def __init__(self, has_gap):
        self.has_gap = has_gap

    def indicates_gap(self, elapsed):
        return self.has_gap

    def indicates_shorter_interval(self):
        return False


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    fps=st.sampled_from([5, 12.5, 25, 30, 60]),
    burst_length=st.integers(1, 12),
    phase=st.integers(0, 11),
    spacing_s=st.sampled_from([0, 1e-5, 1e-3]),
    outliers=st.dictionaries(st.integers(0, 90), st.sampled_from([-1e6, 36_000, 1e9]), max_size=3),
    clock_step=st.tuples(st.integers(1, 90), st.sampled_from([0, -5000, 3600])),
    gap=st.integers(20, 60),
)
def test_timestamp_patterns_count_each_frame_once_and_measure_a_real_gap(
    fps, burst_length, phase, spacing_s, outliers, clock_step, gap
):
    clock, elapsed = Clock(), []
    for frame_id in range(151):
        is_after_gap = frame_id == 150
        burst, offset = divmod(frame_id + phase + gap * is_after_gap, burst_length)
        timestamp_s = burst * burst_length / fps + offset * spacing_s + outliers.get(frame_id, 0)
        timestamp_s += clock_step[1] * (frame_id >= clock_step[0])
        tick = clock.advance(frame_id, timestamp_s, 1, FixedEvidence(is_after_gap))
        clock = tick.clock
        elapsed.append(tick.elapsed)
    np.testing.assert_allclose(elapsed[:-1], 1, rtol=1e-3)
    assert elapsed[-1] == pytest.approx(gap + 1, abs=burst_length + 0.25 * gap)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.none() | st.floats(-4e18, 4e18), st.integers(1, 9), st.booleans())))
def test_any_accepted_timestamps_give_bounded_elapsed_time(frames):
    clock = Clock()
    for frame_id, (timestamp_s, frame_count, has_gap) in enumerate(frames):
        clock, elapsed, rescale = clock.advance(
            frame_id, timestamp_s, frame_count, FixedEvidence(has_gap)
        )
        assert 0 < elapsed <= MAX_ELAPSED_FRAMES and 1e-2 <= rescale <= 1e2
        assert all(0 <= value < 2**63 for value in clock.steps + clock.durations_s)
