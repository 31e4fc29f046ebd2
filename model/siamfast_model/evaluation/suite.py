"""Evaluates a tracker on many sequences, with one row each, a mean row and a pooled row."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from siamfast_core.errors import InvalidInput
from siamfast_core.sequences import MOT_DETECTIONS, Sequence, find_sequences
from siamfast_core.types import Pixels
from siamfast_model.evaluation.ground_truth import read_scored_frames, select_scored_labels
from siamfast_model.evaluation.interfaces import DetectionTracker, TargetTracker
from siamfast_model.evaluation.record import compute_mean_metrics, pool
from siamfast_model.evaluation.supervised import evaluate_sequence

MEAN, POOLED = "mean", "pooled"


def select_sequences(roots: Iterable[Path], exclude: Iterable[str] = ()) -> list[Sequence]:
    """Return the sequences below `roots`, without duplicates or the names in `exclude`."""
    by_path = {item.path.resolve(): item for root in roots for item in find_sequences(root)}
    if unknown_names := set(exclude) - {sequence.name for sequence in by_path.values()}:
        raise InvalidInput(f"there is no sequence named {min(unknown_names)} to exclude")
    selected = [sequence for sequence in by_path.values() if sequence.name not in exclude]
    if not selected:
        raise InvalidInput("every sequence is excluded")
    return selected


@dataclass(frozen=True)
class EvaluationSuite:
    sequences: list[Sequence]
    class_id: int | None = None
    max_frames: int | None = None

    def __post_init__(self) -> None:
        # Validate all labels before any sequence is run.
        for sequence in self.sequences:
            select_scored_labels(sequence, self.class_id)

    def _read_frames(self, sequence: Sequence) -> Iterator[Pixels]:
        frames = islice(read_scored_frames(sequence, None), self.max_frames)
        frame_count = int(sequence.labels.frames.max()) + 1
        frame_count = min(frame_count, self.max_frames or frame_count)
        yield from tqdm(frames, sequence.name, frame_count, leave=False, unit="frame", disable=None)

    def evaluate_supervised(
        self,
        create_tracker: Callable[[Sequence], AbstractContextManager[TargetTracker]],
        realtime_fps: float | None = None,
    ) -> list[dict[str, object]]:
        """Return accuracy, robustness and average overlap under the supervised protocol."""
        counts = []
        for sequence in self.sequences:
            with create_tracker(sequence) as tracker:
                record = evaluate_sequence(
                    tracker,
                    sequence,
                    self._read_frames(sequence),
                    class_id=self.class_id,
                    realtime_fps=realtime_fps,
                )
            counts.append(record.counts)
        mode = f"VOT-RT {realtime_fps:g} fps" if realtime_fps else "offline"
        names = [sequence.name for sequence in self.sequences]
        rows = [(name, item.figures()) for name, item in zip(names, counts, strict=True)]
        rows += [(MEAN, compute_mean_metrics(counts))] * (len(counts) > 1)
        rows += [(POOLED, pool(counts).figures())]
        return [{"mode": mode, "sequence": name, **metrics} for name, metrics in rows]

    def evaluate_with_detections(
        self,
        create_tracker: Callable[[Sequence], AbstractContextManager[DetectionTracker]],
        every: int = 1,
        delay: int = 0,
    ) -> list[dict[str, object]]:
        """Return HOTA and IDF1 on the sequences that have detections."""
        # Imported here because only the identity metrics need trackeval.
        from siamfast_model.evaluation.identity import evaluate_with_detections

        sequences = [sequence for sequence in self.sequences if sequence.detections is not None]
        if not sequences:
            raise InvalidInput(f"no sequence has {MOT_DETECTIONS}")
        evaluate = partial(evaluate_with_detections, every=every, delay=delay)
        rows = self._score_ids(sequences, create_tracker, evaluate)
        return [{"every": every, "delay": delay} | row for row in rows]

    def evaluate_one_pass(
        self, create_tracker: Callable[[Sequence], AbstractContextManager[TargetTracker]]
    ) -> list[dict[str, object]]:
        """Return HOTA and IDF1, with each target initialized once."""
        from siamfast_model.evaluation.one_pass import evaluate_one_pass

        rows = self._score_ids(self.sequences, create_tracker, evaluate_one_pass)
        return [{"mode": "whole life"} | row for row in rows]

    def _score_ids(
        self,
        sequences: list[Sequence],
        create_tracker: Callable[[Sequence], AbstractContextManager[object]],
        evaluate: Callable[..., tuple[Any, object]],
    ) -> list[dict[str, object]]:
        from siamfast_model.evaluation.identity import pool_identity_counts

        counts = []
        for sequence in sequences:
            with create_tracker(sequence) as tracker:
                frames = self._read_frames(sequence)
                counts.append(evaluate(tracker, sequence, frames, class_id=self.class_id)[0])
        metrics = [sequence_counts.compute_metrics() for sequence_counts in counts]
        rows = list(zip((sequence.name for sequence in sequences), metrics, strict=True))
        if len(metrics) > 1:
            rows.append((MEAN, {key: fmean(row[key] for row in metrics) for key in metrics[0]}))
        rows.append((POOLED, pool_identity_counts(counts).compute_metrics()))
        return [{"sequence": name, **row} for name, row in rows]
