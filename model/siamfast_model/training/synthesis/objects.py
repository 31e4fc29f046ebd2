"""Sample the objects of one clip: the primary object, distractors and occluders."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from siamfast_model.training.data.dataset import TrainingDataset, sample_item
from siamfast_model.training.data.sources import Track
from siamfast_model.training.recipe import SceneSettings
from siamfast_model.training.synthesis import shapes
from siamfast_model.training.synthesis.animation import (
    AnimatedSprite,
    sample_color_matrices,
    sample_deformations,
    sample_poses,
)
from siamfast_model.training.synthesis.canvas import OCCLUDER_ID, Array
from siamfast_model.training.synthesis.parameters import ClipParameters, reflect_indices
from siamfast_model.training.synthesis.sprites import Sprite, extract_sprite


class ObjectSampler:
    """Samples the primary object on construction, and places later objects near earlier ones.

    An empty `Track` denotes a procedural polygon.
    """

    def __init__(
        self,
        dataset: TrainingDataset,
        settings: SceneSettings,
        parameters: ClipParameters,
        rng: Generator,
    ) -> None:
        self._dataset, self._settings, self._rng = dataset, settings, rng
        self._parameters, self._timing = parameters, parameters.timing
        self.objects: list[AnimatedSprite] = []
        self.identities: dict[int, int] = {}
        """By label id, a value that is equal for copies of one source object."""
        self.primary_track = self._sample_primary_track()
        size = parameters.object_px
        centers = self._sample_trajectory(np.full(2, parameters.canvas_px / 2), size, 0.25)
        self.primary_object = self._add_object(self.primary_track, centers, size)

    def add_distractor(self) -> None:
        """Add a trackable object, which is often similar to the primary one."""
        rng, dataset, parameters = self._rng, self._dataset, self._parameters
        size = parameters.object_px * float(np.exp(rng.normal(0, 0.22)))
        start = self._sample_object_center()
        axis_scales = [0.9, 0.4 if parameters.has_pedestrians else 0.9]
        start = start + rng.normal(0, 0.85 * size, 2) * axis_scales
        start = start.clip(parameters.canvas_px / 8, parameters.canvas_px * 7 / 8)
        centers, random_value = self._sample_trajectory(start, size, 0), rng.random()
        if random_value < 0.06 and self.primary_object.is_outlined:
            duplicate = self._add_object(self.primary_track, centers, parameters.object_px)
            duplicate.color_matrices = self.primary_object.color_matrices
        elif random_value < 0.12:
            self._add_object([], centers, size)
        elif parameters.has_pedestrians:
            self._add_object(dataset.pedestrians.sample(rng), centers, size)
        elif random_value < 0.7 and self.primary_track:
            self._add_object(dataset.sample_similar_object(self.primary_track, rng), centers, size)
        else:
            self._add_object(dataset.outlined_objects.sample(rng), centers, size)

    def add_occluder(self) -> None:
        self.objects.append(self._sample_occluder())

    def sample_initial_occluder(self) -> AnimatedSprite:
        """Return an occluder that overlaps the primary object in frame 0, and recedes slowly."""
        rng, timing = self._rng, self._timing
        occluder = self._sample_occluder(is_foliage=rng.random() < 0.6)
        frames = np.arange(timing.frame_count)
        distances = rng.uniform(0.2, 0.6) + frames * 0.25 * timing.frame_interval
        distances[1:] += rng.uniform(0.1, 0.8) * timing.has_gap
        angle = rng.uniform(-np.pi, np.pi)
        offset = self._parameters.object_px * np.array([np.cos(angle), np.sin(angle)])
        return replace(occluder, centers=self.primary_object.centers + distances[:, None] * offset)

    def sample_replacements(self, target: AnimatedSprite) -> dict[int, AnimatedSprite | None]:
        """Map each frame in which `target` is absent to the object at its position, or to None."""
        rng, frame_count = self._rng, self._timing.frame_count
        if target.label_id == OCCLUDER_ID or rng.random() > self._settings.absence_probability:
            return {}
        replacement = None
        if self.primary_track and self._dataset.outlined_objects and rng.random() < 0.65:
            track = self._dataset.sample_similar_object(self.primary_track, rng)
            if _compute_identity(track) != self.identities[target.label_id]:
                sprites = self._sample_sprites(track)
                replacement = replace(target, label_id=OCCLUDER_ID, sprites=sprites)
        first = rng.integers(1, frame_count)
        return dict.fromkeys(range(first, first + rng.integers(1, frame_count)), replacement)

    def _sample_primary_track(self) -> Track:
        dataset, rng = self._dataset, self._rng
        if dataset.video_objects and rng.random() < self._settings.video:
            return dataset.video_objects.sample(rng)
        if self._parameters.has_pedestrians:
            return dataset.pedestrians.sample(rng)
        if dataset.boxed_objects and (not dataset.outlined_objects or rng.random() < 0.12):
            return dataset.boxed_objects.sample(rng)
        return dataset.outlined_objects.sample(rng) if dataset.outlined_objects else []

    def _sample_object_center(self) -> Array:
        """Return the mean position, after frame 0, of a random earlier object."""
        return sample_item(self.objects, self._rng).centers[1:].mean(0)

    def _sample_trajectory(self, center: Array, size: float, offset_std: float) -> Array:
        """Return (F, 2) centers on a line that passes about `offset_std * size` from `center`."""
        rng, timing = self._rng, self._timing
        axis_scales = [1, 0.35 if self._parameters.has_pedestrians else 1]
        velocity = rng.normal(0, 0.22 * timing.frame_interval * size, 2) * axis_scales
        times = np.arange(timing.frame_count)[:, None] - timing.frame_count / 2
        center = center + rng.normal(0, offset_std * size, 2)
        centers = center + velocity * times * (rng.random() > 0.15)
        centers[0] += rng.normal(0, 0.6 * size, 2) * [1, 0.4] * timing.has_gap
        return centers

    def _sample_sprites(self, track: Track) -> list[Sprite]:
        """Return one sprite per frame."""
        rng, timing, sprite_px = self._rng, self._timing, self._parameters.sprite_px
        if not track:
            image = self._dataset.sample_image(rng)
            return [shapes.sample_polygon(image, sprite_px, rng)] * timing.frame_count
        # A track's instances are far apart, so at a short frame interval they are repeated.
        advances = rng.random(timing.frame_count) < 2.5 * timing.frame_interval
        offsets = np.cumsum(advances) * rng.choice([-1, 1])
        indices = rng.integers(len(track)) + offsets
        if timing.has_gap:
            indices[0] += int(rng.normal(0, 4 * timing.first_interval))
        return [extract_sprite(track[i], sprite_px) for i in reflect_indices(indices, len(track))]

    def _sample_angles(self) -> Array:
        rng, timing = self._rng, self._timing
        angles = np.full(timing.frame_count, rng.uniform(-np.pi, np.pi))
        angles += np.arange(timing.frame_count) * rng.normal(0, 0.16 * timing.frame_interval)
        angles[0] += rng.normal(0, 0.22 * timing.first_interval) * timing.has_gap
        jump_probability = self._settings.rotation_jump_probability
        if jump_probability and timing.has_gap and rng.random() < jump_probability:
            angles[0] = rng.uniform(-np.pi, np.pi)
        return angles

    def _add_object(self, track: Track, centers: Array, size: float) -> AnimatedSprite:
        rng, timing, parameters = self._rng, self._timing, self._parameters
        sprites, is_still = self._sample_sprites(track), len(track) < 2
        is_rotating = parameters.has_rotation and all(sprite.is_outlined for sprite in sprites)
        angles = self._sample_angles() if is_rotating else np.zeros(timing.frame_count)
        distortion = np.exp(rng.normal(0, 0.45)) * (1 if is_still else 0.6)
        poses = sample_poses(timing, size, angles, min(distortion, 2.5), rng)
        is_mirrored = np.full(timing.frame_count, rng.random() < 0.5)
        is_mirrored[0] ^= timing.has_gap and rng.random() < 0.25
        poses[is_mirrored, :, 0] *= -1

        is_deformable = (
            not parameters.has_pedestrians and rng.random() < self._settings.deformation_probability
        )
        displacement_std = rng.uniform(0.07, 0.15) if is_deformable else rng.uniform(0, 0.06)
        gait_std = 0.3 * parameters.has_pedestrians * is_still
        deformations = sample_deformations(timing, sprites[0], displacement_std, gait_std, rng)
        gain, saturation = np.exp(rng.normal(-0.1, 0.22)), rng.uniform(0.6, 1.2)
        attenuation = rng.uniform(0.45, 0.9) if parameters.is_desaturated else 1
        colors = sample_color_matrices(timing, gain * attenuation, saturation * attenuation, rng)

        label_id = len(self.identities) + 1
        target = AnimatedSprite(label_id, sprites, centers, poses, deformations, colors)
        if track and rng.random() < 0.3:
            target.context_opacity = rng.uniform(1.5, 6)
        if rng.random() < 0.3:
            gray_level = 255 if rng.random() < 0.15 else 0
            target.shadow = np.array([*rng.normal(0, 0.2, 2), rng.uniform(0.2, 0.8), gray_level])
        self.identities[label_id] = _compute_identity(track) if track else -label_id
        self.objects.append(target)
        return target

    def _sample_occluder(self, is_foliage: bool = False) -> AnimatedSprite:
        rng, timing, dataset = self._rng, self._timing, self._dataset
        sprite_px, object_px = self._parameters.sprite_px, self._parameters.object_px
        random_value, image = rng.random(), dataset.sample_image(rng)
        if is_foliage:
            sprite, scale = shapes.sample_foliage(image, sprite_px, rng), rng.uniform(2, 4)
        elif random_value < 0.5:
            sprite, scale = shapes.sample_pole(image, sprite_px, rng), rng.uniform(0.5, 1.3)
        elif random_value < 0.7:
            sprite, scale = shapes.sample_lattice(image, sprite_px, rng), rng.uniform(1.2, 2.6)
        elif random_value < 0.85 and dataset.outlined_objects:
            instance = dataset.outlined_objects.sample(rng)[0]
            sprite, scale = extract_sprite(instance, sprite_px), rng.uniform(1.3, 2.4)
        else:
            sprite, scale = shapes.sample_polygon(image, sprite_px, rng), rng.uniform(0.6, 2.2)
        start = self._sample_object_center()
        centers = self._sample_trajectory(start, object_px, 0.25 + 0.3 * scale)
        poses = sample_poses(timing, scale * object_px, np.zeros(timing.frame_count), 0.4, rng)
        colors = sample_color_matrices(timing, np.exp(rng.normal(-0.3, 0.5)), 1, rng)
        deformations = sample_deformations(timing, sprite, 0, 0, rng)
        sprites = [sprite] * timing.frame_count
        return AnimatedSprite(OCCLUDER_ID, sprites, centers, poses, deformations, colors)


def _compute_identity(track: Track) -> int:
    return hash(tuple(track[0].box.tolist()))
