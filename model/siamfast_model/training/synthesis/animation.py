"""A sprite's position, pose, deformation and color in each frame of a clip, and its rendering."""

import math
from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from siamfast_model.training.synthesis.canvas import Array, Canvas
from siamfast_model.training.synthesis.parameters import Timing
from siamfast_model.training.synthesis.sprites import Sprite, compute_mask_box

CONTROL_POINTS = 6
"""The side of the deformation grid."""


@dataclass
class AnimatedSprite:
    """Lists and arrays have one row per frame."""

    label_id: int
    sprites: list[Sprite]
    centers: Array
    poses: Array
    """(F, 2, 2) linear maps from a sprite of size 1 to the canvas."""
    deformations: Array
    """(F, 2, CONTROL_POINTS, CONTROL_POINTS) displacements, in units of the sprite's size."""
    color_matrices: Array
    """(F, 3, 4) affine color transforms."""
    context_opacity: float = 0.0
    """The gain on a blurred mask that adds source pixels around the object, so that the
    compositing seam does not reveal its box."""
    shadow: Array | None = None
    """The x and y offset in units of the sprite's size, the opacity and the gray level."""

    @property
    def is_outlined(self) -> bool:
        return all(sprite.is_outlined for sprite in self.sprites)

    def render_source_context(self, frame: int, background: Array) -> Array:
        """Draw the object with the surrounding part of its source image over `background`."""
        sprite = self.sprites[frame]
        linear, center = self.poses[frame] / sprite.size, (sprite.box[:2] + sprite.box[2:]) / 2
        matrix = np.column_stack([linear, self.centers[frame] - 0.5 - linear @ (center - 0.5)])
        pixels = cv2.transform(sprite.pixels, self.color_matrices[frame])
        return cv2.warpAffine(
            pixels, matrix, background.shape[:2], background, borderMode=cv2.BORDER_TRANSPARENT
        )

    def render(self, canvas: Canvas, frame: int, has_source_context: bool = False) -> None:
        """Draw and label the object. With `has_source_context`, it is not deformed."""
        sprite, pose, center = self.sprites[frame], self.poses[frame], self.centers[frame]
        size, sides = sprite.size, sprite.box[2:] - sprite.box[:2]
        half_sides = np.ceil(np.abs(pose) @ (sides / size / 2 + 0.22) + 1).astype(int)
        origin = np.floor(center).astype(int) - half_sides
        left, top = origin.tolist()

        # The control points span the layer. Each maps to a source position in the sprite.
        points = _get_control_grid() * (2 * half_sides)[:, None] - (center - origin)[:, None]
        sources = (np.linalg.inv(pose) @ points).reshape(self.deformations.shape[1:])
        sources = (sources if has_source_context else sources + self.deformations[frame]) * size
        sources += ((sprite.box[:2] + sprite.box[2:]) / 2 - 0.5)[:, None, None]
        x_weights, y_weights = (_get_interpolation_weights(2 * n) for n in half_sides.tolist())
        xs, ys = y_weights @ sources.astype(np.float32) @ x_weights.T
        x, y = sprite.label_origin.tolist()
        labels = cv2.remap(sprite.labels, xs - x, ys - y, cv2.INTER_LINEAR)
        mask = cv2.extractChannel(labels, 0)
        if (box := compute_mask_box(mask)) is None:
            return

        if sprite.is_outlined or not has_source_context:
            pixels = cv2.remap(sprite.pixels, xs, ys, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
            alpha = mask * np.float32(1 / 255)
            if not has_source_context:
                alpha = self._render_shadow_and_feather(canvas, alpha, frame, left, top)
            canvas.blend_layer(cv2.transform(pixels, self.color_matrices[frame]), alpha, left, top)
        binary_mask = (mask > 127).view(np.uint8)
        labels[..., 0] = self.label_id
        canvas.write_labels(labels, binary_mask, left, top)
        # The labeled box's offsets from the outline apply only while the object is not rotated.
        if abs(pose[0, 1]) < 0.3 * abs(pose[0, 0]) and pose[1, 1] > 0:
            offsets = sprite.box_offsets
            offsets = offsets if pose[0, 0] > 0 else offsets[[2, 1, 0, 3]] * [-1, 1, -1, 1]
            box += offsets * np.tile(box[2:] - box[:2], 2)
        canvas.boxes[self.label_id] = box + np.tile(origin, 2)
        canvas.areas[self.label_id] = cv2.countNonZero(binary_mask)

    def _render_shadow_and_feather(
        self, canvas: Canvas, alpha: Array, frame: int, left: int, top: int
    ) -> Array:
        """Draw the shadow, and return `alpha` with a soft edge."""
        size = math.sqrt(abs(np.linalg.det(self.poses[frame])))
        blurred = cv2.blur(alpha, (int(size * 0.2) * 2 + 1,) * 2)
        if self.shadow is not None:
            x, y, opacity, gray_level = self.shadow.tolist()
            pixels = np.full((*alpha.shape, 3), gray_level, np.uint8)
            shadow_left, shadow_top = left + round(x * size), top + round(y * size)
            canvas.blend_layer(pixels, blurred * opacity, shadow_left, shadow_top)
        if not self.context_opacity:
            return cv2.GaussianBlur(alpha, (3, 3), 0.5)
        return np.maximum(alpha, np.minimum(blurred * self.context_opacity, 1))


@cache
def _get_control_grid() -> Array:
    steps = np.linspace(0, 1, CONTROL_POINTS)
    return np.stack(np.meshgrid(steps, steps)).reshape(2, -1)


@cache
def _get_interpolation_weights(length: int) -> Array:
    """Return (length, CONTROL_POINTS) linear weights from control points to a row of pixels."""
    positions = (np.arange(length) + 0.5) / length * (CONTROL_POINTS - 1)
    return (1 - np.abs(positions[:, None] - np.arange(CONTROL_POINTS))).clip(0).astype(np.float32)


def sample_poses(
    timing: Timing, size: float, angles: Array, distortion: float, rng: Generator
) -> Array:
    """`distortion`, about 1, scales the noise on aspect ratio, shear and angle."""
    scale, stretch, shear, angle_noise = timing.sample_correlated_noise(rng, 4, 0.3).T
    stretch = np.exp(0.085 * distortion * stretch)
    angles = angles + 0.05 * distortion * angle_noise
    cos, sin = np.cos(angles), np.sin(angles)
    rotations = np.array([[cos, -sin], [sin, cos]]).transpose(2, 0, 1)
    shapes = np.array([[stretch, 0.04 * distortion * shear], [0 * shear, 1 / stretch]])
    return rotations @ shapes.transpose(2, 0, 1) * (size * np.exp(0.13 * scale))[:, None, None]


def sample_deformations(
    timing: Timing, sprite: Sprite, displacement_std: float, gait_std: float, rng: Generator
) -> Array:
    """Displace each control point. `gait_std` varies the log width of the lower rows, for legs."""
    shape = (timing.frame_count, 2, CONTROL_POINTS, CONTROL_POINTS)
    sides = (sprite.box[2:] - sprite.box[:2]) / sprite.size
    displacements = timing.sample_correlated_noise(rng, 2 * CONTROL_POINTS**2, 0.8).reshape(shape)
    displacements *= displacement_std * np.minimum(sides, 1)[:, None, None]
    steps = np.linspace(-1, 1, CONTROL_POINTS)
    log_widths = timing.sample_correlated_noise(rng, 1) * gait_std * (steps + 0.45).clip(0, 1)
    widening = np.expm1(log_widths.clip(-0.5, 0.5))
    displacements[:, 0] += widening[..., None] * steps * (sides[0] / 2 + 0.22)
    return displacements


def sample_color_matrices(timing: Timing, gain: float, saturation: float, rng: Generator) -> Array:
    channel_order = rng.permutation(3) if rng.random() < 0.3 else np.arange(3)
    mixing = (saturation * np.eye(3) + (1 - saturation) / 3)[channel_order]
    noise = timing.sample_correlated_noise(rng, 4, 0.3)
    gains = gain * np.exp(rng.normal(0, 0.04, 3) + 0.13 * noise[:, :1] + 0.015 * noise[:, 1:])
    offsets = np.full((timing.frame_count, 3, 1), rng.normal(3, 7))
    return np.concatenate([gains[:, :, None] * mixing, offsets], 2)
