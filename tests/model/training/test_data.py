import itertools
import multiprocessing
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import Sequence
from siamfast_model.modeling.registry import build_network
from siamfast_model.modeling.transforms import BoxTransform
from siamfast_model.structures.boxes import to_corners
from siamfast_model.structures.crops import crop_tiles
from siamfast_model.training.data import real_video, sources
from siamfast_model.training.data.atlas import AtlasLayout
from siamfast_model.training.data.clips import ClipDataset, ValidationDataset
from siamfast_model.training.data.dataset import TrainingDataset, WeightedSampler
from siamfast_model.training.data.loading import REPLAY_CHUNK_CLIPS, load_clips
from siamfast_model.training.data.sources import is_held_out
from siamfast_model.training.objectives.rollout import Rollout
from siamfast_model.training.recipe import SceneSettings
from siamfast_model.training.synthesis.sprites import extract_sprite
from siamfast_testing.scenes import Scene
from tests.model.training.recipes import write_recipe

CPU = torch.device("cpu")


class RectangleScene:
    """A white rectangle that moves and grows on a black frame, and stays inside it."""

    def get_boxes(self, frame):
        x, y = 30 + 2 * frame, 25 + frame
        return np.array([[x, y, x + 40 + frame // 2, y + 60 + frame // 3]])

    def render_frame(self, frame):
        [(x0, y0, x1, y1)], image = self.get_boxes(frame), np.zeros((181, 241, 3), np.uint8)
        image[y0:y1, x0:x1] = 255
        return image


def test_scene_settings_change_the_clips(data_directory):
    recipe = write_recipe(data_directory, 1)
    dataset = TrainingDataset(recipe, data_directory)
    baseline_scenes = SceneSettings(
        video=0,
        pedestrian_probability=0,
        max_distractors=0,
        mean_occluders=0,
        absence_probability=0,
    )

    def sample_clips(loose_box_fraction=0.0, **overrides):
        scenes = replace(baseline_scenes, **overrides)
        stage = replace(recipe.stages[0], loose_box_fraction=loose_box_fraction, scenes=scenes)
        return ClipDataset(dataset, stage, 60, (0,))[0]

    def compute_area_ratio(clips):
        return np.median(clips.initial_boxes[..., 2:].prod(2) / clips.boxes[:, :, 0, 2:].prod(2))

    baseline, occluded = sample_clips(), sample_clips(initial_occlusion_probability=1)
    area_ratios = (
        compute_area_ratio(baseline),
        compute_area_ratio(sample_clips(loose_box_fraction=1)),
    )
    assert area_ratios == pytest.approx((1, 1.6), abs=0.25)
    assert occluded.visibility[..., 0].mean() < baseline.visibility[..., 0].mean() - 0.08
    assert occluded.visibility[..., 0].mean() < occluded.visibility[..., -1].mean()
    night = sample_clips(night_lights_probability=1).images
    assert np.median(night) < 0.7 * np.median(baseline.images) and night.max() > 200


@pytest.fixture
def rectangle_dataset(data_directory, write_sequence, monkeypatch):
    """A stage and a dataset of only a `RectangleScene`, with exact boxes and no augmentation."""
    directory = write_sequence(RectangleScene(), 50, "rectangle")
    recipe = replace(write_recipe(data_directory, 1), clips={}, tracks={str(directory): 1})
    module = "siamfast_model.training.data.clips"
    monkeypatch.setattr(f"{module}._sample_labeling_offsets", lambda rng: np.zeros(4))
    monkeypatch.setattr(f"{module}._augment_images", lambda images, rng: images)
    return replace(recipe.stages[0], loose_box_fraction=0), TrainingDataset(recipe, data_directory)


@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    seed=st.integers(0, 2**31),
    canvas_px=st.sampled_from([96, 160]),
    rendered_px=st.lists(st.integers(64, 200), min_size=1, max_size=3),
)
def test_real_video_boxes_align_with_their_objects_in_the_atlas(
    rectangle_dataset, seed, canvas_px, rendered_px
):
    stage, dataset = rectangle_dataset
    scenes = SceneSettings(canvas_px=canvas_px, real_video_probability=1)
    stage = replace(stage, tracks=12, scenes=scenes, rendered_px=tuple(rendered_px))
    layout = AtlasLayout(stage, CPU)
    torch.manual_seed(seed)
    batch = layout.render(
        ClipDataset(dataset, stage, layout.clip_count, (seed,))[0], torch.zeros(3)
    )
    for track, frame in itertools.product(range(stage.tracks), range(stage.frames)):
        origin, scale = batch.origins[track, frame].numpy(), batch.scales[track, frame].numpy()
        corners = to_corners(batch.boxes[track, frame].numpy()).reshape(2, 2)
        expected = (corners.clip(0, canvas_px) * scale + origin).ravel()
        # Pixels of the cell that are outside the video's frame have the mean color.
        x0, y0, x1, y1 = batch.bounds[track, frame].round().long().tolist()
        mask = batch.atlas[frame, y0:y1, x0:x1].amin(2) > 150
        x, y, width, height = cv2.boundingRect(mask.byte().numpy())
        actual = [x0 + x, y0 + y, x0 + x + width, y0 + y + height]
        np.testing.assert_allclose(actual, expected, atol=1 + 0.3 * scale[0])


@pytest.mark.parametrize("architecture", ["pixelwise", "correlation"])
def test_training_tiles_equal_the_trackers(data_directory, architecture):
    recipe = write_recipe(data_directory, 1, architecture=architecture)
    stage, network = recipe.stages[0], build_network(recipe.architecture)
    network.extract_features = lambda tiles: tiles
    layout, config = AtlasLayout(stage, CPU), network.config
    clips = ClipDataset(TrainingDataset(recipe, data_directory), stage, layout.clip_count, (0,))[0]
    torch.manual_seed(0)
    batch = layout.render(clips, network.pixel_mean)
    boxes = batch.boxes[:, 1]
    tiles = Rollout(network, batch, 0)._encode_windows(1, BoxTransform.from_regions(config, boxes))
    for track, tile in enumerate(tiles.numpy()):
        x, y = batch.origins[track, 1].long().tolist()
        canvas = batch.atlas[1, y : y + batch.canvas_px, x : x + batch.canvas_px]
        expected = np.empty((1, *tile.shape), np.uint8)
        windows = config.compute_windows(boxes[track, None].numpy())
        crop_tiles(canvas.byte().contiguous().numpy(), windows, expected)
        # The two differ within half a pixel of the canvas's edges.
        assert np.quantile(np.abs(tile - expected[0]), 0.95) < 1.5


def test_a_fifth_of_clips_is_held_out_with_parts_of_a_video_together():
    results = [
        [is_held_out(Sequence(Path(f"car{index}_{part}"))) for part in (1, 2)]
        for index in range(500)
    ]
    assert all(first == second for first, second in results)
    assert 0.15 < np.mean(results) < 0.25


def test_training_and_validation_read_disjoint_frames(data_directory, write_sequence, monkeypatch):
    names = (f"clip{index}" for index in itertools.count())
    held_out_name = next(name for name in names if is_held_out(Sequence(Path(name))))
    scene = Scene(160, 120, 2, object_size=30)
    write_sequence(scene, 4, held_out_name)
    write_sequence(scene, 25, "long").rename(data_directory / "long")
    recipe = replace(write_recipe(data_directory, 1), tracks={"long": 1})
    scenes = SceneSettings(canvas_px=64, real_video_probability=0.7, video=1, max_distractors=0)
    stage, dataset = (
        replace(recipe.stages[0], scenes=scenes),
        TrainingDataset(recipe, data_directory),
    )
    read_frame, frames = sources.read_frame, set()

    def record_frame(sequence, index):
        frames.add((sequence.name, index))
        return read_frame(sequence, index)

    for module in (sources, real_video):
        monkeypatch.setattr(module, "read_frame", record_frame)
    extract_sprite.cache_clear()
    ClipDataset(dataset, stage, 200, (0,))[0]
    assert frames == {("clip", i) for i in range(4)} | {("long", i) for i in range(22)}
    frames.clear()
    ValidationDataset(dataset, stage, 40, (0,))[0]
    assert frames == {(held_out_name, i) for i in range(4)} | {("long", i) for i in range(22, 25)}


def load_replayed_clips(data_directory, worker_count):
    recipe = write_recipe(data_directory, 1)
    scenes = SceneSettings(canvas_px=64, video=1)
    stage = replace(recipe.stages[0], frames=2, scenes=scenes, replay_clips=REPLAY_CHUNK_CLIPS)
    dataset = TrainingDataset(recipe, data_directory)
    chunks = ClipDataset(dataset, stage, REPLAY_CHUNK_CLIPS, (0, 0))
    return load_clips(dataset, stage, 4, (0,), 0, worker_count, CPU), chunks


def test_the_replay_buffer_yields_whole_clips_and_replaces_old_ones(data_directory):
    children, (batches, chunks) = (
        multiprocessing.active_children(),
        load_replayed_clips(data_directory, 2),
    )

    def serialize_clips(clips):
        return [
            b"".join(part.numpy().tobytes() for part in row) for row in zip(*clips, strict=True)
        ]

    chunk_index, expected = 0, serialize_clips(chunks[0])
    with closing(batches):
        while chunk_index < 2:
            clips = serialize_clips(next(batches))
            # The buffer holds one chunk, and chunks arrive in order.
            while not set(clips) <= set(expected):
                chunk_index += 1
                assert chunk_index < 30
                expected = serialize_clips(chunks[chunk_index])
            assert len(clips) == 4
    assert "siamfast-clips" not in [thread.name for thread in threading.enumerate()]
    assert multiprocessing.active_children() == children


def test_the_replay_buffer_raises_a_workers_error(data_directory):
    batches, _ = load_replayed_clips(data_directory, 1)
    for path in (data_directory / "stills" / "images").iterdir():
        path.unlink()
    with closing(batches), pytest.raises(InvalidInput, match=r"\.png"):
        next(batches)


def test_a_group_with_weight_zero_is_never_sampled():
    groups = {"excluded": [1], "included": [2]}
    assert not WeightedSampler(groups, {"excluded": 0})
    assert WeightedSampler(groups, {"excluded": 0, "included": 1}).items == [2]
