"""VOT2019's supervised protocol, per target: start from ground truth and restart on failure."""

import time
from collections.abc import Callable, Iterable
from itertools import chain

import numpy as np

from siamfast_core.checks import clip_boxes
from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence
from siamfast_core.types import Pixels, TargetState
from siamfast_model.evaluation.ground_truth import (
    GroundTruth,
    read_scored_frames,
    select_scored_labels,
)
from siamfast_model.evaluation.interfaces import TargetTracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.evaluation.record import Record

MIN_START_VISIBILITY = 0.5
RESTART_DELAY_FRAMES = 5


class _SupervisedRun:
    def __init__(
        self,
        tracker: TargetTracker,
        truth: GroundTruth,
        fps: float | None,
        clock: Callable[[], float],
    ) -> None:
        self.record = Record(truth)
        self._tracker, self._truth, self._fps, self._clock = tracker, truth, fps, clock
        self._is_present = truth.is_present
        self._is_active = np.zeros(len(truth.ids), bool)
        self._earliest_start = np.zeros(len(truth.ids), np.int64)
        self._busy_until_frame = 0.0

    def process_frame(self, frame_index: int, image: Pixels) -> None:
        self._remove_targets(self._is_active & ~self._is_present[frame_index])
        if self._is_active.any():
            if frame_index < self._busy_until_frame:
                self._repeat_last_results(frame_index)
            else:
                self._track_frame(frame_index, image)
            self._score_frame(frame_index, image)
        self._start_targets(frame_index, image)
        self.record.frame_count = frame_index + 1

    def _remove_targets(self, mask: np.ndarray) -> None:
        if mask.any():
            self._tracker.remove_targets(self._truth.ids[mask])
            self._is_active &= ~mask

    def _repeat_last_results(self, frame_index: int) -> None:
        record, is_active = self.record, self._is_active
        for array in (record.boxes, record.scores, record.states):
            array[frame_index, is_active] = array[frame_index - 1, is_active]
        record.states[frame_index, is_active & record.starts[frame_index - 1]] = TargetState.TRACKED

    def _track_frame(self, frame_index: int, image: Pixels) -> None:
        start_time = self._clock()
        result = self._tracker.track(image)
        seconds = self._clock() - start_time
        if self._fps is not None:
            self._busy_until_frame = frame_index + seconds * self._fps
        if not np.array_equal(np.sort(result.ids), self._truth.ids[self._is_active]):
            raise InvalidInput(
                f"on frame {frame_index} the result's ids are not the initialized ids"
            )
        record, columns = self.record, np.searchsorted(self._truth.ids, result.ids)
        record.boxes[frame_index, columns] = result.boxes
        record.scores[frame_index, columns] = result.scores
        record.states[frame_index, columns] = result.states
        record.track_seconds.append(seconds)

    def _score_frame(self, frame_index: int, image: Pixels) -> None:
        boxes = clip_boxes(self.record.boxes[frame_index], image.shape[1], image.shape[0])
        overlaps = self.record.overlaps[frame_index] = compute_corner_iou(
            boxes, self._truth.boxes[frame_index]
        )
        has_failed = self.record.failures[frame_index] = self._is_active & (overlaps == 0)
        self._earliest_start[has_failed] = frame_index + RESTART_DELAY_FRAMES
        self._remove_targets(has_failed)

    def _start_targets(self, frame_index: int, image: Pixels) -> None:
        truth, record = self._truth, self.record
        is_visible = truth.visibility[frame_index] >= MIN_START_VISIBILITY
        is_starting = is_visible & ~self._is_active & (self._earliest_start <= frame_index)
        if is_starting.any():
            self._tracker.init_targets(
                image, truth.boxes[frame_index, is_starting], truth.ids[is_starting]
            )
            self._is_active |= is_starting
            record.starts[frame_index] = is_starting
            record.boxes[frame_index, is_starting] = truth.boxes[frame_index, is_starting]
            record.overlaps[frame_index, is_starting] = 1


def evaluate_sequence(
    tracker: TargetTracker,
    sequence: Sequence,
    frames: Iterable[Pixels] | None = None,
    *,
    class_id: int | None = None,
    realtime_fps: float | None = None,
    clock: Callable[[], float] = time.perf_counter,
) -> Record:
    """Evaluate a tracker on one sequence.

    Args:
        tracker: A tracker with no targets.
        sequence: The labelled sequence.
        frames: Replaces the sequence's images, and may end early.
        class_id: The class to score. None selects the labels that are flagged for evaluation.
        realtime_fps: If set, frames that arrive at this rate during a `track` call reuse the last
            boxes. Initialization and decoding are not timed.
        clock: Returns the time in seconds.

    Returns:
        The per-frame results. Pass several records' `counts` to `pool` to combine sequences.

    Raises:
        InvalidInput: The labels or frames are invalid, or a result has unexpected ids.
    """
    rows = select_scored_labels(sequence, class_id)
    images = read_scored_frames(sequence, frames)
    first_image = next(images, None)
    if first_image is None:
        raise InvalidInput(f"`frames` is empty for {sequence.name}")
    truth = GroundTruth.from_labels(rows, width=first_image.shape[1], height=first_image.shape[0])
    run = _SupervisedRun(tracker, truth, realtime_fps, clock)
    for frame_index, image in zip(
        range(len(truth.boxes)), chain([first_image], images), strict=False
    ):
        run.process_frame(frame_index, image)
    return run.record
