"""Procedural sprites: random masks, textured with a crop of an image."""

import cv2
import numpy as np
from numpy.random import Generator

from siamfast_model.training.synthesis.canvas import Array
from siamfast_model.training.synthesis.sprites import (
    LABEL_MARGIN,
    Sprite,
    create_sprite,
    resize_image,
)


def sample_polygon(image: Array, sprite_px: int, rng: Generator) -> Sprite:
    """Return a rectangle or a star-shaped polygon."""
    size = _compute_size(np.exp(rng.normal(0, 0.4)), sprite_px)
    alpha = np.full(size[::-1], 255, np.uint8)
    if rng.random() < 0.7:
        alpha[:] = 0
        angles = np.linspace(0, 2 * np.pi, rng.integers(6, 24), endpoint=False)
        radii = rng.uniform(rng.uniform(0.3, 1), 1, (len(angles), 1))
        vertices = np.stack([np.cos(angles), np.sin(angles)], 1) * radii
        vertices = (vertices - vertices.min(0)) / np.ptp(vertices, axis=0)
        cv2.fillPoly(alpha, [(vertices * size).astype(np.int32)], (255,))
    pixels = _sample_texture(image, size, np.array(size) * rng.uniform(0.2, 2), rng)
    return _create_padded_sprite(pixels, alpha, sprite_px)


def sample_pole(image: Array, sprite_px: int, rng: Generator) -> Sprite:
    """Return a thin rectangle, which is vertical more often than horizontal."""
    size = _compute_size(rng.uniform(1.5, 4.5) ** (-1 if rng.random() < 0.2 else 1), sprite_px)
    pixels = _sample_texture(image, size, rng.integers(2, 40, 2), rng)
    return _create_padded_sprite(pixels, np.full(size[::-1], 255, np.uint8), sprite_px)


def sample_lattice(image: Array, sprite_px: int, rng: Generator) -> Sprite:
    """Return sparse lines and discs, which occlude as a fence or branches do."""
    side = 2 * sprite_px
    alpha = np.zeros((side, side), np.uint8)
    origin, endpoint_scale = rng.uniform(0, side, 2), rng.uniform(0.1, 1)
    for _ in range(rng.integers(5, 30)):
        endpoints = [origin + rng.normal(0, endpoint_scale * side / 2, 2), rng.uniform(0, side, 2)]
        start, end = np.array(endpoints, int).tolist()
        if rng.random() < 0.3:
            cv2.circle(alpha, end, int(rng.integers(2, 9)), (255,), cv2.FILLED)
        else:
            cv2.line(alpha, start, end, (255,), int(rng.integers(1, 4)))
    pixels = _sample_texture(image, (side, side), rng.integers(2, 80, 2), rng)
    return _create_padded_sprite(pixels, alpha, sprite_px)


def sample_foliage(image: Array, sprite_px: int, rng: Generator) -> Sprite:
    """Return dense lines that are thinner than a tile's pixels, for a semi-transparent occluder."""
    side = 4 * sprite_px
    alpha = np.zeros((side, side), np.uint8)
    starts = rng.normal(side / 2, side / 6, (rng.integers(80, 400), 1, 2))
    lines = starts + np.cumsum(rng.normal(0, rng.uniform(3, 14), (len(starts), 3, 2)), 1)
    cv2.polylines(alpha, list(lines.astype(np.int32)), False, (255,), int(rng.integers(1, 3)))
    size = (side // 2, side // 2)
    pixels = _sample_texture(image, size, rng.integers(20, 300, 2), rng)
    return _create_padded_sprite(pixels, resize_image(alpha, size), sprite_px)


def _create_padded_sprite(pixels: Array, alpha: Array, sprite_px: int) -> Sprite:
    margin = int(LABEL_MARGIN * sprite_px)
    pixels = cv2.copyMakeBorder(pixels, margin, margin, margin, margin, cv2.BORDER_REFLECT)
    box = np.array([0, 0, *alpha.shape[::-1]], np.float64) + margin
    return create_sprite(pixels, np.pad(alpha, margin), np.zeros(2, int), box, is_outlined=True)


def _sample_texture(image: Array, size: tuple[int, int], crop_size: Array, rng: Generator) -> Array:
    image_size = np.array(image.shape[1::-1])
    crop_size = np.clip(crop_size, 2, image_size).astype(int)
    x, y = rng.integers(0, image_size - crop_size + 1)
    return resize_image(image[y : y + crop_size[1], x : x + crop_size[0]], size)


def _compute_size(stretch: float, sprite_px: int) -> tuple[int, int]:
    """Return a width and a height whose ratio is `1 / stretch**2`."""
    return max(int(sprite_px / stretch), 4), max(int(sprite_px * stretch), 4)
