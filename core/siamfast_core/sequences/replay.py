"""Replay stored detections, simulating a detector with a given interval and latency."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_core.sequences.mot import Labels
from siamfast_core.types import Detections


def replay_detections(
    rows: Labels, every: int = 1, delay: int = 0, start: int = 0
) -> Iterator[Detections | None]:
    """Return an infinite iterator of the detections that arrive with each frame.

    Args:
        rows: The stored detections.
        every: The detector runs on frames 0, `every`, 2 * `every` and so on.
        delay: The number of frames until its output arrives.
        start: The frame of `rows` that is frame 0.
    """
    if every < 1:
        raise InvalidInput(f"every must be at least 1, got {every}")
    if not 0 <= delay <= MAX_DETECTION_AGE_FRAMES:
        raise InvalidInput(f"delay must be from 0 to {MAX_DETECTION_AGE_FRAMES}, got {delay}")
    rows_by_frame, no_rows = rows.group_by_frame(), rows[np.zeros(len(rows), bool)]
    return (
        rows_by_frame.get(start + frame_index, no_rows).to_detections(
            frame_index if delay else None
        )
        if frame_index >= 0 and frame_index % every == 0
        else None
        for frame_index in count(-delay)
    )
