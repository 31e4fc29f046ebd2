"""The contents of a recipe's data directories, sampled by the recipe's weights."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import find_sequences
from siamfast_core.types import Pixels
from siamfast_core.video.image_directory import read_image
from siamfast_model.training.data import sources
from siamfast_model.training.data.real_video import HELD_OUT_FRACTION, LabeledVideo
from siamfast_model.training.data.sources import Instance, Track
from siamfast_model.training.recipe import Recipe

MIN_PEDESTRIAN_ASPECT_BIN = 1
"""The minimum `Instance.aspect_bin` of an object that is about twice as tall as it is wide."""

_read_cached_image = lru_cache(maxsize=4000)(read_image)


def sample_item[T](items: Sequence[T], rng: Generator) -> T:
    return items[int(rng.integers(len(items)))]


class WeightedSampler[T]:
    """Samples a non-empty group by its weight, and then one of its items uniformly."""

    def __init__(self, groups: Mapping[str, list[T]], weights: Mapping[str, float]) -> None:
        names = [name for name in weights if groups[name] and weights[name] > 0]
        self.groups = [groups[name] for name in names]
        self._cumulative_weights = np.cumsum([weights[name] for name in names])

    def __bool__(self) -> bool:
        return bool(self.groups)

    @property
    def items(self) -> list[T]:
        return [item for group in self.groups for item in group]

    def sample(self, rng: Generator) -> T:
        position = rng.random() * self._cumulative_weights[-1]
        index = int(np.searchsorted(self._cumulative_weights, position))
        return sample_item(self.groups[index], rng)


class TrainingDataset:
    """The labels of a recipe's data. Images are read when they are first sampled.

    Attributes:
        boxed_objects: All objects in the `backdrops`, with or without an outline.
        outlined_objects: The objects in `objects` that have an outline.
        pedestrians: The tall ones among `outlined_objects`.
        video_objects: The objects in `clips`, except those of held-out clips.
        videos: The frame ranges of `clips` and `tracks` for training.
        held_out_videos: Those for validation.

    Raises:
        InvalidInput: A directory is missing, unreadable or of the wrong kind for its table.
    """

    def __init__(self, recipe: Recipe, data_directory: Path) -> None:
        names = recipe.backdrops | recipe.objects | recipe.clips
        contents = {name: sources.read_source(data_directory / name) for name in names}
        tracks = {name: source.tracks for name, source in contents.items()}
        outlined = {name: [track for track in tracks[name] if track[0].polygons] for name in names}
        for name in recipe.objects:
            if not outlined[name]:
                raise InvalidInput(f"objects: {data_directory / name} has no polygon outlines")
        image_paths = {name: source.image_paths for name, source in contents.items()}
        self._image_paths = WeightedSampler(image_paths, recipe.backdrops)
        if not self._image_paths:
            raise InvalidInput("backdrops must be directories of images in COCO's format")
        tall = {
            name: [t for t in outlined[name] if t[0].aspect_bin >= MIN_PEDESTRIAN_ASPECT_BIN]
            for name in names
        }
        self.boxed_objects = WeightedSampler(tracks, recipe.backdrops)
        self.outlined_objects = WeightedSampler(outlined, recipe.objects)
        self.pedestrians = WeightedSampler(tall, recipe.objects)
        self.video_objects = WeightedSampler(tracks, recipe.clips)
        self.videos, self.held_out_videos = _read_videos(recipe, data_directory)
        self._similar_tracks = _group_similar_tracks(self.outlined_objects.groups)

    def sample_image(self, rng: Generator) -> Pixels:
        """Return an image from the `backdrops`."""
        return _read_cached_image(self._image_paths.sample(rng))

    def sample_similar_object(self, track: Track, rng: Generator) -> Track:
        """Return an outlined object of the same category and aspect ratio, or else any."""
        similar_tracks = self._similar_tracks.get(track[0], [])
        if len(similar_tracks) > 1:
            return sample_item(similar_tracks, rng)
        return self.outlined_objects.sample(rng)


def _group_similar_tracks(groups: list[list[Track]]) -> dict[Instance, list[Track]]:
    """Map each track's first instance to its group's tracks of equal category and aspect bin."""
    tracks_by_key, tracks_by_instance = defaultdict(list), {}
    for group_index, tracks in enumerate(groups):
        for track in tracks:
            key = group_index, track[0].category, track[0].aspect_bin
            tracks_by_key[key].append(track)
            tracks_by_instance[track[0]] = tracks_by_key[key]
    return tracks_by_instance


def _read_videos(
    recipe: Recipe, data_directory: Path
) -> tuple[WeightedSampler[LabeledVideo], WeightedSampler[LabeledVideo]]:
    """Return the real video for training, and that for validation."""
    training, held_out = defaultdict(list), defaultdict(list)
    # Directories of outlines hold stills, not sequences.
    weights = {
        name: weight
        for name, weight in recipe.clips.items()
        if not (data_directory / name / sources.ANNOTATIONS_FILE).exists()
    } | recipe.tracks
    for name in weights:
        for sequence in find_sequences(data_directory / name):
            if name in recipe.tracks:
                split = 1 - HELD_OUT_FRACTION
                training[name].append(LabeledVideo(sequence, False, (0, split)))
                held_out[name].append(LabeledVideo(sequence, False, (split, 1)))
            else:
                videos = held_out if sources.is_held_out(sequence) else training
                videos[name].append(LabeledVideo(sequence, True))

    def create_sampler(videos: Mapping[str, list[LabeledVideo]]) -> WeightedSampler[LabeledVideo]:
        groups = {name: list(filter(None, videos[name])) for name in weights}
        return WeightedSampler(groups, weights)

    return create_sampler(training), create_sampler(held_out)
