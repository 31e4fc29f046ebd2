"""Synthetic scenes in which a test sets the position and scale of each object."""

import cv2
import numpy as np

from siamfast_model import Detections, TargetState
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_testing.scenes import Scene

WIDTH, HEIGHT = 320, 240


class SyntheticObject:
    def __init__(self, seed, size=36):
        scene = Scene(WIDTH, HEIGHT, 1, object_size=size, seed=seed)
        x0, y0, x1, y1 = scene.get_boxes(0)[0].astype(int)
        self.pixels = scene.render_frame(0)[y0:y1, x0:x1]
        background = Scene(WIDTH, HEIGHT, 0, seed=seed).render_frame(0)[y0:y1, x0:x1]
        self.mask = (self.pixels != background).any(2).astype(np.uint8)

    def get_box(self, corner, scale=1):
        return np.float32([*corner, *np.add(corner, np.multiply(self.mask.shape[::-1], scale))])

    def draw(self, image, corner, scale=1):
        matrix = np.float32([[scale, 0, corner[0]], [0, scale, corner[1]]])
        pixels, mask = (
            cv2.warpAffine(array, matrix, image.shape[1::-1]) for array in (self.pixels, self.mask)
        )
        image[mask > 0] = pixels[mask > 0]
        return image


class SyntheticScene:
    """A background on which copies of one object are drawn at the given top-left corners."""

    def __init__(self, seed, size=36, frame_size=(WIDTH, HEIGHT)):
        self.seed, self.object = seed, SyntheticObject(seed, size)
        self.background = Scene(*frame_size, 0, seed=seed).render_frame(0)
        self._rng = np.random.default_rng(seed)

    def get_boxes(self, *corners):
        return np.float32([self.object.get_box(corner) for corner in corners]).reshape(-1, 4)

    def render_image(self, *corners):
        image = self.background.copy()
        for corner in corners:
            self.object.draw(image, corner)
        return image

    def add_sensor_noise(self, image):
        """Add sensor noise, so that no two frames are equal."""
        return cv2.add(image, self._rng.integers(0, 5, image.shape, np.uint8))

    def initialize_targets(self, tracker, *corners):
        return tracker.init_targets(self.render_image(*corners), self.get_boxes(*corners))


def create_detections(boxes, score=0.9, **arguments):
    return Detections(boxes, np.full(len(boxes), score), **arguments)


def get_tracked_ids(result):
    return result.ids[result.states == TargetState.TRACKED].tolist()


def get_overlapping_ids(result, box, min_iou=0.5):
    is_overlapping = compute_corner_iou(result.boxes, np.float32(box)) > min_iou
    return result.ids[is_overlapping & (result.states == TargetState.TRACKED)].tolist()
