"""Clips that are windows of real, labeled video: for training, and for validation."""

from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from siamfast_core.sequences import Sequence
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR
from siamfast_model.training.data.sources import MIN_SIDE_PX, MIN_VISIBILITY, read_frame
from siamfast_model.training.synthesis.canvas import Array
from siamfast_model.training.synthesis.parameters import reflect_indices

HELD_OUT_FRACTION = 0.12
"""The final part of each fully labeled sequence, which is used only for validation."""
MAX_STEP_S = 0.2
FIRST_GAP_RANGE_S = (0.1, 6.0)
SPARSE_FPS = 5.0
"""The frame rate that is assumed for clips whose frames are far apart."""
MAX_SIZE_RATIO = 2.2
"""Other objects of a window are tracked if their size is within this factor of the primary's."""


class VideoWindow(NamedTuple):
    """F square frames around one object, and the K objects that are labeled in any of them."""

    images: Array
    """(F, S, S, 3) BGR."""
    bounds: Array
    """(F, 4) corners of the part of each image that lies inside the video's frame."""
    corners: Array
    """(K, F, 4), the primary object first. NaN where an object is not labeled."""
    visibility: Array
    """(K, F)."""
    identities: Array
    """(K,)."""


class LabeledVideo:
    """A range of one sequence's frames, with the labels as dense arrays."""

    def __init__(self, sequence: Sequence, is_sparse: bool, span: tuple[float, float] = (0, 1)):
        """`span` is the start and the end of the range, as fractions of the sequence."""
        self.sequence, self._is_sparse = sequence, is_sparse
        labels = sequence.labels
        start, end = np.multiply(span, labels.frames.max(initial=0) + 1).astype(int)
        is_large = (labels.boxes[:, 2:] - labels.boxes[:, :2]).min(1) >= MIN_SIDE_PX
        labels = labels[
            labels.evaluated_mask & is_large & (labels.frames >= start) & (labels.frames < end)
        ]
        self._ids, rows = np.unique(labels.ids, return_inverse=True)
        self._corners = np.full((len(self._ids), end, 4), np.nan, np.float32)
        self._visibility = np.zeros((len(self._ids), end), np.float32)
        self._corners[rows, labels.frames] = labels.boxes
        self._visibility[rows, labels.frames] = labels.visibility
        self._primary_rows = np.flatnonzero((self._visibility >= MIN_VISIBILITY).any(1))

    def __bool__(self) -> bool:
        return bool(len(self._primary_rows))

    @cached_property
    def _fps(self) -> float:
        return SPARSE_FPS if self._is_sparse else self.sequence.fps

    def sample_window(
        self, frame_count: int, canvas_px: int, object_px: float, rng: Generator
    ) -> VideoWindow:
        """Frame 0 may be seconds away from the others, which are close together."""
        primary = int(rng.choice(self._primary_rows))
        frames = self._sample_frames(primary, frame_count, rng)
        corners = self._corners[:, frames]
        centers = (corners[primary, :, :2] + corners[primary, :, 2:]) / 2
        sizes = np.sqrt((corners[primary, :, 2:] - corners[primary, :, :2]).prod(1))
        sizes[1:] = sizes[1]
        zooms = object_px / sizes
        centers += rng.normal(0, 0.25, 2) * sizes[:, None]
        shifts = canvas_px / 2 - centers * zooms[:, None]
        crops = [
            _crop_frame(read_frame(self.sequence, int(frame)), zoom, shift, canvas_px)
            for frame, zoom, shift in zip(frames, zooms, shifts, strict=True)
        ]
        images, bounds = map(np.array, zip(*crops, strict=True))
        corners = corners * zooms[:, None] + np.tile(shifts, 2)
        low, high = (
            corners[..., part].clip(bounds[:, :2], bounds[:, 2:]) for part in np.s_[:2, 2:]
        )
        inside_fractions = (high - low).prod(2) / (corners[..., 2:] - corners[..., :2]).prod(2)
        # A label's visibility already counts the frame's edge, but not the window's.
        visibility = np.minimum(self._visibility[:, frames], np.nan_to_num(inside_fractions))
        others = np.flatnonzero(visibility.any(1))
        rows: Array = np.r_[primary, rng.permutation(others[others != primary])]
        identities = np.array([self._compute_identity(row) for row in rows.tolist()])
        return VideoWindow(images, bounds, corners[rows], visibility[rows], identities)

    def _compute_identity(self, row: int) -> int:
        """Hash the object's first box, which is the same in every process."""
        boxes = self._corners[row]
        return hash((len(boxes), *boxes[np.isfinite(boxes[:, 0]).argmax()].tolist()))

    def _sample_frames(self, row: int, frame_count: int, rng: Generator) -> Array:
        labeled = np.flatnonzero(np.isfinite(self._corners[row, :, 0]))
        visible = np.flatnonzero(self._visibility[row] >= MIN_VISIBILITY)
        stride = round(max(MAX_STEP_S * self._fps, 1) ** rng.random())
        direction = rng.choice([-1, 1])
        indices = rng.integers(len(labeled)) + direction * stride * np.arange(frame_count - 1)
        later = labeled[reflect_indices(indices, len(labeled))]
        gap = np.exp(rng.uniform(*np.log(FIRST_GAP_RANGE_S))) * self._fps
        return np.r_[visible[np.abs(visible - (later[0] - direction * gap)).argmin()], later]


def _crop_frame(image: Array, zoom: float, shift: Array, canvas_px: int) -> tuple[Array, Array]:
    """The canvas on which the image's point p is at `p * zoom + shift`, and its valid corners."""
    bounds = np.r_[shift, np.multiply(image.shape[1::-1], zoom) + shift].clip(0, canvas_px)
    while zoom < 0.5:
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        zoom = 2 * zoom
    # OpenCV puts a pixel's center, not its corner, at integer coordinates.
    matrix = np.column_stack([zoom * np.eye(2), shift + (zoom - 1) / 2])
    return cv2.warpAffine(image, matrix, (canvas_px,) * 2, borderValue=PIXEL_MEAN_BGR), bounds
