"""HOTA and IDF1 of a tracker on labelled sequences, from the metric classes of `trackeval`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from trackeval.metrics import HOTA, Identity

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import MOT_DETECTIONS, Sequence
from siamfast_core.sequences.mot import Labels
from siamfast_core.sequences.replay import replay_detections
from siamfast_core.types import Ids, Pixels, TargetState, TrackResult
from siamfast_model.evaluation.ground_truth import read_scored_frames, select_scored_labels
from siamfast_model.evaluation.interfaces import DetectionTracker
from siamfast_model.evaluation.overlap import compute_corner_iou

_HOTA = HOTA()
_IDENTITY = Identity({"THRESHOLD": 0.5, "PRINT_CONFIG": False})


@dataclass(frozen=True, eq=False)
class IdentityCounts:
    """The raw results of `trackeval`, which can be pooled over sequences."""

    hota: dict[str, Any]
    identity: dict[str, Any]

    def compute_metrics(self) -> dict[str, float]:
        """Return HOTA, DetA, AssA and IDF1 in percent."""
        metrics = {name: np.mean(self.hota[name]) for name in ("HOTA", "DetA", "AssA")}
        metrics["IDF1"] = self.identity["IDF1"]
        return {name.lower(): 100 * float(value) for name, value in metrics.items()}


def pool_identity_counts(counts: Iterable[IdentityCounts]) -> IdentityCounts:
    indexed = list(enumerate(counts))
    return IdentityCounts(
        _HOTA.combine_sequences({index: item.hota for index, item in indexed}),
        _IDENTITY.combine_sequences({index: item.identity for index, item in indexed}),
    )


def _encode_ids(side: str, ids_by_frame: list[Ids]) -> dict[str, Any]:
    """Return the `trackeval` fields of one `side`, with ids renumbered consecutively from 0."""
    distinct_ids = np.unique(np.concatenate(ids_by_frame))
    return {
        f"{side}_ids": [np.searchsorted(distinct_ids, ids) for ids in ids_by_frame],
        f"num_{side}_ids": len(distinct_ids),
        f"num_{side}_dets": sum(map(len, ids_by_frame)),
    }


def score_identity(truth: Labels, results: list[TrackResult]) -> IdentityCounts:
    """Score the tracked boxes of one result per frame, with no distractor-class preprocessing."""
    ground_truth_ids, tracked_ids, overlaps = [], [], []
    for frame, result in enumerate(results):
        rows, is_tracked = truth[truth.frames == frame], result.states == TargetState.TRACKED
        ground_truth_ids.append(rows.ids)
        tracked_ids.append(result.ids[is_tracked])
        overlaps.append(
            compute_corner_iou(rows.boxes[:, None], result.boxes[is_tracked]).astype(np.float64)
        )
    data = _encode_ids("gt", ground_truth_ids) | _encode_ids("tracker", tracked_ids)
    data |= {"similarity_scores": overlaps, "num_timesteps": len(results)}
    return IdentityCounts(_HOTA.eval_sequence(data), _IDENTITY.eval_sequence(data))


def evaluate_with_detections(
    tracker: DetectionTracker,
    sequence: Sequence,
    frames: Iterable[Pixels] | None = None,
    *,
    every: int = 1,
    delay: int = 0,
    class_id: int | None = None,
) -> tuple[IdentityCounts, list[TrackResult]]:
    """Run an empty tracker with the detections of every `every`-th frame, `delay` frames late."""
    truth = select_scored_labels(sequence, class_id)
    if sequence.detections is None:
        raise InvalidInput(f"{sequence.name} has no {MOT_DETECTIONS}")
    detections_by_frame = replay_detections(sequence.detections, every, delay)
    results = [
        tracker.track(image, detections=detections)
        for image, detections in zip(
            read_scored_frames(sequence, frames), detections_by_frame, strict=False
        )
    ]
    return score_identity(truth, results), results
