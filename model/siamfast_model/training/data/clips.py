"""Batches of clips with ground truth, sampled on the host from synthetic scenes or real video."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.utils.data import Dataset

from siamfast_model.modeling.queries import PADDING_BOX
from siamfast_model.structures.boxes import from_corners
from siamfast_model.training.data.dataset import TrainingDataset, WeightedSampler
from siamfast_model.training.data.real_video import MAX_SIZE_RATIO, LabeledVideo, VideoWindow
from siamfast_model.training.recipe import Stage
from siamfast_model.training.synthesis.canvas import REGION_ID, Array, Canvas
from siamfast_model.training.synthesis.parameters import BASE_CANVAS_PX, Timing, sample_object_size
from siamfast_model.training.synthesis.photometric import apply_photometric_augmentation
from siamfast_model.training.synthesis.synthesizer import ClipSynthesizer, SyntheticClip

MIN_FIRST_VISIBILITY = 0.4
MIN_NEIGHBOR_VISIBILITY = 0.3
MIN_SIDE_FRACTION = 1 / 32
MAX_TRACKS_PER_CLIP = 6
MAX_NEIGHBORS = 8
LABEL_PX = BASE_CANVAS_PX
NO_LABEL = -1
REAL_VIDEO_INTERVALS = (0.3, 2.0)
"""The `Timing` intervals for the photometric augmentation of real video."""


class ClipBatch(NamedTuple):
    """V clips of F frames, each with T track rows. Boxes are `cx, cy, w, h` in canvas pixels.

    Only a clip's first `track_counts` rows are distinct, and the rest repeat them.
    """

    images: Tensor
    """(V, F, S, S, 3) BGR."""
    labels: Tensor
    """(V, F, LABEL_PX, LABEL_PX, 3): `Canvas.labels`, subsampled."""
    bounds: Tensor
    """(V, F, 4) corners of the part of each canvas that counts as the frame."""
    is_moving: Tensor
    """(V,) False if all frames are the same."""
    track_counts: Tensor
    """(V,)."""
    label_ids: Tensor
    """(V, T): the track's value in `labels`, or NO_LABEL in real video."""
    identities: Tensor
    """(V, T): equal for tracks of the same object."""
    initial_boxes: Tensor
    """(V, T, 4): the box that starts the track, in frame 0."""
    boxes: Tensor
    """(V, T, F, 4): the ground truth, or for an absent object its last box."""
    visibility: Tensor
    """(V, T, F)."""
    neighbors: Tensor
    """(V, T, F, MAX_NEIGHBORS, 4): the nearest other visible objects."""


class _LabeledObject(NamedTuple):
    label_id: int
    identity: int
    corners: Array
    """(F, 4)."""
    visibility: Array
    is_region: bool = False
    """Whether it is an arbitrary region of the background."""
    is_trackable: bool = True
    """If False, it is only a neighbor of other objects."""


class ClipDataset(Dataset[ClipBatch]):
    """Batch i depends only on `seed` and on i, so a resumed run gets the same data."""

    def __init__(
        self, dataset: TrainingDataset, stage: Stage, clip_count: int, seed: tuple[int, ...]
    ) -> None:
        self._dataset, self._stage, self._clip_count, self._seed = dataset, stage, clip_count, seed

    def __getitem__(self, index: int) -> ClipBatch:
        rng, clips = np.random.default_rng([*self._seed, index]), list[tuple[object, ...]]()
        while len(clips) < self._clip_count:
            if clip := self._sample_clip(rng):
                clips.append(clip)
        columns = (torch.from_numpy(np.array(column)) for column in zip(*clips, strict=True))
        return ClipBatch._make(c.float() if c.is_floating_point() else c for c in columns)

    def _sample_clip(self, rng: Generator) -> tuple[object, ...] | None:
        dataset, stage = self._dataset, self._stage
        if dataset.videos and rng.random() < stage.scenes.real_video_probability:
            return self._sample_real_clip(dataset.videos, rng, is_augmented=True)
        clip = ClipSynthesizer(dataset, stage.scenes, stage.frames).synthesize_clip(rng)
        objects = _get_synthetic_objects(clip, rng)
        if not (tracks := _select_tracks(objects, clip.bounds[0], stage, rng)):
            return None
        images = [canvas.image for canvas in clip.canvases]
        labels = [
            cv2.resize(canvas.labels, (LABEL_PX,) * 2, interpolation=cv2.INTER_NEAREST_EXACT)
            for canvas in clip.canvases
        ]
        return images, labels, clip.bounds.astype(float), clip.timing.frame_interval > 0, *tracks

    def _sample_real_clip(
        self, videos: WeightedSampler[LabeledVideo], rng: Generator, is_augmented: bool
    ) -> tuple[object, ...] | None:
        stage = self._stage
        object_px = sample_object_size(stage.scenes, rng)
        window = videos.sample(rng).sample_window(
            stage.frames, stage.scenes.canvas_px, object_px, rng
        )
        objects = _get_real_objects(window, object_px)
        if not (tracks := _select_tracks(objects, window.bounds[0], stage, rng)):
            return None
        images = _augment_images(window.images, rng) if is_augmented else window.images
        labels = np.zeros((stage.frames, LABEL_PX, LABEL_PX, 3), np.uint8)
        return images, labels, window.bounds, True, *tracks


class ValidationDataset(ClipDataset):
    """Windows of the held-out real video, without augmentation."""

    def _sample_clip(self, rng: Generator) -> tuple[object, ...] | None:
        return self._sample_real_clip(self._dataset.held_out_videos, rng, is_augmented=False)


