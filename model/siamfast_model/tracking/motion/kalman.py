"""A constant-velocity Kalman filter on x, y, log size and log aspect ratio, applied in place.

Process noise scales with the recent innovation variance, so the filter needs no frame rate.
"""

import numpy as np

from siamfast_core.types import NO_CLASS, Floats
from siamfast_model.settings import MotionSettings
from siamfast_model.structures.boxes import MIN_SIDE_PX, compute_size
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.state.status import TRACKED

MAX_VARIANCE = 4.0
MAX_SIDE_TO_FRAME_RATIO = 2.0
INITIAL_VARIANCE = 0.02**2
INITIAL_GROWTH_STD = 0.004
MAX_GROWTH_FRAMES = 10
MANEUVER_INNOVATION_STD = 0.09
"""Innovations well below this fraction of the box size are treated as measurement noise."""
INNOVATION_UPDATE_RATE = 0.16
_MAX_COORDINATE_PX = 1e6
_LOG_SIDES_TO_STATE = np.array([[0.5, 0.5], [0.5, -0.5]], np.float32)
"""Maps log width and log height to log size and log aspect ratio."""


def create_tracks(boxes: Floats, settings: MotionSettings) -> TrackTable:
    """Return tracked rows at `boxes`, with zero velocity and no id or template."""
    tracks, velocity_std = TrackTable.zeros(len(boxes)), settings.initial_velocity_std
    tracks.boxes, tracks.variance = boxes, INITIAL_VARIANCE
    tracks.velocity_variance = np.square([velocity_std, velocity_std, INITIAL_GROWTH_STD, 0])
    tracks.innovation_variance, tracks.scores = settings.initial_innovation_std**2, 1
    tracks.status, tracks.class_ids = TRACKED, NO_CLASS
    return tracks


def compute_maneuver_weight(tracks: TrackTable) -> Floats:
    """Return (N, 1) weights, from 0 if innovations are noise to 1 if they are real maneuvers."""
    return tracks.innovation_variance / (tracks.innovation_variance + MANEUVER_INNOVATION_STD**2)


def warp_boxes(boxes: Floats, matrices: Floats) -> Floats:
    """Apply (N or 1, 2, 3) affine `matrices` to (N, 4) boxes, which stay axis-aligned."""
    x_axis, y_axis, translation = matrices.transpose(2, 0, 1)
    centers = x_axis * boxes[:, :1] + y_axis * boxes[:, 1:2] + translation
    return np.concatenate([centers, boxes[:, 2:] * np.hypot(x_axis, y_axis)], 1)


def warp_tracks(tracks: TrackTable, matrices: Floats) -> None:
    """Compensate for camera motion or a change of resolution."""
    boxes = warp_boxes(tracks.boxes, matrices)
    tracks.velocity[:, :2] *= boxes[:, 2:] / tracks.boxes[:, 2:]
    tracks.boxes = boxes


def rescale_time(tracks: TrackTable, factors: Floats) -> None:
    """Convert to a time unit that is (N, 1) `factors` times as long."""
    tracks.velocity *= factors
    tracks.covariance *= factors
    tracks.velocity_variance *= factors**2


