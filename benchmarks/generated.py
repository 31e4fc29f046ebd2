"""Mean overlap on generated clips of each hard case, for choosing weights and settings.

The clips are new compositions of the training stills, so they test situations, not new objects.
"""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from siamfast_cli.arguments import add_json_argument, add_model_arguments, parse_positive_int
from siamfast_cli.backend import ModelChoice
from siamfast_cli.main import run_script
from siamfast_cli.report import open_report
from siamfast_core.types import Floats, Pixels
from siamfast_model import Engine, Tracker
from siamfast_model.evaluation.overlap import compute_corner_iou
from siamfast_model.structures.boxes import to_corners
from siamfast_model.training.data.clips import ClipDataset
from siamfast_model.training.data.dataset import TrainingDataset
from siamfast_model.training.recipe import SceneSettings, Stage, read_recipe

FRAME_COUNT = 14
SEED = 2**31
MIN_VISIBILITY = 0.4


class Track(NamedTuple):
    images: Pixels
    boxes: Floats
    visibility: Floats

    @property
    def aspect_ratio(self) -> float:
        sides = self.boxes[0, 2:] - self.boxes[0, :2]
        return float(sides.max() / sides.min())


def _create_settings(**overrides: Any) -> SceneSettings:
    baseline = SceneSettings(
        video=0,
        pedestrian_probability=0,
        rotation_probability=0,
        deformation_probability=0,
        max_distractors=2,
        absence_probability=0,
    )
    return replace(baseline, **overrides)


CATEGORIES: dict[str, tuple[SceneSettings, Callable[[Track], object]]] = {
    "rotation": (_create_settings(rotation_probability=1), bool),
    "deformation": (_create_settings(deformation_probability=1), bool),
    "high aspect ratio": (
        _create_settings(rotation_probability=0.5),
        lambda track: track.aspect_ratio > 2.5,
    ),
    "low light": (_create_settings(), lambda track: track.images[0].mean() < 70),
    "initial occlusion": (
        _create_settings(mean_occluders=2),
        lambda track: track.visibility[0] < 0.75,
    ),
    "distractors": (_create_settings(pedestrian_probability=0.7, max_distractors=10), bool),
}


def _generate_tracks(dataset: TrainingDataset, scenes: SceneSettings) -> Iterator[Track]:
    stage = Stage("", 1, (0, 0), frames=FRAME_COUNT + 1, scenes=scenes)
    for clip in map(ClipDataset(dataset, stage, 1, (SEED,)).__getitem__, count()):
        for row in range(int(clip.track_counts[0])):
            # A clip's first frame may be long before the others.
            images, boxes = clip.images[0, 1:].numpy(), clip.boxes[0, row, 1:].numpy()
            visibility = clip.visibility[0, row, 1:].numpy()
            if visibility[0] > MIN_VISIBILITY:
                yield Track(images, to_corners(boxes), visibility)


def _compute_overlaps(engine: Engine, track: Track) -> Floats:
    tracker = Tracker(engine=engine)
    tracker.init_targets(track.images[0], track.boxes[:1])
    boxes = np.vstack([tracker.track(image).boxes for image in track.images[1:]])
    overlaps = compute_corner_iou(boxes, track.boxes[1:].clip(0, track.images.shape[1]))
    return overlaps[track.visibility[1:] > MIN_VISIBILITY]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, metavar="TRAIN", help="the training data")
    parser.add_argument("--tracks", type=parse_positive_int, default=150, help="of each kind")
    add_json_argument(parser)
    add_model_arguments(parser)
    args = parser.parse_args()
    # This recipe needs no model-labelled outlines.
    dataset = TrainingDataset(read_recipe("siammt"), args.train)
    engine = ModelChoice.from_args(args).load()
    with open_report(args.json) as report:
        means = {}
        for category, (scenes, predicate) in CATEGORIES.items():
            tracks = islice(filter(predicate, _generate_tracks(dataset, scenes)), args.tracks)
            overlaps = np.concatenate([_compute_overlaps(engine, track) for track in tracks])
            means[category] = 100 * float(overlaps.mean())
        report.add_rows([{"kind": category, "overlap": mean} for category, mean in means.items()])
    return 0


if __name__ == "__main__":
    raise SystemExit(run_script(main))
