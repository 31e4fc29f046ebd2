"""Sprites: objects that are extracted from images by their outlines."""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from siamfast_model.training.data.sources import Instance
from siamfast_model.training.synthesis.canvas import Array

CONTEXT_MARGIN = 1.9
LABEL_MARGIN = 0.3
"""How far a sprite's pixels and its labels extend past its box, in units of its size."""


class Sprite(NamedTuple):
    pixels: Array
    """The object with the surrounding part of its source image."""
    labels: Array
    """For each pixel of the box and its margin: alpha, and x and y in the box from 0 to 255."""
    label_origin: Array
    """The top left corner of `labels` in `pixels`."""
    box: Array
    """Corners in `pixels`."""
    box_offsets: Array
    """(4,) offsets from the outline's corners to the labeled box's, as fractions of its sides."""
    is_outlined: bool

    @property
    def size(self) -> float:
        """The geometric mean side of the box."""
        return float(np.sqrt((self.box[2:] - self.box[:2]).prod()))


@lru_cache(maxsize=30_000)
def extract_sprite(instance: Instance, sprite_px: int) -> Sprite:
    """Crop and resize `instance` to size `sprite_px`. With no outline, its mask is an ellipse."""
    image, box = instance.read_image(), instance.box.reshape(2, 2).astype(np.float64)
    size = np.sqrt((box[1] - box[0]).prod())
    context = box + CONTEXT_MARGIN * size * np.array([[-1], [1]])
    image_size = np.array(image.shape[1::-1])
    low = np.clip(context[0], 0, image_size - 2).astype(int)
    high = np.clip(context[1], low + 2, image_size).astype(int)
    shape = np.rint((high - low) * sprite_px / size).astype(int).clip(2)
    zoom = shape / (high - low)
    pixels = resize_image(image[low[1] : high[1], low[0] : high[0]], tuple(shape))
    box = (box - low) * zoom
    origin = np.floor(box[0] - LABEL_MARGIN * sprite_px).astype(int)
    # The mask is drawn at twice the resolution, for antialiasing.
    label_size = np.ceil(box[1] + LABEL_MARGIN * sprite_px - origin).astype(int)
    mask = np.zeros(label_size[::-1] * 2, np.uint8)
    for polygon in instance.polygons:
        points = (np.clip((polygon - low) * zoom, *box) - origin) * 2 - 0.5
        cv2.fillPoly(mask, [np.rint(points).astype(np.int32)], (255,))
    if not (is_outlined := bool(mask.any())):
        ellipse = (box.mean(0) - origin) * 2 - 0.5, (box[1] - box[0]) * 2 - 1, 0
        cv2.ellipse(mask, ellipse, (255,), cv2.FILLED)
    alpha = cv2.resize(mask, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return create_sprite(pixels, alpha, origin, box.ravel(), is_outlined)


def create_sprite(
    pixels: Array, alpha: Array, label_origin: Array, box: Array, is_outlined: bool
) -> Sprite:
    sides, offsets = box[2:] - box[:2], np.zeros(4)
    if (mask_box := compute_mask_box(alpha)) is not None:
        offsets = (box - mask_box - np.tile(label_origin, 2)) / np.tile(sides, 2)
    positions = [
        ((np.arange(length) + 0.5 + start) / side * 255).clip(0, 255).astype(np.uint8)
        for length, start, side in zip(
            alpha.shape[::-1], label_origin - box[:2], sides, strict=True
        )
    ]
    labels = np.dstack([alpha, *np.meshgrid(*positions)])
    return Sprite(pixels, labels, label_origin, box, offsets.clip(-0.25, 0.25), is_outlined)


def compute_mask_box(alpha: Array) -> Array | None:
    """Return the sub-pixel corners of a soft mask, or None if a side is under 3 pixels."""
    edges = []
    for axis in (0, 1):
        profile = [0, *cv2.reduce(alpha, axis, cv2.REDUCE_MAX).ravel().tolist(), 0]
        opaque_indices = [index for index, value in enumerate(profile) if value > 110]
        if len(opaque_indices) < 3:
            return None
        first, last = opaque_indices[0], opaque_indices[-1]
        edges.append(first - (profile[first] + profile[first - 1]) / 255)
        edges.append(last - 1 + (profile[last] + profile[last + 1]) / 255)
    return np.array([edges[0], edges[2], edges[1], edges[3]])


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Resize to (width, height). Repeated halving avoids aliasing faster than INTER_AREA."""
    while image.shape[1] > 2 * size[0] and image.shape[0] > 2 * size[1]:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2))
    return cv2.resize(image, size)
