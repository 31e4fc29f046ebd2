"""Whether two frames are consecutive, estimated from pixels, for an outlier timestamp."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from siamfast_core.types import Floats, Pixels
from siamfast_model.structures.boxes import compute_size, to_corners
from siamfast_model.structures.frames import FrameResolutions, ScaledImage
from siamfast_model.tracking.motion.camera import CameraMotion
from siamfast_model.tracking.motion.kalman import warp_boxes
from siamfast_model.tracking.state.session import SessionState
from siamfast_model.tracking.state.status import TRACKED

MIN_PIXEL_CHANGE = 20
"""Smaller differences are sensor noise or compression artifacts."""
MIN_CHANGED_FRACTION = 0.001
GAP_CHANGE_RATIO = 1.8
"""A frame follows a gap if this many times more pixels changed than in any reference pair."""
REFERENCE_PAIR_COUNT = 5
MAX_PREDICTABLE_FRAMES = 100
"""Over a longer gap, the change of the whole frame is more reliable than the tracks' motion."""
MAX_CHECKED_TRACKS = 8
MIN_PATCH_PX = 4
SEARCH_MARGIN_PX = 2
GAP_ERROR_FRACTION = 0.4
"""The relative error allowed in a target's predicted displacement over a gap."""
MIN_PATCH_CORRELATION = 0.5
CORRELATION_MARGIN = 0.05


@dataclass
class FrameContinuity:
    """Compares a frame with the last one that `state` tracked, `frame_count` frames earlier."""

    state: SessionState
    resolutions: FrameResolutions
    camera: CameraMotion
    frame_count: int

    def indicates_gap(self, elapsed: float) -> bool:
        """Whether the frames support a gap of `elapsed` intervals. True if inconclusive."""
        state = self.state
        if self.camera.is_cut or state.frame_size != self.resolutions.gray_thumbnail.size:
            return True
        if self._changes:
            change, reference_change = self._changes
            if change > GAP_CHANGE_RATIO * reference_change + MIN_CHANGED_FRACTION:
                return True
            if elapsed > MAX_PREDICTABLE_FRAMES:
                return False
        if state.reference_image is None or state.untracked_camera_matrix is not None:
            return self._changes is None
        return self._have_tracks_jumped(state.reference_image, elapsed)

    def indicates_shorter_interval(self) -> bool:
        """Whether clearly fewer pixels changed than in a frame interval."""
        if not self._changes or self.camera.is_frozen:
            return False
        change, reference_change = self._changes
        return 2 * GAP_CHANGE_RATIO * change + MIN_CHANGED_FRACTION < reference_change

    @cached_property
    def _changes(self) -> tuple[float, float] | None:
        """The fraction of pixels that changed, and its maximum over recent pairs with no gap."""
        lag, thumbnail = self.frame_count, self.resolutions.thumbnail
        frames = [
            (frame.time, frame.thumbnail.pixels)
            for frame in self.state.history[-REFERENCE_PAIR_COUNT - lag :]
            if frame.thumbnail and frame.thumbnail.size == thumbnail.size
        ]
        reference_changes = [
            _measure_change(first, second)
            for (start, first), (end, second) in zip(frames, frames[lag:], strict=False)
            if end - start < 1.5 * lag
        ]
        if not reference_changes:
            return None
        return _measure_change(frames[-1][1], thumbnail.pixels), max(reference_changes)

    def _have_tracks_jumped(self, previous: ScaledImage, elapsed: float) -> bool:
        """Whether the fastest visible tracks are absent from their positions for consecutive
        frames, or match better at their positions for a gap of `elapsed` intervals."""
        tracks = self.state.tracks
        tracks = tracks[(tracks.status <= TRACKED) & (tracks.time_since_update == 0)]
        speeds = np.hypot(*tracks.velocity[:, :2].T) / compute_size(tracks.boxes)[:, 0]
        rows = np.argsort(-speeds, kind="stable")[:MAX_CHECKED_TRACKS]
        boxes, first, second = (
            tracks.boxes[rows],
            previous.pixels,
            self.resolutions.gray_thumbnail.pixels,
        )
        scale = np.divide(first.shape[::-1], previous.size, dtype=np.float32)
        shifts = (warp_boxes(boxes, self.camera.matrix[None])[:, :2] - boxes[:, :2]) * scale
        gap_frames, jump_votes = min(elapsed, MAX_PREDICTABLE_FRAMES), 0.0
        for row, corners, shift in zip(
            rows, to_corners(boxes) * np.tile(scale, 2), shifts, strict=True
        ):
            velocity = tracks.velocity[row, :2] * scale
            correlation = _correlate_patch(
                first, second, corners, shift + velocity * self.frame_count, SEARCH_MARGIN_PX
            )
            if correlation is not None:
                gap_shift = velocity * gap_frames
                margin_px = SEARCH_MARGIN_PX + int(GAP_ERROR_FRACTION * np.abs(gap_shift).max())
                gap_correlation = _correlate_patch(
                    first, second, corners, shift + gap_shift, margin_px
                )
                threshold = max(MIN_PATCH_CORRELATION, (gap_correlation or 0) - CORRELATION_MARGIN)
                jump_votes += speeds[row] if correlation < threshold else -speeds[row]
        return bool(jump_votes > 0)


def _measure_change(first: Pixels, second: Pixels) -> float:
    return np.count_nonzero(cv2.absdiff(first, second) > MIN_PIXEL_CHANGE) / first.size


def _correlate_patch(
    first: Pixels, second: Pixels, corners: Floats, shift: Floats, margin_px: int
) -> float | None:
    """The best correlation of a box in `first` with `second`, near the box moved by `shift`.

    Returns None if too little of the box is inside both images.
    """
    image_size, offset = np.array(first.shape[::-1]), np.rint(shift).astype(int)
    start = np.maximum(corners[:2].astype(int), np.maximum(-offset, 0))
    end = np.minimum(corners[2:].astype(int), image_size - np.maximum(offset, 0))
    if (end - start < MIN_PATCH_PX).any():
        return None
    patch = first[start[1] : end[1], start[0] : end[0]]
    start, end = np.maximum(start + offset - margin_px, 0), end + offset + margin_px
    window = second[start[1] : end[1], start[0] : end[0]]
    return float(cv2.matchTemplate(window, patch, cv2.TM_CCOEFF_NORMED).max())
