"""The random parameters that all objects and frames of one clip share."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from siamfast_model.training.recipe import SceneSettings
from siamfast_model.training.synthesis.canvas import Array

BASE_CANVAS_PX = 160
"""Lengths in pixels are given for a canvas of this side, and scale with `canvas_px`."""
BASE_SPRITE_PX = 52
"""The geometric mean side at which objects are cached."""
OBJECT_FRACTIONS = (0.16, 0.29)
LARGE_OBJECT_FRACTIONS = (0.29, 0.48)
"""Ranges of the primary object's size, as a fraction of the canvas's side."""


@dataclass(frozen=True)
class Timing:
    """Frame 0 initializes the targets. The other frames are consecutive."""

    frame_count: int
    frame_interval: float
    """The time between consecutive frames, where video at 25 fps has about 0.3."""
    first_interval: float
    """The time between frames 0 and 1."""

    @property
    def has_gap(self) -> bool:
        """Whether `first_interval` exceeds `frame_interval`."""
        return self.first_interval > self.frame_interval

    def sample_correlated_noise(self, rng: Generator, size: int, speed: float = 1.0) -> Array:
        """Return (frame_count, size) standard normal values, which are correlated over time."""
        values = rng.standard_normal((self.frame_count, size))
        for frame in range(1, self.frame_count):
            interval = self.first_interval if frame == 1 else self.frame_interval
            correlation = math.exp(-((interval * speed) ** 2))
            innovation = math.sqrt(1 - correlation**2) * values[frame]
            values[frame] = correlation * values[frame - 1] + innovation
        return values


class ClipParameters(NamedTuple):
    timing: Timing
    has_pedestrians: bool
    has_rotation: bool
    is_desaturated: bool
    """The objects are dark and gray, so that color does not distinguish them."""
    object_px: float
    """The geometric mean side of the primary object."""
    canvas_px: int
    sprite_px: int

    @classmethod
    def sample(
        cls, settings: SceneSettings, frame_count: int, allow_pedestrians: bool, rng: Generator
    ) -> Self:
        interval = float(np.exp(rng.uniform(-2, 0.2))) * (rng.random() > 0.04)
        has_gap = interval > 0 and rng.random() >= 0.2
        first_interval = float(np.exp(rng.uniform(0.3, 2.3))) if has_gap else interval
        has_pedestrians = allow_pedestrians and rng.random() < settings.pedestrian_probability
        return cls(
            Timing(frame_count, interval, first_interval),
            has_pedestrians,
            has_rotation=not has_pedestrians and rng.random() < settings.rotation_probability,
            is_desaturated=rng.random() < (0.4 if has_pedestrians else 0.12),
            object_px=sample_object_size(settings, rng),
            canvas_px=settings.canvas_px,
            sprite_px=get_sprite_size(settings),
        )


def sample_object_size(settings: SceneSettings, rng: Generator) -> float:
    """Return the geometric mean of the primary object's sides, in canvas pixels."""
    is_large = rng.random() < settings.large_object_probability
    fractions = LARGE_OBJECT_FRACTIONS if is_large else OBJECT_FRACTIONS
    return settings.canvas_px * float(np.exp(rng.uniform(*np.log(fractions))))


def get_sprite_size(settings: SceneSettings) -> int:
    return BASE_SPRITE_PX * settings.canvas_px // BASE_CANVAS_PX


def reflect_indices(indices: Array, length: int) -> Array:
    """Map indices into [0, length) by reflecting them at both ends."""
    last = length - 1
    return last - np.abs(indices % max(2 * last, 1) - last)
