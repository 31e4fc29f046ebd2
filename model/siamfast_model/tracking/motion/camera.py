"""Camera motion between two frames, from optical flow or, for large motion, feature matching."""

from typing import NamedTuple

import cv2
import numpy as np

from siamfast_core.types import Floats, Pixels
from siamfast_model.structures.frames import ScaledImage

IDENTITY = np.eye(2, 3, dtype=np.float32)
MIN_IMAGE_SIDE_PX = 32
MIN_POINT_COUNT = 8
MIN_INLIER_FRACTION = 0.45
FLOW_INLIER_PX = 0.7
FEATURE_INLIER_PX = 2.0
MAX_STATIC_FLOW_PX = 0.12
MAX_ZOOM = 2.0
SAME_VIEW_CORRELATION = 0.85
SAME_SCENE_CORRELATION = 0.45
_FLOW_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03)
_FLOW_GRID = (
    np.stack(np.meshgrid(np.linspace(0.05, 0.95, 9), np.linspace(0.07, 0.93, 5)), -1)
    .reshape(-1, 2)
    .astype(np.float32)
)


class CameraMotion(NamedTuple):
    matrix: Floats = IDENTITY
    """The (2, 3) affine transform from the previous frame's pixels to the current frame's."""
    is_frozen: bool = False
    """The frame repeats the previous one."""
    is_cut: bool = False
    """The frame shows a different scene."""

    @staticmethod
    def from_resize(previous_size: tuple[int, int], size: tuple[int, int]) -> "CameraMotion":
        return CameraMotion(IDENTITY * np.divide(size, previous_size, dtype=np.float32)[:, None])


def estimate_camera_motion(
    previous: ScaledImage, current: ScaledImage, corners: Floats
) -> CameraMotion:
    """Compare two grayscale thumbnails, excluding the (N, 4) target boxes `corners`."""
    if previous.size != current.size:
        return CameraMotion.from_resize(previous.size, current.size)
    first, second = previous.pixels, current.pixels
    if cv2.norm(first, second, cv2.NORM_INF) <= 1:
        return CameraMotion(is_frozen=True)
    if min(first.shape) < MIN_IMAGE_SIDE_PX:
        return CameraMotion()
    scale = np.divide(current.size, first.shape[::-1], dtype=np.float32)
    points = _FLOW_GRID * np.array(current.size, np.float32)
    x, y, (x0, y0, x1, y1) = points[:, :1], points[:, 1:], corners.T
    is_background = ~((x > x0) & (x < x1) & (y > y0) & (y < y1)).any(1)
    matrix = _estimate_from_flow(first, second, points[is_background] / scale)
    if matrix is None and (correlation := _correlate_images(first, second)) < SAME_VIEW_CORRELATION:
        matrix = _estimate_from_features(first, second, corners / np.tile(scale, 2))
        if matrix is None:
            # If targets cover most of the frame, their motion can explain a low correlation.
            is_cut = correlation < SAME_SCENE_CORRELATION and is_background.mean() > 0.5
            return CameraMotion(is_cut=bool(is_cut))
    if matrix is None or matrix is IDENTITY:
        return CameraMotion()
    column_scale = np.array([*scale, 1], np.float64)
    return CameraMotion((matrix * scale[:, None] / column_scale).astype(np.float32))


def compose_matrices(first: Floats | None, second: Floats) -> Floats:
    """Return the (2, 3) transform that applies `first`, if any, and then `second`."""
    if first is None or first is IDENTITY:
        return second
    composed = second[:, :2] @ first
    composed[:, 2] += second[:, 2]
    return composed


def _estimate_from_flow(first: Pixels, second: Pixels, points: Floats) -> np.ndarray | None:
    if len(points) < MIN_POINT_COUNT:
        return None
    end_points, statuses, _ = cv2.calcOpticalFlowPyrLK(
        first, second, points, points.copy(), winSize=(16, 16), maxLevel=2, criteria=_FLOW_CRITERIA
    )
    has_flow = statuses.ravel() > 0
    points, end_points = points[has_flow], end_points[has_flow]
    min_inlier_count = max(MIN_POINT_COUNT, MIN_INLIER_FRACTION * len(points))
    static_count = np.count_nonzero(np.abs(end_points - points).max(1) < MAX_STATIC_FLOW_PX)
    if static_count >= max(min_inlier_count, len(points) / 2):
        return IDENTITY
    return _fit_transform(points, end_points, FLOW_INLIER_PX, min_inlier_count, 100)


def _estimate_from_features(first: Pixels, second: Pixels, corners: Floats) -> np.ndarray | None:
    background_mask = np.ones_like(first)
    for x0, y0, x1, y1 in corners.clip(0, max(first.shape)).astype(int).tolist():
        background_mask[y0:y1, x0:x1] = 0
    orb = cv2.ORB.create(600, 1.15, 5, edgeThreshold=12, patchSize=21, fastThreshold=6)
    start_keypoints, start_descriptors = orb.detectAndCompute(
        cv2.equalizeHist(first), background_mask
    )
    end_keypoints, end_descriptors = orb.detectAndCompute(cv2.equalizeHist(second), None)
    if min(len(start_keypoints), len(end_keypoints)) < MIN_POINT_COUNT:
        return None
    matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
    pairs = [
        (start_keypoints[match.queryIdx].pt, end_keypoints[match.trainIdx].pt)
        for match in matcher.match(start_descriptors, end_descriptors)
    ]
    points, end_points = np.array(pairs, np.float32).reshape(-1, 2, 2).transpose(1, 0, 2).copy()
    min_inlier_count = max(2 * MIN_POINT_COUNT, 0.1 * len(pairs))
    return _fit_transform(points, end_points, FEATURE_INLIER_PX, min_inlier_count, 2000)


def _fit_transform(
    points: np.ndarray,
    end_points: np.ndarray,
    inlier_px: float,
    min_inlier_count: float,
    max_iterations: int,
) -> np.ndarray | None:
    """Fit a similarity transform with RANSAC. Returns None if there is no plausible one."""
    if len(points) < min_inlier_count:
        return None
    matrix, inlier_mask = cv2.estimateAffinePartial2D(
        points, end_points, ransacReprojThreshold=inlier_px, maxIters=max_iterations
    )
    if matrix is None or np.count_nonzero(inlier_mask) < min_inlier_count:
        return None
    return matrix if 1 / MAX_ZOOM < np.hypot(*matrix[0, :2]) < MAX_ZOOM else None


def _correlate_images(first: Pixels, second: Pixels) -> float:
    """Return the normalized cross-correlation, or 1 if either image is uniform."""
    if min(cv2.meanStdDev(image)[1].item() for image in (first, second)) < 2:
        return 1.0
    return float(cv2.matchTemplate(first, second, cv2.TM_CCOEFF_NORMED).item())
