"""Synthesize short clips in which similar objects cross and occlude one another.

A clip's primary object comes from a still or a video. In some frames it keeps the surrounding part
of its source image, and in others it is composited on a different background.
"""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.recipe import SceneSettings
from siamfast_model.training.synthesis.animation import AnimatedSprite
from siamfast_model.training.synthesis.background import (
    clear_outside_bounds,
    label_region,
    sample_backgrounds,
    sample_frame_bounds,
)
from siamfast_model.training.synthesis.canvas import REGION_ID, Array, Canvas
from siamfast_model.training.synthesis.objects import ObjectSampler
from siamfast_model.training.synthesis.parameters import ClipParameters, Timing
from siamfast_model.training.synthesis.photometric import (
    add_night_lights,
    apply_photometric_augmentation,
)


class SyntheticClip(NamedTuple):
    canvases: list[Canvas]
    bounds: Array
    """(F, 4) corners of the part of each canvas that counts as the frame."""
    timing: Timing
    identities: dict[int, int]
    """By each target's label id, a value that is equal for copies of one source object."""
    primary_id: int


class ClipSynthesizer:
    """Samples clips of `frame_count` frames from the distribution that `settings` describes."""

    def __init__(self, dataset: TrainingDataset, settings: SceneSettings, frame_count: int) -> None:
        self._dataset, self._settings, self._frame_count = dataset, settings, frame_count

    def synthesize_clip(self, rng: Generator) -> SyntheticClip:
        dataset, settings, frame_count = self._dataset, self._settings, self._frame_count
        parameters = ClipParameters.sample(settings, frame_count, bool(dataset.pedestrians), rng)
        timing, sampler = parameters.timing, ObjectSampler(dataset, settings, parameters, rng)
        primary_object = sampler.primary_object
        has_context = np.zeros(frame_count, bool)
        if sampler.primary_track:
            has_context = _sample_context_frames(primary_object, timing, rng)
        distractor_count = rng.integers(0, settings.max_distractors + 1) * (rng.random() > 0.15)
        for _ in range(distractor_count if dataset.outlined_objects else 0):
            sampler.add_distractor()
        for _ in range(rng.poisson(settings.mean_occluders)):
            sampler.add_occluder()
        backgrounds, region_corners = sample_backgrounds(dataset, parameters, rng)
        layers = self._sample_layer_order(sampler, rng)
        replacements = [sampler.sample_replacements(layer) for layer in layers]
        primary_index = [layer is primary_object for layer in layers].index(True)

        canvases = []
        for frame, background in enumerate(backgrounds):
            frame_layers = [
                replacement.get(frame, layer)
                for layer, replacement in zip(layers, replacements, strict=True)
            ]
            context_layer = frame_layers[primary_index] if has_context[frame] else None
            if context_layer:
                background = context_layer.render_source_context(frame, background)
            canvas = Canvas(background)
            if not has_context.any():
                label_region(canvas, region_corners[frame])
            for layer in filter(None, frame_layers):
                layer.render(canvas, frame, has_source_context=layer is context_layer)
            canvases.append(canvas)

        if _sample_event(settings.night_lights_probability, rng):
            add_night_lights(canvases, rng)
        apply_photometric_augmentation(canvases, timing, rng)
        bounds = sample_frame_bounds(parameters, primary_object.centers, rng)
        for canvas, frame_bounds in zip(canvases, bounds, strict=True):
            clear_outside_bounds(canvas, frame_bounds)
        identities = sampler.identities
        if not has_context.any() and not timing.has_gap and rng.random() < 0.7:
            identities = identities | {REGION_ID: int(rng.integers(2**62))}
        return SyntheticClip(canvases, bounds, timing, identities, primary_object.label_id)

    def _sample_layer_order(self, sampler: ObjectSampler, rng: Generator) -> list[AnimatedSprite]:
        """Return the objects from back to front."""
        primary_object = sampler.primary_object
        layers = [sampler.objects[index] for index in rng.permutation(len(sampler.objects))]
        # An object without an outline cannot be drawn over others.
        if not primary_object.sprites[0].is_outlined:
            layers.sort(key=lambda layer: layer is not primary_object)
        if _sample_event(self._settings.initial_occlusion_probability, rng):
            layers.append(sampler.sample_initial_occluder())
        return layers


def _sample_event(probability: float, rng: Generator) -> bool:
    """A probability of 0 does not advance `rng`."""
    return probability > 0 and rng.random() < probability


def _sample_context_frames(target: AnimatedSprite, timing: Timing, rng: Generator) -> Array:
    """Return the (F,) mask of frames in which `target` keeps its source image's context."""
    if not target.is_outlined:
        return np.ones(timing.frame_count, bool)
    is_video, sprite = len(set(map(id, target.sprites))) > 1, target.sprites[0]
    # An object that fills its source image has no context.
    margin = min(*sprite.box[:2], *(sprite.pixels.shape[1::-1] - sprite.box[2:])) / sprite.size
    probability = 0.8 if margin > 0.12 or is_video else 0.25
    has_context = np.full(timing.frame_count, rng.random() < probability)
    if timing.has_gap and rng.random() < (0.25 if is_video else 0.8):
        has_context[0] = not has_context[1]
    return has_context
