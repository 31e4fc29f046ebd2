"""One-pass evaluation: each target is initialized once, so identity switches are penalized."""

from collections.abc import Iterable
from itertools import chain

import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence
from siamfast_core.sequences.mot import Labels
from siamfast_core.types import NO_CLASS, Pixels, TrackResult
from siamfast_model.evaluation.ground_truth import (
    GroundTruth,
    read_scored_frames,
    select_scored_labels,
)
from siamfast_model.evaluation.identity import IdentityCounts, score_identity
from siamfast_model.evaluation.interfaces import TargetTracker
from siamfast_model.evaluation.supervised import MIN_START_VISIBILITY


def evaluate_one_pass(
    tracker: TargetTracker,
    sequence: Sequence,
    frames: Iterable[Pixels] | None = None,
    *,
    class_id: int | None = None,
) -> tuple[IdentityCounts, list[TrackResult]]:
    """A target starts when it is first half visible, and is scored from the next frame."""
    rows, images = select_scored_labels(sequence, class_id), read_scored_frames(sequence, frames)
    if (first_image := next(images, None)) is None:
        raise InvalidInput(f"`frames` is empty for {sequence.name}")
    truth = GroundTruth.from_labels(rows, width=first_image.shape[1], height=first_image.shape[0])
    is_started = np.maximum.accumulate(truth.visibility >= MIN_START_VISIBILITY)
    was_started = np.vstack([np.zeros_like(is_started[:1]), is_started[:-1]])
    results = []
    for boxes, starts, image in zip(
        truth.boxes, is_started & ~was_started, chain([first_image], images), strict=False
    ):
        results.append(tracker.track(image))
        if starts.any():
            tracker.init_targets(image, boxes[starts], truth.ids[starts])
    frame_indices, columns = np.nonzero(truth.is_present & was_started)
    ones, no_class = np.ones(len(frame_indices), np.float32), np.full(len(frame_indices), NO_CLASS)
    labels = Labels(
        frame_indices, truth.ids[columns], truth.boxes[frame_indices, columns], ones, no_class, ones
    )
    return score_identity(labels, results), results
