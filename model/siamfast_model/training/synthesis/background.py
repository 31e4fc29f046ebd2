"""A clip's background: a still under camera motion, and the frame's edges."""

import cv2
import numpy as np
from numpy.random import Generator

from siamfast_model.structures.pixels import PIXEL_MEAN_BGR
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.synthesis.canvas import REGION_ID, Array, Canvas
from siamfast_model.training.synthesis.parameters import BASE_CANVAS_PX, ClipParameters


def sample_backgrounds(
    dataset: TrainingDataset, parameters: ClipParameters, rng: Generator
) -> tuple[list[Array], Array]:
    """Return each frame's background, and the (F, 4) corners of one region that moves with it."""
    timing, canvas_px = parameters.timing, parameters.canvas_px
    canvas_scale = canvas_px / BASE_CANVAS_PX
    backgrounds, region_corners = [], []
    velocity = rng.normal(0, 7 * canvas_scale * timing.frame_interval, 2) * (rng.random() < 0.6)
    stretch = np.exp(rng.normal(0, 0.35) * np.array([1, -1]))
    half_sides = parameters.object_px / 2 * stretch
    region = rng.normal(0, 25 * canvas_scale, 2) + half_sides * np.array([[-1], [1]])
    for frame, zoom_noise in enumerate(timing.sample_correlated_noise(rng, 1, 0.3)[:, 0]):
        if not frame or (frame == 1 and timing.has_gap and rng.random() < 0.8):
            image = dataset.sample_image(rng)
            sides = np.array(image.shape[1::-1])
            # A large scale gives a background with little texture, like a sky or a road.
            max_log_scale = 0.5 if rng.random() < 0.8 else 3
            scale = max(float(np.exp(rng.uniform(-0.8, max_log_scale))), canvas_px / sides.min())
            crop_center = sides / 2 + (sides - canvas_px / scale) * rng.uniform(-0.5, 0.5, 2)
        zoom, center = np.exp(0.06 * zoom_noise), canvas_px / 2 + velocity * frame
        shift = center - 0.5 - (crop_center - 0.5) * scale * zoom
        matrix = np.column_stack([np.eye(2) * scale * zoom, shift])
        size = (canvas_px, canvas_px)
        backgrounds.append(cv2.warpAffine(image, matrix, size, borderMode=cv2.BORDER_REFLECT))
        region_corners.append((center + region * zoom).ravel())
    return backgrounds, np.array(region_corners)


def label_region(canvas: Canvas, corners: Array) -> None:
    """Label a rectangle of the background as the object REGION_ID."""
    x0, y0, x1, y1 = np.rint(corners).astype(int).tolist()
    xs, ys = np.meshgrid(np.linspace(0, 255, x1 - x0), np.linspace(0, 255, y1 - y0))
    labels = np.dstack([np.full_like(xs, REGION_ID), xs, ys]).astype(np.uint8)
    canvas.write_labels(labels, labels[..., 0].copy(), x0, y0)
    canvas.boxes[REGION_ID], canvas.areas[REGION_ID] = corners, xs.size


def sample_frame_bounds(parameters: ClipParameters, centers: Array, rng: Generator) -> Array:
    """Return (F, 4) corners of the frame. One edge may be near the object at (F, 2) `centers`."""
    timing, canvas_px = parameters.timing, parameters.canvas_px
    bounds = np.tile([0, 0, canvas_px, canvas_px], (timing.frame_count, 1))
    if rng.random() < 0.15:
        edge = rng.integers(4)
        sign = 1 if edge >= 2 else -1
        noise = timing.sample_correlated_noise(rng, 1, 0.6)[:, 0]
        offsets = parameters.object_px * (0.45 + 0.5 * noise)
        bounds[:, edge] = (centers[:, edge % 2] + sign * offsets).clip(1, canvas_px - 1)
    return bounds


def clear_outside_bounds(canvas: Canvas, bounds: Array) -> None:
    """Fill the canvas outside the corners `bounds` with the color that pads tiles."""
    x0, y0, x1, y1 = bounds
    for outside in (np.s_[:y0], np.s_[y1:], np.s_[:, :x0], np.s_[:, x1:]):
        canvas.image[outside], canvas.labels[outside] = PIXEL_MEAN_BGR, 0
