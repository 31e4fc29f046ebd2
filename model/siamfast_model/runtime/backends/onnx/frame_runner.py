"""Runs the whole-frame model on ONNX Runtime, one frame at a time on all threads."""

import threading
from collections.abc import Sequence

import numpy as np

from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.architectures.fpn.frame_sizes import align_size
from siamfast_model.modeling.architectures.fpn.queries import (
    append_table_columns,
    create_padding_query,
)
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.backends.onnx.base import BaseOnnxRunner, create_inference_session
from siamfast_model.runtime.frame_runner import FrameRunner, InputFrame
from siamfast_model.runtime.template_pool import BLANK_SLOT, SCRATCH_SLOT


class OnnxFrameRunner(BaseOnnxRunner, FrameRunner):
    """A batch of frames is no faster on a CPU, so frames get the minimum padding and no bucket."""

    def __init__(self, config: FpnConfig, backbone_graph: bytes, head_graph: bytes) -> None:
        super().__init__(config, head_graph)
        # A memory pattern is one more block per frame size, which the arena never releases.
        self._backbone = create_inference_session(
            backbone_graph, self.executor.thread_count, has_memory_pattern=False
        )
        self._frame_lock = threading.Lock()
        """Limits the memory of concurrent steps to one frame's features."""

    def execute_frames(
        self, frames: Sequence[InputFrame], queries: Floats, template_slots: Ids
    ) -> Floats:
        predictions = np.empty((len(queries), PREDICTION_SIZE), np.float32)
        for frame in frames:
            rows = frame.rows
            with self._frame_lock:
                predictions[rows] = self._execute_frame(frame, queries[rows], template_slots[rows])
        return predictions

    def warm_up(self, target_count: int) -> None:
        [table] = self._backbone.run(None, {"frames": np.zeros((1, 17, 17, 3), np.uint8)})
        for chunk_rows in range(1, self._max_chunk_rows + 1):
            row_count = chunk_rows * self.executor.thread_count
            queries = create_padding_query(self.config.tile_size).repeat(row_count, 0)
            slots = np.full((row_count, 3), [BLANK_SLOT, BLANK_SLOT, SCRATCH_SLOT])
            self._execute_regions(lambda _: {"table": table}, queries, slots)

    def _execute_frame(self, frame: InputFrame, queries: Floats, template_slots: Ids) -> Floats:
        width, height = padded_size = align_size(frame.size)
        pixels = np.empty((1, height, width, 3), np.uint8)
        frame.write_pixels(pixels[0])
        [table] = self._backbone.run(None, {"frames": pixels})
        # ONNX Runtime reads a contiguous input in place, so the chunks share one table.
        queries = append_table_columns(queries, padded_size, 0)
        return self._execute_regions(lambda _: {"table": table}, queries, template_slots)
