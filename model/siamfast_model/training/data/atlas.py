"""Render a batch of clips, at many sizes, into one image per frame.

Every step then has the same shapes, and a whole-frame network encodes all clips in one call.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from siamfast_model.modeling.architectures.fpn.frame_sizes import align_size
from siamfast_model.modeling.transforms import BoxTransform
from siamfast_model.training.data.clips import ClipBatch
from siamfast_model.training.recipe import Stage

TRACKS_PER_CLIP = 4
MIN_WEIGHTED_SIDE_PX = 96
"""Rows of smaller cells get no more clips than a row of this side."""
FIRST_FRAME_ZOOM_STD = 0.45
"""The standard deviation of the log size ratio between a clip's first and later frames."""
MAX_NOISE_STD = 3.0


class TrackBatch(NamedTuple):
    """N tracks through F frames. Boxes are `cx, cy, w, h` in pixels of the track's canvas."""

    atlas: Tensor
    """(F, H, W, 3) BGR values, where H and W are 16 k + 1."""
    origins: Tensor
    scales: Tensor
    """Both (N, F, 2): a point p of the canvas is at `origins + p * scales` in the atlas."""
    bounds: Tensor
    """(N, F, 4) corners, in the atlas, of the part of the canvas that counts as the frame."""
    labels: Tensor
    """As in `ClipBatch`."""
    canvas_px: int
    clip_indices: Tensor
    """(N,). This and the following fields have one row per track, and are as in `ClipBatch`."""
    is_moving: Tensor
    label_ids: Tensor
    identities: Tensor
    initial_boxes: Tensor
    boxes: Tensor
    visibility: Tensor
    neighbors: Tensor

    def compose_transform(self, frame: int, window: BoxTransform) -> BoxTransform:
        """Compose a transform into the canvas with the canvas's transform into the atlas."""
        origins, scales = self.origins[:, frame], self.scales[:, frame]
        return BoxTransform(origins + window.origins * scales, window.scales * scales)


class AtlasLayout:
    """One row of square cells for each of a stage's `rendered_px`, all about equally wide."""

    def __init__(self, stage: Stage, device: torch.device) -> None:
        sides = np.array(stage.rendered_px or [stage.scenes.canvas_px])
        weights = 1 / np.maximum(sides, MIN_WEIGHTED_SIDE_PX)
        counts = (
            np.rint(weights / weights.sum() * stage.tracks / TRACKS_PER_CLIP).astype(int).clip(1)
        )
        self.clip_count = int(counts.sum())
        tops = np.cumsum(sides) - sides
        self._rows = list(zip(sides.tolist(), counts.tolist(), tops.tolist(), strict=True))
        self._width, self._height = align_size((int((sides * counts).max()), int(sides.sum())))
        cells = [(i * side, top, side) for side, count, top in self._rows for i in range(count)]
        self._cells = torch.tensor(cells, dtype=torch.float32, device=device)
        # Rows of large cells hold few clips, so more tracks are sampled from each.
        cumulative = np.cumsum(np.repeat(counts**-0.5, counts))
        positions = (np.arange(stage.tracks) + 0.5) / stage.tracks * cumulative[-1]
        self._clip_indices = torch.tensor(np.searchsorted(cumulative, positions), device=device)

    def render(self, clips: ClipBatch, pixel_mean: Tensor) -> TrackBatch:
        """Resize, mirror and add noise to `clip_count` clips. It does not synchronize."""
        clips = _mirror_randomly(clips)
        clip_count, frame_count, canvas_px = clips.images.shape[:3]
        device, indices = clips.images.device, self._clip_indices
        # In the first frame, clips are permuted among cells of similar sizes.
        log_sides = self._cells[:, 2].log()
        zoom = torch.randn_like(log_sides) * (torch.rand_like(log_sides) < 0.6)
        order = log_sides.argsort()
        first_clips = torch.empty_like(order)
        first_clips[order] = (log_sides + zoom * FIRST_FRAME_ZOOM_STD).argsort()
        images = torch.cat([clips.images[first_clips, :1], clips.images[:, 1:]], 1)

        atlas = pixel_mean.expand(frame_count, self._height, self._width, 3).contiguous()
        rows = images.split([count for _, count, _ in self._rows])
        for row, (side, count, top) in zip(rows, self._rows, strict=True):
            row = row.flatten(0, 1).permute(0, 3, 1, 2).float()
            if side != canvas_px:
                row = F.interpolate(row, side, mode="bilinear", antialias=side < 0.7 * canvas_px)
            noise_std = torch.rand(len(row), 1, 1, 1, device=device).square() * MAX_NOISE_STD
            row = (row + torch.randn_like(row[:, :1]) * noise_std).round().clamp(0, 255)
            row = row.unflatten(0, (count, frame_count)).permute(1, 3, 0, 4, 2)
            atlas[:, top : top + side, : count * side] = row.flatten(2, 3)

        cells = self._cells[:, None].repeat(1, frame_count, 1)
        cells[:, 0] = self._cells[first_clips.argsort()]
        origins, scales = cells[indices, :, :2], cells[indices, :, 2:].repeat(1, 1, 2) / canvas_px
        bounds = clips.bounds[indices] * scales.repeat(1, 1, 2) + origins.repeat(1, 1, 2)
        first_rows = torch.randint(2**16, (clip_count,), device=device)[indices]
        track_rows = first_rows + torch.arange(len(indices), device=device)
        track_rows = track_rows % clips.track_counts[indices]
        per_track = (
            column[indices, track_rows] for column in clips[ClipBatch._fields.index("label_ids") :]
        )
        return TrackBatch(
            atlas,
            origins,
            scales,
            bounds,
            clips.labels,
            canvas_px,
            indices,
            clips.is_moving[indices],
            *per_track,
        )


def _mirror_randomly(clips: ClipBatch) -> ClipBatch:
    canvas_px = clips.images.shape[2]
    is_mirrored = torch.rand(len(clips.images), device=clips.images.device) < 0.5

    def select_mirrored(mirrored: Tensor, original: Tensor) -> Tensor:
        return torch.where(is_mirrored.view(-1, *[1] * (original.ndim - 1)), mirrored, original)

    def mirror_boxes(boxes: Tensor) -> Tensor:
        return select_mirrored(torch.cat([canvas_px - boxes[..., :1], boxes[..., 1:]], -1), boxes)

    x0, y0, x1, y1 = clips.bounds.unbind(2)
    return clips._replace(
        images=select_mirrored(clips.images.flip(3), clips.images),
        labels=select_mirrored(clips.labels.flip(3), clips.labels),
        bounds=select_mirrored(
            torch.stack([canvas_px - x1, y0, canvas_px - x0, y1], 2), clips.bounds
        ),
        initial_boxes=mirror_boxes(clips.initial_boxes),
        boxes=mirror_boxes(clips.boxes),
        neighbors=mirror_boxes(clips.neighbors),
    )
