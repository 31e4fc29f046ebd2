"""A stream with much state to resume: camera motion, an occluded target and detections."""

import math

import numpy as np

from siamfast_core.options import SessionOptions
from siamfast_core.types import Detections, Floats, Frame
from siamfast_testing.scenes import Scene

WIDTH, HEIGHT, PAN_PX = 320, 240, 40
DETECT_EVERY = 5
OCCLUDED_FRAMES = range(10, 50)
OCCLUSION_PERIOD = 70
"""In frames. The first object is absent during `OCCLUDED_FRAMES` of each period."""
SESSION_OPTIONS = SessionOptions(retire_after_frames=1000)


class PanningScene:
    def __init__(self, seed: int = 0) -> None:
        self._scene = Scene(WIDTH + PAN_PX, HEIGHT, 4, object_size=34, speed=0.012, seed=seed)
        self._background = Scene(WIDTH + PAN_PX, HEIGHT, 0, seed=seed).render_frame(0)

    def get_boxes(self, index: int) -> Floats:
        return self._scene.get_boxes(index) - np.array(
            [self._get_pan_offset(index), 0] * 2, np.float32
        )

    def render_frame(self, index: int) -> Frame:
        image, is_occluded, left = (
            self._scene.render_frame(index),
            index % OCCLUSION_PERIOD in OCCLUDED_FRAMES,
            self._get_pan_offset(index),
        )
        if is_occluded:
            x0, y0, x1, y1 = self._scene.get_boxes(index)[0].astype(int)
            image[y0:y1, x0:x1] = self._background[y0:y1, x0:x1]
        visible_boxes = self.get_boxes(index)[int(is_occluded) :]
        detections = (
            Detections(visible_boxes, np.full(len(visible_boxes), 0.9))
            if index % DETECT_EVERY == 0
            else None
        )
        return Frame(image[:, left : left + WIDTH], detections=detections, timestamp_s=index / 25)

    def _get_pan_offset(self, index: int) -> int:
        return round(PAN_PX / 2 * (1 + math.sin(index / 8)))
