import math
from itertools import repeat

import numpy as np
import pytest

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence
from siamfast_core.types import TargetState, TrackResult
from siamfast_model.evaluation import evaluate_sequence, pool
from siamfast_model.evaluation.suite import select_sequences
from siamfast_testing.scenes import Scene

BLANK_IMAGE = np.zeros((100, 200, 3), np.uint8)
INITIAL_BOX, HALF_OVERLAP_BOX, DISJOINT_BOX = "11,11,20,20", "11,11,40,20", "101,51,20,20"


class StationaryTracker:
    """Reports LOST on `lost_calls`. Its simulated time advances by `seconds` per call."""

    def __init__(self, lost_calls=(), seconds=0.0):
        self.boxes, self.calls, self.lost_calls, self.seconds = {}, 0, lost_calls, seconds

    def init_targets(self, image, boxes, ids):
        self.boxes.update(zip(ids.tolist(), boxes, strict=True))

    def remove_targets(self, ids):
        for target_id in ids.tolist():
            del self.boxes[target_id]

    def track(self, image):
        self.calls += 1
        state = TargetState.LOST if self.calls in self.lost_calls else TargetState.TRACKED
        ids, boxes = np.array(list(self.boxes)), np.array(list(self.boxes.values()))
        return TrackResult(0, ids, boxes, np.ones(len(ids)), np.full(len(ids), state))

    def get_time(self):
        return self.calls * self.seconds


@pytest.fixture
def evaluate_target(tmp_path):
    """Evaluate one target, given its box (or None) and its visibility on each frame."""

    def evaluate_target(boxes, visibility=None, tracker=None, flags="1,1", **options):
        rows = enumerate(zip(boxes, visibility or repeat(1), strict=False), 1)
        (tmp_path / "gt").mkdir(exist_ok=True)
        (tmp_path / "gt/gt.txt").write_text(
            "".join(
                f"{frame},9,{box},{flags},{visible_fraction}\n"
                for frame, (box, visible_fraction) in rows
                if box
            )
        )
        tracker = tracker or StationaryTracker()
        return evaluate_sequence(tracker, Sequence(tmp_path), repeat(BLANK_IMAGE), **options)

    return evaluate_target


def get_frame_indices(mask):
    return np.flatnonzero(mask).tolist()


def test_metrics_of_a_worked_example(evaluate_target):
    record = evaluate_target([INITIAL_BOX] * 10 + [HALF_OVERLAP_BOX] * 4 + [DISJOINT_BOX] * 17)
    assert get_frame_indices(record.failures) == [14]
    assert get_frame_indices(record.starts) == [0, 19]
    counts = record.counts
    assert counts.accuracy == pytest.approx(100 * (4 * 0.5 + 2) / 6)
    assert counts.robustness == pytest.approx(100 * math.exp(-1))
    assert counts.average_overlap == pytest.approx(100 * (9 + 4 * 0.5) / 30)


def test_a_target_starts_when_half_visible(evaluate_target):
    record = evaluate_target([INITIAL_BOX] * 5, [0.1, 0.49, 0.5, 0, 0])
    assert get_frame_indices(record.starts) == [2]
    assert record.counts.target_frames == 2


@pytest.mark.parametrize("absent_box", [None, "198,11,20,20"])
def test_an_absent_target_is_removed_without_failing(evaluate_target, absent_box):
    record = evaluate_target([INITIAL_BOX, INITIAL_BOX, absent_box, DISJOINT_BOX, DISJOINT_BOX])
    assert get_frame_indices(record.starts) == [0, 3]
    assert (record.counts.failures, record.counts.target_frames) == (0, 3)


def test_class_id_selects_labels_that_are_not_flagged_for_evaluation(evaluate_target):
    assert evaluate_target([INITIAL_BOX] * 3, flags="0,3", class_id=3).counts.average_overlap == 100
    with pytest.raises(InvalidInput, match="no labelled box flagged for evaluation"):
        evaluate_target([INITIAL_BOX] * 3, flags="0,3")


def test_lost_state_is_scored_against_visibility(evaluate_target):
    record = evaluate_target(
        [INITIAL_BOX] * 7, [1, 1, 0.1, 0, 0, 0, 1], StationaryTracker(lost_calls={5, 6})
    )
    metrics = record.counts.figures()
    assert (metrics["lost_precision"], metrics["lost_recall"]) == (50, 25)
    assert metrics["average_overlap"] == 100


@pytest.mark.parametrize(("seconds", "calls"), [(0.04, 9), (0.06, 5), (0.11, 3)])
def test_frames_that_arrive_while_the_tracker_is_busy_keep_the_last_boxes(
    evaluate_target, seconds, calls
):
    tracker = StationaryTracker(seconds=seconds)
    record = evaluate_target(
        [INITIAL_BOX] * 10, tracker=tracker, realtime_fps=20, clock=tracker.get_time
    )
    assert tracker.calls == calls
    assert (record.counts.target_frames, record.counts.average_overlap) == (9, 100)


def test_a_video_shorter_than_its_labels_is_rejected(write_sequence):
    sequence_directory = write_sequence(Scene(96, 64, 1), 3)
    (sequence_directory / "img1/3.png").unlink()
    with pytest.raises(InvalidInput, match="has 2 frames, but labels up to frame 3"):
        evaluate_sequence(StationaryTracker(), Sequence(sequence_directory))


def test_stationary_tracker_gets_the_reference_metrics(shared_data):
    counts = pool(
        evaluate_sequence(
            StationaryTracker(), sequence, repeat(next(sequence.read_frames()))
        ).counts
        for sequence in select_sequences([shared_data / "eval"], exclude=["MOT20-05"])
    )
    metrics = counts.accuracy, counts.robustness, counts.average_overlap
    assert metrics == pytest.approx((42.4, 35.1, 17.1), abs=0.05)
