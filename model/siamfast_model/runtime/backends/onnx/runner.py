"""Runs a tile model's quantized step on ONNX Runtime."""

import numpy as np

from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.queries import Priors
from siamfast_model.runtime.backends.onnx.base import BaseOnnxRunner
from siamfast_model.runtime.template_pool import BLANK_SLOT, SCRATCH_SLOT
from siamfast_model.runtime.tile_runner import CropFunction, TileRunner


class OnnxRunner(BaseOnnxRunner, TileRunner):
    def execute_tiles(self, crop: CropFunction, queries: Floats, template_slots: Ids) -> Floats:
        side = self.config.tile_size

        def crop_tiles(rows: slice) -> dict[str, np.ndarray]:
            tiles = np.empty((rows.stop - rows.start, side, side, 3), np.uint8)
            crop(rows, tiles)
            return {"tiles": tiles}

        return self._execute_regions(crop_tiles, queries, template_slots)

    def warm_up(self, target_count: int) -> None:
        for chunk_rows in range(1, self._max_chunk_rows + 1):
            row_count = chunk_rows * self.executor.thread_count
            queries = Priors.create_centered(row_count, self.config.tile_size).pack()
            slots = np.full((row_count, 3), [BLANK_SLOT, BLANK_SLOT, SCRATCH_SLOT])
            self.execute_tiles(lambda _, out: out.fill(0), queries, slots)
