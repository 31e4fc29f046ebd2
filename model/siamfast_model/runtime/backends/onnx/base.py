"""The base class of ONNX runners: template storage, and one single-threaded call per chunk."""

import math
import threading
from collections.abc import Callable

import numpy as np

from siamfast_core.devices import CPU
from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.backends.onnx.onnx_runtime import onnxruntime
from siamfast_model.runtime.parallel import split_rows
from siamfast_model.runtime.runner import ModelRunner, Templates
from siamfast_model.runtime.template_pool import MIN_CAPACITY

MAX_CHUNK_PIXELS = 8 * 64**2
"""The tile pixels per call whose features fit one core's cache."""


def create_inference_session(
    graph: bytes, thread_count: int = 1, has_memory_pattern: bool = True
) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = thread_count, 1
    # Threads that spin after a call would compete with the runner's executor.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = has_memory_pattern
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class BaseOnnxRunner(ModelRunner):
    def __init__(self, config: ArchitectureConfig, graph: bytes) -> None:
        """`graph` maps features, `templates` and `queries` to predictions and templates."""
        super().__init__(config, CPU)
        self._session = create_inference_session(graph)
        self._max_chunk_rows = max(1, MAX_CHUNK_PIXELS // config.tile_size**2)
        self._templates = np.zeros((0, config.template_size), np.float16)
        self._write_lock = threading.Lock()
        self.template_pool.reserve_capacity(MIN_CAPACITY)

    def read_templates(self, slots: Ids) -> Templates:
        return self._templates.take(slots, 0)

    def write_templates(self, slots: Ids, templates: Templates) -> None:
        with self._write_lock:
            self._templates[slots] = templates

    def _execute_regions(
        self,
        get_features: Callable[[slice], dict[str, np.ndarray]],
        queries: Floats,
        template_slots: Ids,
    ) -> Floats:
        """`get_features` returns the graph's other inputs for a chunk of rows."""
        row_count = len(queries)
        predictions = np.empty((row_count, PREDICTION_SIZE), np.float32)

        def execute_chunk(rows: slice) -> None:
            templates = self.read_templates(template_slots[rows, :2])
            inputs = get_features(rows) | {"templates": templates, "queries": queries[rows]}
            predictions[rows], updated_templates = self._session.run(None, inputs)
            self.write_templates(template_slots[rows, 2], updated_templates)

        thread_count = self.executor.thread_count
        chunks_per_thread = math.ceil(row_count / (self._max_chunk_rows * thread_count))
        self.executor.run_all(
            execute_chunk, split_rows(row_count, chunks_per_thread * thread_count)
        )
        return predictions

    def _resize_storage(self, capacity: int) -> None:
        with self._write_lock:
            resized = np.zeros((capacity, self._templates.shape[1]), np.float16)
            resized[: len(self._templates)] = self._templates
            self._templates = resized
