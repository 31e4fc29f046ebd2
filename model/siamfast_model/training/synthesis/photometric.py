"""Photometric augmentation of a clip's frames, which also hides compositing artifacts."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from siamfast_model.training.synthesis.canvas import OCCLUDER_ID, REGION_ID, Array, Canvas
from siamfast_model.training.synthesis.parameters import BASE_CANVAS_PX, Timing

_GRAY_LEVELS = np.arange(256) / 255
_NOISE_MEAN, _NOISE_STD = 127.5, 74
"""Of uniformly distributed bytes."""


def apply_photometric_augmentation(canvases: list[Canvas], timing: Timing, rng: Generator) -> None:
    """Vary illumination, color, resolution, blur, noise and compression, in place."""
    side = len(canvases[0].image)
    is_night, has_shading, has_motion_blur = rng.random(3) < (0.09, 0.25, 0.1)
    log_gain = rng.normal(-0.7, 0.3) if is_night else rng.normal(-0.03, 0.2)
    log_gamma, haze = rng.normal(0, 0.2), rng.uniform(0, 0.3) ** 2 * 3 * (not is_night)
    saturation = 0 if rng.random() < 0.1 else rng.uniform(0.5, 1.2)
    mixing = (saturation * np.eye(3) + (1 - saturation) / 3) * np.exp(
        rng.normal(0, 0.2 if is_night else 0.04, (3, 1)) * (saturation > 0)
    )
    is_inverted = not saturation and rng.random() < 0.3  # This resembles thermal video.
    log_downscale, noise_std = rng.normal(-0.2, 0.55), rng.uniform(0, 2) ** 2
    jpeg_quality = int(rng.integers(35, 90)) if rng.random() < 0.12 else 0
    shadings = timing.sample_correlated_noise(rng, 25, 0.3).reshape(-1, 5, 5).astype(np.float32)
    drifts = timing.sample_correlated_noise(rng, 8, 0.25)
    for canvas, drift, shading in zip(canvases, drifts, shadings, strict=True):
        image = cv2.transform(canvas.image, mixing * np.exp(0.02 * drift[:3, None] * saturation))
        if has_shading:
            percentages = (np.exp(0.25 * shading) * 100).clip(0, 255).astype(np.uint8)
            gains = cv2.cvtColor(cv2.resize(percentages, (side, side)), cv2.COLOR_GRAY2BGR)
            image = cv2.multiply(image, gains, scale=0.01)
        levels = _GRAY_LEVELS[::-1] if is_inverted else _GRAY_LEVELS
        levels = levels ** np.exp(log_gamma + 0.07 * drift[3])
        levels = (levels * (1 - haze) + haze * 0.6) * np.exp(log_gain + 0.1 * drift[4])
        image = cv2.LUT(image, (levels * 255).clip(0, 255).astype(np.uint8))
        if has_motion_blur and timing.frame_interval:
            image = cv2.blur(image, (rng.integers(0, 3, 2) * 2 + 1).tolist())
        reduced_side = int(side / np.exp(np.clip(log_downscale + 0.3 * drift[5], 0, 1.3)))
        if reduced_side < 0.9 * side:
            blurred = cv2.GaussianBlur(image, (3, 3), 0.4 * side / reduced_side)
            image = cv2.resize(blurred, (reduced_side, reduced_side))
        x, y = rng.integers(0, 64, 2)
        noise = _get_noise_image(side + 64)[y : y + len(image), x : x + len(image)]
        noise_offset = -noise_std * _NOISE_MEAN / _NOISE_STD
        image = cv2.addWeighted(image, 1, noise, noise_std / _NOISE_STD, noise_offset)
        if jpeg_quality:
            encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, jpeg_quality])[1]
            image = np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))
        canvas.image = cv2.resize(image, (side, side))


def add_night_lights(canvases: list[Canvas], rng: Generator) -> None:
    """Darken the frames, and add point lights: some fixed to the objects, and some static."""
    side, gain = len(canvases[0].image), np.exp(rng.uniform(-1.3, -0.3))
    positions_in_box = rng.uniform(10, 245, (rng.integers(1, 4), 2))
    radius = rng.uniform(1, 2.6) * side / BASE_CANVAS_PX
    static_centers = rng.integers(0, side, (rng.poisson(2), 2))
    color = 255 * rng.uniform(0.4, 1, 3) ** rng.integers(0, 2)
    for canvas in canvases:
        label_ids, points = canvas.labels[..., 0].ravel(), canvas.labels[..., 1:].reshape(-1, 2)
        centers = static_centers.tolist()
        for label_id in canvas.boxes.keys() - {OCCLUDER_ID, REGION_ID}:
            if len(indices := np.flatnonzero(label_ids == label_id)):
                distances = np.abs(points[indices, None] - positions_in_box).sum(2)
                nearest = indices[distances.argmin(0)[distances.min(0) < 60]]
                centers += np.column_stack([nearest % side, nearest // side]).tolist()
        lights = np.zeros_like(canvas.image)
        for center in centers:
            cv2.circle(lights, center, round(radius), color.tolist(), cv2.FILLED)
        lights = cv2.GaussianBlur(lights, (0, 0), 0.6 * radius)
        canvas.image = cv2.addWeighted(canvas.image, gain, lights, 2.0, 0)


@cache
def _get_noise_image(side: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (side, side, 3), np.uint8)
