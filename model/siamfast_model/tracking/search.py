"""Search planning: one region per track, and extra regions while its position is uncertain."""

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from siamfast_core.types import Floats
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.queries import NEIGHBOR_COUNT, PADDING_BOX
from siamfast_model.settings import SearchSettings
from siamfast_model.structures.boxes import compute_size
from siamfast_model.structures.tracks import Indices, TrackTable
from siamfast_model.tracking.state.status import LOST, TRACKED

MIN_SEARCH_SIDE_PX = 6
MAX_SEARCH_ASPECT_RATIO = 8
MAX_EXTRA_REGIONS_PER_TRACK = 8
"""The limit for a visible track. A lost track cycles through them, one per frame."""
EXTRA_REGIONS_PER_SESSION = 128
"""Divided equally between a session's uncertain tracks, each of which gets at least one."""
_LATTICE = np.array([(x, y) for x in range(-2, 3) for y in range(-2, 3) if x or y], np.float32)
_SESSION_SPACING_PX = 1e7
"""A third coordinate that separates the sessions in one k-d tree."""


class SearchPlan(NamedTuple):
    """R regions of N tracks. Region i < N is centered on track i, and extra regions follow."""

    track_indices: Indices
    """(R,)."""
    regions: Floats
    """(R, 4)."""
    expected_boxes: Floats
    """(N, 4) predicted boxes after `pad_boxes`."""
    position_stds: Floats
    """(N, 2) in pixels."""
    neighbor_indices: Indices
    """(N, K) indices of the nearest visible tracks, padded with N."""
    neighbor_boxes: Floats
    """(N, K, 4) expected boxes of those tracks."""


def pad_boxes(boxes: Floats) -> Floats:
    """Enlarge (N, 4) boxes to the minimum side and maximum aspect ratio that networks track."""
    longest_sides = np.maximum(boxes[:, 2:3], boxes[:, 3:])
    min_sides = np.maximum(longest_sides / MAX_SEARCH_ASPECT_RATIO, MIN_SEARCH_SIDE_PX)
    return np.concatenate([boxes[:, :2], np.maximum(boxes[:, 2:], min_sides)], 1)


def plan_search(
    config: ArchitectureConfig,
    tracks: TrackTable,
    session_indices: Indices,
    settings: SearchSettings,
) -> SearchPlan:
    expected_boxes = pad_boxes(tracks.boxes)
    sizes = compute_size(expected_boxes)
    filter_stds = np.sqrt(tracks.variance[:, :2]) * sizes
    position_stds = np.hypot(filter_stds, settings.min_position_std * sizes)
    track_indices, regions = np.arange(len(tracks)), expected_boxes
    radii = config.compute_search_radius(expected_boxes[:, 2:])
    exceeds_radius = (filter_stds * settings.coverage_stds > radii).any(1)
    if len(uncertain := np.flatnonzero(exceeds_radius & (tracks.status <= LOST))):
        sessions = session_indices[uncertain]
        quotas = EXTRA_REGIONS_PER_SESSION // np.bincount(sessions)[sessions, None]
        max_counts = quotas.clip(1, MAX_EXTRA_REGIONS_PER_TRACK)
        rows, offsets = _select_extra_regions(
            tracks[uncertain], radii[uncertain], filter_stds[uncertain], max_counts, settings
        )
        extra_regions = expected_boxes[uncertain[rows]]
        extra_regions[:, :2] += offsets
        track_indices = np.concatenate([track_indices, uncertain[rows]])
        regions = np.concatenate([regions, extra_regions])
    neighbor_indices = _find_neighbors(tracks, session_indices)
    neighbor_boxes = gather_neighbor_boxes(expected_boxes, neighbor_indices)
    return SearchPlan(
        track_indices, regions, expected_boxes, position_stds, neighbor_indices, neighbor_boxes
    )


def gather_neighbor_boxes(boxes: Floats, neighbor_indices: Indices) -> Floats:
    """Return (N, K, 4) rows of (N, 4) `boxes`. Index N selects `PADDING_BOX`."""
    return np.concatenate([boxes, PADDING_BOX[None]])[neighbor_indices]


def _select_extra_regions(
    tracks: TrackTable,
    radii: Floats,
    position_stds: Floats,
    max_counts: Indices,
    settings: SearchSettings,
) -> tuple[Indices, Floats]:
    """Return the track rows and offsets of the lattice regions nearest in Mahalanobis distance."""
    offsets = _LATTICE * 1.7 * radii[:, None]
    gaps = np.maximum(np.abs(offsets) - 0.7 * radii[:, None], 0) / position_stds[:, None]
    squared_distances = np.square(gaps).sum(2)
    ranks = squared_distances.argsort(1, kind="stable").argsort(1)
    counts = (squared_distances < settings.coverage_stds**2).sum(1, keepdims=True)
    counts = np.clip(counts, 1, MAX_EXTRA_REGIONS_PER_TRACK)
    current_ranks = tracks.time_since_update[:, None].astype(np.int64) % counts
    is_selected = np.where(
        tracks.status[:, None] == LOST, ranks == current_ranks, ranks < counts.clip(0, max_counts)
    )
    rows, lattice_indices = np.nonzero(is_selected)
    return rows, offsets[rows, lattice_indices]


def _find_neighbors(tracks: TrackTable, session_indices: Indices) -> Indices:
    track_count = len(tracks)
    visible = np.flatnonzero(tracks.status <= TRACKED)
    if track_count == 1 or not len(visible):
        return np.full((track_count, NEIGHBOR_COUNT), track_count)
    points = np.column_stack([tracks.boxes[:, :2], session_indices * _SESSION_SPACING_PX])
    tree = cKDTree(points[visible], balanced_tree=False, compact_nodes=False)
    _, nearest = tree.query(
        points, NEIGHBOR_COUNT + 1, distance_upper_bound=_SESSION_SPACING_PX / 2
    )
    nearest = np.append(visible, track_count)[nearest]
    # Drop the track itself, or the farthest neighbor if the track is not among the results.
    is_dropped = nearest == np.arange(track_count)[:, None]
    is_dropped[:, -1] |= ~is_dropped.any(1)
    return nearest[~is_dropped].reshape(track_count, NEIGHBOR_COUNT)