def predict_state(tracks: TrackTable, elapsed: Floats, settings: MotionSettings) -> None:
    """Advance by (N, 1) `elapsed`. A track without a measurement keeps its size and decelerates."""
    velocity, is_unmeasured = tracks.velocity, tracks.time_since_update[:, None] > 0
    velocity[:, :2] *= np.where(is_unmeasured, np.float32(settings.velocity_decay) ** elapsed, 1)
    velocity[:, 2:] *= ~is_unmeasured
    tracks.boxes[:, :2] += velocity[:, :2] * elapsed

    maneuver_variance = tracks.innovation_variance * compute_maneuver_weight(tracks)
    stds = [settings.position_noise_std] * 2 + [settings.size_noise_std, settings.aspect_noise_std]
    gains = [settings.position_noise_gain] * 2 + [settings.size_noise_gain] * 2
    state_noise = (
        np.array(stds, np.float32) ** 2 + np.array(gains, np.float32) ** 2 * maneuver_variance
    )
    std, gain = settings.acceleration_noise_std, settings.acceleration_noise_gain
    velocity_noise = (
        np.array([std, std, std / 3, 0], np.float32) ** 2
        + np.array([gain**2, gain**2, 0, 0], np.float32) * maneuver_variance
    )
    covariance = tracks.covariance + elapsed * tracks.velocity_variance
    variance = tracks.variance + elapsed * (tracks.covariance + covariance + state_noise)
    # Scaling all three terms keeps the covariance matrix positive semidefinite at the limit.
    scale = np.minimum(MAX_VARIANCE / variance, 1)
    tracks.variance, tracks.covariance = variance * scale, covariance * scale
    tracks.velocity_variance = (tracks.velocity_variance + elapsed * velocity_noise) * scale


def add_frozen_time_variance(tracks: TrackTable, frozen_times: Floats) -> None:
    """During (N, 1) `frozen_times` of repeated frames, a target may have moved or been at rest."""
    stds = tracks.velocity[:, :2] * frozen_times / (2 * compute_size(tracks.boxes))
    tracks.variance[:, :2] += np.minimum(np.square(stds), MAX_VARIANCE)


def correct_state(
    tracks: TrackTable, deltas: Floats, errors: Floats, elapsed: Floats, weights: Floats
) -> None:
    """Apply the measured box `deltas`, with expected `errors`, where (N, 1) `weights` are 1."""
    boxes, variance, covariance = tracks.boxes, tracks.variance, tracks.covariance
    sides, sizes = boxes[:, 2:], compute_size(boxes)
    innovation = np.concatenate([deltas[:, :2] * sides, deltas[:, 2:] @ _LOG_SIDES_TO_STATE], 1)
    # Growth is applied here and not in `predict_state`, so that an unmeasured box does not grow.
    growth = tracks.velocity * np.minimum(elapsed, MAX_GROWTH_FRAMES) * weights
    growth[:, :2] = 0
    innovation -= growth
    noise = np.square(errors)
    noise[:, :2] *= np.square(sides / sizes)
    noise[:, 2:] = (noise[:, 2:3] + noise[:, 3:]) / 2
    precision = weights / (variance + noise)
    gain, velocity_gain = variance * precision, covariance * precision
    change = growth + gain * innovation

    squares = np.square(innovation[:, :2] / sizes)
    mean_square = (squares[:, :1] + squares[:, 1:]) / (2 * np.maximum(elapsed, 1) ** 2)
    was_measured = tracks.time_since_update[:, None] == 0
    update_rates = INNOVATION_UPDATE_RATE * weights * was_measured * np.minimum(elapsed, 1)
    tracks.innovation_variance += (mean_square - tracks.innovation_variance) * update_rates

    tracks.velocity += velocity_gain * innovation
    tracks.velocity_variance = np.maximum(tracks.velocity_variance - velocity_gain * covariance, 0)
    variance *= 1 - gain
    covariance *= 1 - gain
    boxes[:, :2] += change[:, :2]
    sides *= np.exp(change[:, 2:] @ (2 * _LOG_SIDES_TO_STATE))


def clamp_boxes(tracks: TrackTable, frame_sizes: Floats) -> None:
    """Bound the sides and centers, so that all later arithmetic stays finite."""
    boxes, max_sides = tracks.boxes, frame_sizes * MAX_SIDE_TO_FRAME_RATIO
    boxes[:, 2:] = np.maximum(np.minimum(boxes[:, 2:], max_sides), MIN_SIDE_PX)
    boxes[:, :2] = np.maximum(np.minimum(boxes[:, :2], _MAX_COORDINATE_PX), -_MAX_COORDINATE_PX)
