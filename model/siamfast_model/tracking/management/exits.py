"""Tracks that exit the frame. Edges are numbered 0 to 3 for left, top, right and bottom."""

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.structures.boxes import compute_inside_fractions, compute_size
from siamfast_model.structures.tracks import Indices, Mask, TrackTable
from siamfast_model.tracking.state.status import DEPARTED, StatusEvent, apply_event

EXITED_FRACTION = 0.15
"""A track with less than this fraction inside the frame has departed."""
EXITING_FRACTION = 0.75
"""Below this fraction, a track that moves outward departs as soon as it has no measurement."""
IN_VIEW_FRACTION = 0.9
"""A departed track becomes lost if camera motion brings this fraction back inside the frame."""
DEPARTED_TIMEOUT_FRAMES = 12
"""A departed track that a detection created retires after this time."""
TRAILING_OFFSET_SIDES = 0.5
"""A measurement this far behind an exiting track is of another object."""
MIN_GAP_FRAMES = 10
_OUTWARD_SIGNS = np.array([-1, -1, 1, 1], np.float32)


def clamp_predictions_after_gap(tracks: TrackTable, frame_sizes: Floats, elapsed: Floats) -> None:
    """Keep a prediction inside the frame if its target may have stopped there during a gap."""
    if not (elapsed > MIN_GAP_FRAMES).any():
        return
    centers, half_sides = tracks.boxes[:, :2], tracks.boxes[:, 2:] / 2
    previous = centers - tracks.velocity[:, :2] * elapsed
    clamped = centers.clip(
        np.minimum(half_sides, previous), np.maximum(frame_sizes - half_sides, previous)
    )
    stds = np.sqrt(tracks.variance[:, :2]) * compute_size(tracks.boxes)
    is_plausible = (np.abs(centers - clamped) < 2 * stds).all(1) & (elapsed[:, 0] > MIN_GAP_FRAMES)
    np.copyto(centers, clamped, where=(is_plausible & (tracks.status < DEPARTED))[:, None])


def is_trailing_object(tracks: TrackTable, deltas: Floats, frame_sizes: Floats) -> Mask:
    """Whether each measurement, at `deltas` from its prediction, is behind an exiting track."""
    if np.abs(deltas[:, :2]).max() < TRAILING_OFFSET_SIDES:
        return np.zeros(len(tracks), bool)
    edges, is_exiting = _find_exits(tracks, compute_inside_fractions(tracks.boxes, frame_sizes))
    inward_offsets = -deltas[np.arange(len(tracks)), edges % 2] * _OUTWARD_SIGNS[edges]
    return is_exiting & (inward_offsets > TRAILING_OFFSET_SIDES) & (tracks.status != DEPARTED)


def update_exits(tracks: TrackTable, frame_sizes: Floats, elapsed: Floats) -> None:
    """Mark exited tracks as departed, and age the departed ones. `elapsed` is (N,)."""
    fractions = compute_inside_fractions(tracks.boxes, frame_sizes)
    min_fractions, status = fractions.min(1), tracks.status
    was_departed = status == DEPARTED
    if not (was_departed | (min_fractions < EXITING_FRACTION)).any():
        return
    edges, is_exiting = _find_exits(tracks, fractions)
    is_unmeasured = tracks.time_since_update > 0
    has_exited = ~was_departed & ((is_unmeasured & is_exiting) | (min_fractions < EXITED_FRACTION))
    apply_event(StatusEvent.EXITED, status, has_exited)
    tracks.exit_edges[has_exited] = edges[has_exited]
    tracks.reid_evidence[has_exited] = tracks.scores[has_exited] = 0
    move_outside_frame(tracks, has_exited, fractions)

    is_idle = was_departed & (tracks.reentry_depth == 0)
    tracks.time_since_update += elapsed * is_idle
    apply_event(StatusEvent.IN_VIEW, status, is_idle & (min_fractions > IN_VIEW_FRACTION))
    is_timed_out = is_idle & (tracks.time_since_update > DEPARTED_TIMEOUT_FRAMES)
    is_expired = is_timed_out & (tracks.is_caller_defined == 0) & (status == DEPARTED)
    apply_event(StatusEvent.EXPIRED, status, is_expired)


def move_outside_frame(tracks: TrackTable, mask: Mask, inside_fractions: Floats) -> None:
    """Translate the tracks in `mask` past their exit edges, and zero any inward velocity."""
    rows = np.flatnonzero(mask)
    edges = tracks.exit_edges[rows]
    axes, boxes, signs = edges % 2, tracks.boxes, _OUTWARD_SIGNS[edges]
    boxes[rows, axes] += inside_fractions[rows, edges].clip(0) * boxes[rows, 2 + axes] * signs
    tracks.velocity[rows, axes] *= tracks.velocity[rows, axes] * signs > 0


def _find_exits(tracks: TrackTable, inside_fractions: Floats) -> tuple[Indices, Mask]:
    """Return each track's nearest edge, and whether it is crossing that edge outward."""
    edges, rows = inside_fractions.argmin(1), np.arange(len(tracks))
    is_outward = tracks.velocity[rows, edges % 2] * _OUTWARD_SIGNS[edges] > 0
    return edges, is_outward & (inside_fractions[rows, edges] < EXITING_FRACTION)
