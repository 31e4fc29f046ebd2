"""Benchmark workloads: short in-memory clips, played alternately forward and backward."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple, cast

import cv2
import numpy as np

from siamfast_core.checks import clip_boxes
from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import find_sequences
from siamfast_core.types import Floats, Pixels
from siamfast_testing.scenes import Scene

SIZES = {"vga": (640, 480), "720p": (1280, 720), "1080p": (1920, 1080), "4k": (3840, 2160)}
WARM_UP_FRAMES = 4


def parse_frame_size(text: str) -> tuple[int, int]:
    width, height = SIZES.get(text.lower()) or map(int, text.lower().split("x"))
    return width, height


def cycle_ping_pong[T](frames: list[T]) -> Iterator[T]:
    """Yield frames forward and backward from index 1, so that motion stays continuous."""
    return cycle(frames[1:] + frames[-2::-1] or frames)


class Clip(NamedTuple):
    frames: list[Pixels]
    boxes: Floats
    """The targets on the first frame."""


@dataclass(frozen=True)
class Case:
    size: tuple[int, int]
    targets: int
    """Per stream."""
    streams: int = 1
    footage: Path | None = None
    """A labelled sequence, resized to `size`. None generates a scene."""
    object_size: float | None = None
    frames: int = 12

    def describe(self) -> dict[str, object]:
        return {
            "footage": self.footage.resolve().name if self.footage else "generated",
            "size": "{}x{}".format(*self.size),
            "targets": self.targets,
            "object_px": self.object_size,
            "streams": self.streams,
        }

    def load_clip(self) -> Clip:
        if self.footage is not None:
            return self._load_footage(self.footage)
        scene = Scene(*self.size, self.targets, object_size=self.object_size)
        return Clip(list(scene.render_frames(self.frames)), scene.get_boxes(0))

    def _load_footage(self, directory: Path) -> Clip:
        sequence = find_sequences(directory)[0]
        frames = list(islice(sequence.read_frames(), self.frames))
        height, width = frames[0].shape[:2]
        rows = sequence.labels[sequence.labels.evaluated_mask & (sequence.labels.frames == 0)]
        boxes = clip_boxes(rows.boxes[np.argsort(-rows.visibility, kind="stable")], width, height)
        boxes = boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)]
        if len(boxes) < self.targets:
            raise InvalidInput(
                f"{sequence.name} starts with {len(boxes)} targets, fewer than {self.targets}"
            )
        scale = np.tile(np.divide(self.size, (width, height)), 2).astype(np.float32)
        resized = [cv2.resize(image, self.size, interpolation=cv2.INTER_AREA) for image in frames]
        return Clip(cast(list[Pixels], resized), boxes[: self.targets] * scale)
