"""Re-entry of departed tracks. A candidate must move inward across the track's exit edge."""

from typing import NamedTuple

import cv2
import numpy as np

from siamfast_core.types import Floats
from siamfast_model.settings import MotionSettings
from siamfast_model.structures.boxes import compute_inside_fractions
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.structures.tracks import Indices, Mask, TrackTable
from siamfast_model.tracking.management.exits import EXITED_FRACTION, move_outside_frame
from siamfast_model.tracking.motion.kalman import create_tracks
from siamfast_model.tracking.state.status import DEPARTED

MAX_SEARCHED_TRACKS = 6
"""In each frame, one of this many most recently departed tracks is searched for."""
MIN_EDGE_CHANGE = 2.0
"""The search needs this mean change in gray levels at the track's exit edge."""
SEARCH_INSET_SIDES = 0.3
SEARCH_VARIANCE = 0.3**2
# A depth is the distance from the exit edge to a candidate's inner side, in units of its side.
MAX_INITIAL_DEPTH = 1.15
MAX_DEPTH = 2.0
DEPTH_TOLERANCE = 0.1
MIN_DEPTH_PER_FRAME = 0.005
ENTERED_DEPTH_MARGIN = 0.3
"""A candidate has entered when it is this much deeper than required."""


class ReentrySearch(NamedTuple):
    """A departed track to search for, and the box to search at."""

    row: int
    box: Floats


def select_reentry_search(
    tracks: TrackTable, previous: ScaledImage, current: ScaledImage, frame_number: int
) -> ReentrySearch | None:
    """Select one of a session's departed tracks round-robin, if its exit edge shows motion."""
    rows = np.flatnonzero((tracks.status == DEPARTED) & (tracks.reentry_depth == 0))
    if not len(rows) or previous.size != current.size:
        return None
    rows = rows[tracks.time_since_update[rows].argsort(kind="stable")[:MAX_SEARCHED_TRACKS]]
    row = int(rows[frame_number % len(rows)])
    edge, box = int(tracks.exit_edges[row]), tracks.boxes[row].copy()
    normal_axis, edge_axis = edge % 2, 1 - edge % 2
    scale = current.pixels.shape[1] / current.size[0]
    depth, length = (
        max(round(float(box[2 + axis]) * scale), 2) for axis in (normal_axis, edge_axis)
    )
    border = slice(depth) if edge < 2 else slice(-depth, None)
    strip = np.s_[border, :] if normal_axis else np.s_[:, border]
    difference = cv2.absdiff(previous.pixels[strip], current.pixels[strip])
    changes = cv2.blur(difference.mean(edge_axis, dtype=np.float32)[None], (length, 1))[0]
    positions = (np.arange(len(changes)) + 0.5) / scale
    # Positions near the exit point are preferred.
    index = (changes / (1 + np.abs(positions - box[edge_axis]) / (3 * box[2 + edge_axis]))).argmax()
    if changes[index] < MIN_EDGE_CHANGE:
        return None
    inset = SEARCH_INSET_SIDES * box[2 + normal_axis]
    box[edge_axis] = positions[index]
    box[normal_axis] = inset if edge < 2 else current.size[normal_axis] - inset
    return ReentrySearch(row, box)


def reset_reentry_filters(
    tracks: TrackTable, rows: Indices, boxes: Floats, settings: MotionSettings
) -> None:
    """Restart the Kalman filters of the departed `rows` at their search `boxes`."""
    tracks.boxes[rows], tracks.variance[rows] = boxes, SEARCH_VARIANCE
    tracks.velocity[rows] = tracks.covariance[rows] = 0
    tracks.velocity_variance[rows] = create_tracks(boxes, settings).velocity_variance


def update_reentry_candidates(
    tracks: TrackTable, boxes: Floats, is_candidate: Mask, frame_sizes: Floats
) -> tuple[Mask, Mask]:
    """Return which candidates in `boxes` are entering, and which have entered.

    This advances `reentry_depth`, and moves the other departed tracks back outside the frame.
    """
    required_depths = tracks.reentry_depth
    depths = compute_inside_fractions(boxes, frame_sizes)[np.arange(len(boxes)), tracks.exit_edges]
    is_new = required_depths == 0
    is_entering = is_candidate & np.where(
        is_new,
        (depths > EXITED_FRACTION) & (depths < MAX_INITIAL_DEPTH),
        (depths > required_depths - DEPTH_TOLERANCE) & (depths < MAX_DEPTH),
    )
    has_entered = is_entering & ~is_new & (depths > required_depths + ENTERED_DEPTH_MARGIN)
    is_rejected = (tracks.status == DEPARTED) & ~is_entering
    move_outside_frame(tracks, is_rejected, compute_inside_fractions(tracks.boxes, frame_sizes))
    next_depths = np.where(is_new, depths, required_depths + MIN_DEPTH_PER_FRAME)
    tracks.reentry_depth = np.where(is_entering, next_depths, 0)
    return is_entering, has_entered
