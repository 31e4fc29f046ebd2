"""The regions of many sessions and frames, gathered for one runner call."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.queries import PREDICTION_SIZE, Predictions, Priors
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.runtime.template_pool import BLANK_SLOT, SlotLease
from siamfast_model.structures.boxes import compute_size
from siamfast_model.structures.frames import FrameBuffer
from siamfast_model.structures.tracks import Indices
from siamfast_model.tracking.search import pad_boxes


class QueryBatch(NamedTuple):
    """One row per region, in frame pixels."""

    frame_indices: Indices
    regions: Floats
    template_slots: Ids
    """(N, 2) slots of the initial and the recent template."""
    priors: Priors

    @staticmethod
    def from_explicit_boxes(frame_indices: Indices, boxes: Floats) -> "QueryBatch":
        """Return queries that only extract the templates of (N, 4) `boxes`."""
        slots = np.full((len(boxes), 2), BLANK_SLOT, np.int64)
        priors = Priors.from_explicit_boxes(boxes, compute_size(boxes).repeat(2, 1))
        return QueryBatch(frame_indices, boxes, slots, priors)

    def concatenate(self, other: "QueryBatch") -> "QueryBatch":
        return QueryBatch(
            np.concatenate([self.frame_indices, other.frame_indices]),
            np.concatenate([self.regions, other.regions]),
            np.concatenate([self.template_slots, other.template_slots]),
            Priors._make(map(np.concatenate, zip(self.priors, other.priors, strict=True))),
        )


class QueryBuilder:
    """Adds template extractions to the search `queries`, which it modifies in place.

    Query i < len(`searched_rows`) is the central region of the predicted track `searched_rows[i]`.
    """

    def __init__(
        self, frames: list[FrameBuffer], queries: QueryBatch | None, searched_rows: Indices
    ) -> None:
        self.frames, self._queries, self._searched_rows = frames, queries, searched_rows
        self._query_count = 0 if queries is None else len(queries.regions)
        self._template_requests: list[tuple[Indices, Floats]] = []

    def request_templates(self, frame: FrameBuffer, boxes: Floats) -> Indices:
        """Add one region per box, and return their query indices."""
        self._template_requests.append((np.full(len(boxes), len(self.frames)), boxes))
        self.frames.append(frame)
        self._query_count += len(boxes)
        return np.arange(self._query_count - len(boxes), self._query_count)

    def request_templates_in_regions(self, rows: Indices, boxes: Floats) -> Indices:
        """Extract `boxes` from the regions of track `rows`, and return the query indices."""
        query_indices = np.searchsorted(self._searched_rows, rows)
        if self._queries is not None:
            priors = self._queries.priors
            priors.explicit_boxes[query_indices] = pad_boxes(boxes)
            priors.has_explicit_box[query_indices] = priors.update_rates[query_indices] = 1
        return query_indices

    def build_queries(self) -> QueryBatch | None:
        """Return None if there is no query."""
        if not self._template_requests:
            return self._queries
        frame_indices, boxes = map(np.concatenate, zip(*self._template_requests, strict=True))
        added = QueryBatch.from_explicit_boxes(frame_indices, pad_boxes(boxes))
        return added if self._queries is None else self._queries.concatenate(added)


class QueryOutputs(NamedTuple):
    """One row per query."""

    predictions: Predictions
    template_slots: Ids
    """The slots of the extracted templates."""


_NO_SLOTS = np.empty(0, np.int64)
_NO_OUTPUTS = QueryOutputs(
    Predictions.unpack(np.empty((0, PREDICTION_SIZE), np.float32)), _NO_SLOTS
)


class QueryExecutor:
    """Runs the queries of one step, and owns the template slots that they write.

    Leaving its context frees those slots, except any that `TemplatePool.retain_slots` has retained.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._leases: list[SlotLease] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for lease in self._leases:
            self._runner.template_pool.release_slots(lease)

    def execute_queries(
        self, frames: Sequence[FrameBuffer], queries: QueryBatch | None
    ) -> QueryOutputs:
        if queries is None:
            return _NO_OUTPUTS
        frame_indices, regions, input_slots, priors = queries
        lease = self._runner.template_pool.allocate_slots(len(regions))
        self._leases.append(lease)
        slots = np.column_stack([input_slots, lease.slots])
        predictions = self._runner.execute(frames, frame_indices, regions, priors, slots)
        return QueryOutputs(predictions, lease.slots)
