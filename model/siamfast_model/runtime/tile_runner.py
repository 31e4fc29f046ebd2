"""The base class of runners for networks that take one tile per region."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from siamfast_core.types import Floats, Ids, Pixels
from siamfast_model.modeling.queries import Predictions, Priors
from siamfast_model.runtime.parallel import iterate_groups, split_rows
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.structures.frames import FrameBuffer

type CropFunction = Callable[[slice, Pixels], None]
"""Writes the tiles of a slice of rows into a buffer of that length."""
TILES_PER_THREAD = 16


class TileRunner(ModelRunner):
    """Crops on the host, directly into the buffers of the backend."""

    def execute(
        self,
        frames: Sequence[FrameBuffer],
        frame_indices: NDArray[np.intp],
        regions: Floats,
        priors: Priors,
        template_slots: Ids,
    ) -> Predictions:
        windows = self.config.compute_windows(regions)
        queries = priors.to_tile(windows).pack()
        # Rows are sorted by frame, so that each frame's tiles are cropped in one call.
        order = frame_indices.argsort(kind="stable")
        sorted_windows = windows.select_rows(order)
        frame_ends = np.bincount(frame_indices).cumsum().tolist()

        def crop_rows(rows: slice, out: Pixels) -> None:
            for frame_index, start, end in iterate_groups(frame_ends, rows):
                tiles = out[start - rows.start : end - rows.start]
                frames[frame_index].crop_tiles(sorted_windows.select_rows(slice(start, end)), tiles)

        sorted_predictions = self.execute_tiles(crop_rows, queries[order], template_slots[order])
        predictions = np.empty_like(sorted_predictions)
        predictions[order] = sorted_predictions
        return Predictions.unpack(predictions).to_frame(windows)

    @abstractmethod
    def execute_tiles(self, crop: CropFunction, queries: Floats, template_slots: Ids) -> Floats:
        """Map (N, QUERY_SIZE) queries to (N, PREDICTION_SIZE) predictions, in tile coordinates."""

    def _crop_in_parallel(self, crop: CropFunction, rows: slice, out: Pixels) -> None:
        """Write the tiles of `rows` to the start of `out`."""

        def crop_chunk(chunk: slice) -> None:
            crop(slice(rows.start + chunk.start, rows.start + chunk.stop), out[chunk])

        row_count = rows.stop - rows.start
        chunk_count = min(self.executor.thread_count, math.ceil(row_count / TILES_PER_THREAD))
        self.executor.run_all(crop_chunk, split_rows(row_count, chunk_count))