def _augment_images(images: Array, rng: Generator) -> Array:
    """Real video has few distinct objects, so color augmentation limits overfitting."""
    if rng.random() < 0.4:
        images = np.ascontiguousarray(images[..., rng.permutation(3)])
    if rng.random() < 0.4:
        return images
    canvases = [Canvas(image) for image in images]
    apply_photometric_augmentation(canvases, Timing(len(images), *REAL_VIDEO_INTERVALS), rng)
    return np.array([canvas.image for canvas in canvases])


def _get_synthetic_objects(clip: SyntheticClip, rng: Generator) -> list[_LabeledObject]:
    """The primary object comes first."""
    pixel_counts = [
        cv2.calcHist([canvas.labels], [0], None, [256], [0, 256]).ravel()
        for canvas in clip.canvases
    ]
    objects = []
    for label_id in rng.permutation(list(clip.identities)).tolist():
        if label_id not in clip.canvases[0].boxes:
            continue
        corners, visibility = [clip.canvases[0].boxes[label_id]], []
        for canvas, counts in zip(clip.canvases, pixel_counts, strict=True):
            corners.append(canvas.boxes.get(label_id, corners[-1]))
            visibility.append(counts[label_id] / max(canvas.areas.get(label_id, 1), 1))
        identity, is_region = clip.identities[label_id], label_id == REGION_ID
        objects.append(
            _LabeledObject(
                label_id, identity, np.array(corners[1:]), np.array(visibility), is_region
            )
        )
    return sorted(objects, key=lambda entry: entry.label_id != clip.primary_id)


def _get_real_objects(window: VideoWindow, object_px: float) -> list[_LabeledObject]:
    """An object is trackable if it is labeled in every frame, at about the primary one's size."""
    sizes = np.sqrt((window.corners[..., 2:] - window.corners[..., :2]).prod(2))
    is_trackable = (np.abs(np.log(sizes / object_px)) < np.log(MAX_SIZE_RATIO)).all(1)
    is_trackable &= window.visibility[:, 1:].any(1)
    is_trackable[0] = True
    rows = zip(window.identities, window.corners, window.visibility, is_trackable, strict=True)
    return [
        _LabeledObject(
            NO_LABEL, identity, np.nan_to_num(corners), visibility, is_trackable=trackable
        )
        for identity, corners, visibility, trackable in rows
    ]


def _select_tracks(
    objects: list[_LabeledObject], first_bounds: Array, stage: Stage, rng: Generator
) -> tuple[object, ...] | None:
    """The track count and the per-track columns of a `ClipBatch`, or None with no usable track.

    The primary object, `objects[0]`, is used twice, since it is the most realistic.
    """
    tracks = []
    for target in [*objects[:2], *objects[:1], *objects[2:]]:
        if not target.is_trackable or target.visibility[0] < MIN_FIRST_VISIBILITY:
            continue
        sides = target.corners[:, 2:] - target.corners[:, :2]
        corners = target.corners + _sample_labeling_offsets(rng) * np.tile(sides, 2)
        initial = corners[0]
        if not target.is_region and rng.random() < stage.loose_box_fraction:
            initial = initial + _sample_excess_margin(rng) * np.tile(initial[2:] - initial[:2], 2)
        # A detector's box is clipped to the frame, and must grow as the object enters.
        initial = from_corners(initial.reshape(2, 2).clip(*first_bounds.reshape(2, 2)).ravel())
        boxes = from_corners(corners)
        if min(boxes[:, 2:].min(), *initial[2:]) < MIN_SIDE_FRACTION * stage.scenes.canvas_px:
            continue
        others = [entry for entry in objects if entry is not target and not entry.is_region]
        neighbors = _find_neighbors(boxes, others)
        tracks.append(
            (target.label_id, target.identity, initial, boxes, target.visibility, neighbors)
        )
        if len(tracks) == MAX_TRACKS_PER_CLIP:
            break
    if not tracks:
        return None
    padded = [tracks[index % len(tracks)] for index in range(MAX_TRACKS_PER_CLIP)]
    return len(tracks), *map(np.array, zip(*padded, strict=True))


def _find_neighbors(boxes: Array, others: list[_LabeledObject]) -> Array:
    """(F, MAX_NEIGHBORS, 4): the visible objects nearest to each of the (F, 4) `boxes`."""
    candidates = np.full((len(boxes), len(others) + MAX_NEIGHBORS, 4), PADDING_BOX)
    for index, other in enumerate(others):
        is_visible = other.visibility > MIN_NEIGHBOR_VISIBILITY
        candidates[is_visible, index] = from_corners(other.corners[is_visible])
    distances = np.square(candidates[..., :2] - boxes[:, None, :2]).sum(2)
    return np.take_along_axis(candidates, distances.argsort(1)[:, :MAX_NEIGHBORS, None], 1)


def _sample_excess_margin(rng: Generator) -> Array:
    """Corner offsets of a first box that is too large on one side, or on two at a corner."""
    has_excess_margin = np.roll([True, rng.random() < 0.6, False, False], rng.integers(4))
    margins = np.where(has_excess_margin, rng.uniform(0.18, 0.55, 4), rng.normal(0, 0.04, 4))
    return margins * [-1, -1, 1, 1]


def _sample_labeling_offsets(rng: Generator) -> Array:
    """Corner offsets that apply in all frames, for a loose, tight or partial box."""
    random_value = rng.random()
    if random_value < 0.035:
        return rng.uniform(0, 0.3, 4) * [1, 1, -1, -1]
    return rng.normal(0.02, 0.07, 4) * [-1, -1, 1, 1] * (random_value < 0.2)
