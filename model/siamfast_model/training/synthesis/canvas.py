"""One synthetic frame, composited back to front, with a label for each pixel."""

from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

OCCLUDER_ID = 255
"""The label id of all sprites that are not targets."""
REGION_ID = 254
"""The label id of the target that is an arbitrary region of the background."""


class Canvas:
    def __init__(self, image: Array) -> None:
        self.image = image
        self.labels = np.zeros_like(image)
        """For each pixel: the visible object's label id or 0, and the x and y of that point in the
        object's box, from 0 to 255."""
        self.boxes: dict[int, Array] = {}
        """By label id, the corners of the whole object, with occluded and out-of-frame parts."""
        self.areas: dict[int, int] = {}
        """By label id, the pixel count of the whole object."""

    def blend_layer(self, pixels: Array, alpha: Array, left: int, top: int) -> None:
        """Composite a layer with a float32 `alpha` over the image."""
        if slices := self._intersect_layer(alpha.shape, left, top):
            target, source = slices
            alpha = alpha[source]
            self.image[target] = cv2.blendLinear(
                pixels[source], self.image[target], alpha, 1 - alpha
            )

    def write_labels(self, labels: Array, mask: Array, left: int, top: int) -> None:
        if slices := self._intersect_layer(mask.shape, left, top):
            target, source = slices
            cv2.copyTo(labels[source], mask[source], self.labels[target])

    def _intersect_layer(
        self, shape: tuple[int, ...], left: int, top: int
    ) -> tuple[Any, Any] | None:
        """Return the intersection as slices of the canvas and of the layer, if it is not empty."""
        height, width = self.image.shape[:2]
        x0, y0 = max(left, 0), max(top, 0)
        x1, y1 = min(left + shape[1], width), min(top + shape[0], height)
        if x1 <= x0 or y1 <= y0:
            return None
        return np.s_[y0:y1, x0:x1], np.s_[y0 - top : y1 - top, x0 - left : x1 - left]
