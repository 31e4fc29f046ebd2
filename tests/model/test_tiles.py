"""Search planning, and the cropping of tiles."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.settings import MotionSettings, SearchSettings
from siamfast_model.structures.crops import CropWindows, crop_tiles
from siamfast_model.structures.frames import FrameResolutions
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR
from siamfast_model.tracking.motion import kalman
from siamfast_model.tracking.search import EXTRA_REGIONS_PER_SESSION, plan_search
from siamfast_model.tracking.state.status import LOST


def create_tracks(count, seed=0):
    rng = np.random.default_rng(seed)
    boxes = np.hstack([rng.random((count, 2)) * 500, np.exp(rng.uniform(1, 6, (count, 2)))])
    return kalman.create_tracks(boxes.astype(np.float32), MotionSettings())


def plan_tracks(tracks, sessions=None):
    sessions = np.zeros(len(tracks), int) if sessions is None else sessions
    return plan_search(PixelwiseConfig(), tracks, sessions, SearchSettings())


def test_low_variance_track_of_any_size_gets_one_region():
    assert plan_tracks(create_tracks(50)).track_indices.tolist() == list(range(50))


@given(st.integers(0, 999), st.integers(1, 300), st.floats(0.5, 2))
def test_uncertain_tracks_get_extra_regions_within_the_session_limit(seed, count, position_std):
    tracks = create_tracks(count, seed)
    tracks.boxes[:, 2:], tracks.variance = 30, position_std**2
    tiles = np.bincount(plan_tracks(tracks).track_indices)
    assert tiles.min() >= 2 and tiles.sum() <= count + max(count, EXTRA_REGIONS_PER_SESSION)


def test_lost_target_cycles_through_one_extra_region_per_frame():
    tracks, directions = create_tracks(1), set()
    tracks.boxes, tracks.variance, tracks.status = [100, 100, 30, 30], 1, LOST
    for tracks.time_since_update in range(3, 30):
        _, extra = plan_tracks(tracks).regions
        directions.add(tuple(np.sign(extra[:2] - 100)))
    assert len(directions) == 8


def test_neighbors_are_the_nearest_of_the_same_session():
    tracks, sessions = create_tracks(14), np.array([0] * 11 + [1] * 2 + [2])
    centers = tracks.boxes[:, :2]
    for row, actual in enumerate(plan_tracks(tracks, sessions).neighbor_indices.tolist()):
        others = [other for other in np.flatnonzero(sessions == sessions[row]) if other != row]
        nearest = sorted(others, key=lambda other: np.linalg.norm(centers[other] - centers[row]))
        assert actual == [*nearest, 14, 14, 14][:3]


@given(st.integers(-50, 50), st.integers(-50, 50))
def test_a_tile_has_the_mean_color_outside_the_frame(left, top):
    image = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    out = np.zeros((1, 33, 33, 3), np.uint8)
    crop_tiles(image, CropWindows(np.float32([[left, top]]), np.float32([[1, 1]])), out)
    padded_image = cv2.copyMakeBorder(image, *[90] * 4, cv2.BORDER_CONSTANT, value=PIXEL_MEAN_BGR)
    assert np.array_equal(out[0], padded_image[90 + top :, 90 + left :][:33, :33])


@pytest.mark.parametrize("resolution", ["full", "thumbnail"])
def test_tile_coordinates_map_back_to_the_frame_position(resolution):
    image = np.zeros((401, 603, 3), np.uint8)
    image[190:214, 290:314] = 255
    rng = np.random.default_rng(0)
    steps = rng.uniform(0.8, 4, (300, 2)).astype(np.float32)
    windows = CropWindows(np.float32([302, 202] - steps * rng.uniform(24, 40, (300, 2))), steps)
    tiles = np.empty((300, 64, 64, 3), np.uint8)
    getattr(FrameResolutions.from_frame(image), resolution).crop_tiles(windows, tiles)
    mass = tiles[..., 0] / tiles[..., 0].sum((1, 2), keepdims=True)
    actual = np.column_stack([mass.sum(axis) @ (np.arange(64) + 0.5) for axis in (1, 2)])
    np.testing.assert_allclose(actual * steps + windows.origins, [[302, 202]] * 300, atol=1)
