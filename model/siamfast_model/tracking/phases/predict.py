"""Applies camera motion and the motion model to the tracks of all sessions."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, starmap
from typing import NamedTuple

import numpy as np

from siamfast_core.types import Floats
from siamfast_model.settings import TrackingSettings
from siamfast_model.structures.frames import FrameBuffer
from siamfast_model.structures.tracks import Indices, TrackTable
from siamfast_model.tracking.management.exits import clamp_predictions_after_gap
from siamfast_model.tracking.management.visibility import apply_scene_cut
from siamfast_model.tracking.motion import kalman
from siamfast_model.tracking.motion.camera import IDENTITY, CameraMotion
from siamfast_model.tracking.reid.reentry import ReentrySearch
from siamfast_model.tracking.state.status import DEPARTED


class FrameTransition(NamedTuple):
    """The inputs that advance one session's tracks to `frame`."""

    tracks: TrackTable
    frame: FrameBuffer
    camera: CameraMotion
    elapsed: float
    rescale: float = 1.0
    """The factor by which the session's time unit changed."""
    frozen_time: float = 0.0
    """The part of `elapsed` with repeated frames, in which targets may have been stationary."""
    reentry: ReentrySearch | None = None


class PredictedTracks(NamedTuple):
    """The N tracks of all transitions, concatenated."""

    tracks: TrackTable
    transition_rows: list[slice]
    transition_indices: Indices
    """(N,)."""
    frame_sizes: Floats
    """(N, 2)."""
    elapsed: Floats
    """(N, 1)."""
    searched_rows: Indices
    """All rows except departed tracks with no re-entry search or candidate."""
    reentries: list[ReentrySearch]
    """Their rows index `tracks`."""


def predict_tracks(
    transitions: Sequence[FrameTransition], settings: TrackingSettings
) -> PredictedTracks:
    tracks = TrackTable.concatenate([transition.tracks for transition in transitions])
    counts = [len(transition.tracks) for transition in transitions]
    transition_rows = list(starmap(slice, pairwise(accumulate(counts, initial=0))))
    transition_indices = np.repeat(np.arange(len(transitions)), counts)
    transition_values = [
        (*transition.frame.size, transition.elapsed, transition.rescale, transition.frozen_time)
        for transition in transitions
    ]
    row_values = np.array(transition_values, np.float32).reshape(-1, 5)[transition_indices]
    frame_sizes, elapsed = row_values[:, :2], row_values[:, 2:3]

    if any(transition.camera.matrix is not IDENTITY for transition in transitions):
        matrices = np.array([transition.camera.matrix for transition in transitions])
        kalman.warp_tracks(tracks, matrices[transition_indices])
    if any(transition.rescale != 1 for transition in transitions):
        kalman.rescale_time(tracks, row_values[:, 3:4])
    kalman.predict_state(tracks, elapsed, settings.motion)
    if any(transition.frozen_time for transition in transitions):
        kalman.add_frozen_time_variance(tracks, row_values[:, 4:])
    clamp_predictions_after_gap(tracks, frame_sizes, elapsed)
    tracks.age += elapsed[:, 0]
    kalman.clamp_boxes(tracks, frame_sizes)

    is_searched = (tracks.status < DEPARTED) | (tracks.reentry_depth > 0)
    reentries = []
    for transition, rows in zip(transitions, transition_rows, strict=True):
        if transition.camera.is_cut:
            apply_scene_cut(tracks[rows])
        elif reentry := transition.reentry:
            reentries.append(ReentrySearch(rows.start + reentry.row, reentry.box))
            is_searched[rows.start + reentry.row] = True
    searched_rows = np.flatnonzero(is_searched)
    return PredictedTracks(
        tracks, transition_rows, transition_indices, frame_sizes, elapsed, searched_rows, reentries
    )
