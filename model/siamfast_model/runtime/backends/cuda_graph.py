"""Replays the torch runners' kernels as one CUDA graph per stream context and batch shape."""

import logging
import threading
from collections.abc import Callable

import torch
from torch import Tensor

from siamfast_model.runtime.backends.torch.base import BaseTorchRunner, BatchShape
from siamfast_model.runtime.backends.torch.frame_runner import TorchFrameRunner
from siamfast_model.runtime.backends.torch.runner import TorchRunner
from siamfast_model.runtime.backends.torch.stream_context import FrameStreamContext, StreamContext

log = logging.getLogger(__name__)
SLOTS_PER_TARGET = 10
"""A target's two templates, and those of the earlier states that a server retains."""
CAPTURE_TOLERANCE = 0.02
_CAPTURE_LOCK = threading.Lock()
"""A capture starts with a device synchronization, which would invalidate a concurrent capture."""


class BaseCudaGraphRunner[Context: StreamContext](BaseTorchRunner[Context]):
    """Captures a graph on first use. After a failed capture, missing graphs run eagerly."""

    _is_capture_enabled = True
    _graphs: dict[tuple[Context, BatchShape], Callable[[], object]]
    """Replay functions by context and shape."""

    @property
    def graph_count(self) -> int:
        return len(self._graphs)

    @property
    def has_all_graphs(self) -> bool:
        """Whether no capture has failed, and every shape of the warm-up has its graphs."""
        shapes = self.list_warm_up_shapes()
        return self._is_capture_enabled and all(
            (context, shape) in self._graphs for context in self._contexts for shape in shapes
        )

    def warm_up(self, target_count: int) -> None:
        if self._is_capture_enabled:
            # Growing the pool later would move the templates, and invalidate every graph.
            in_flight_slots = 2 * self.steps_in_flight * self.buckets.max_size
            self.template_pool.reserve_capacity(SLOTS_PER_TARGET * target_count + in_flight_slots)
        super().warm_up(target_count)  # type: ignore[safe-super]

    def _launch_kernels(
        self, context: Context, shape: BatchShape, run_eagerly: Callable[[], None], output: Tensor
    ) -> None:
        if self._is_capture_enabled and (context, shape) not in self._graphs:
            with _CAPTURE_LOCK:
                self._capture_and_verify(context, shape, run_eagerly, output)
        self._graphs.get((context, shape), run_eagerly)()

    def _capture_and_verify(
        self, context: Context, shape: BatchShape, run_eagerly: Callable[[], None], output: Tensor
    ) -> None:
        run_eagerly()
        expected = output.clone()
        try:
            replay = self._capture_graph(context, run_eagerly)
            output.zero_()
            replay()
            if not torch.allclose(
                output, expected, CAPTURE_TOLERANCE, CAPTURE_TOLERANCE, equal_nan=True
            ):
                raise RuntimeError(f"the graph for batch shape {shape} differs from eager torch")
        except RuntimeError as error:
            log.warning("serving without CUDA graphs, which is slower: %s", error)
            self._is_capture_enabled = False
        else:
            self._graphs[context, shape] = replay

    def _capture_graph(
        self, context: Context, run_eagerly: Callable[[], None]
    ) -> Callable[[], object]:
        graph, memory_pool = torch.cuda.CUDAGraph(), self._memory_pools[context]
        # Other contexts may execute during the capture, so its error mode is thread-local.
        with torch.cuda.graph(
            graph, memory_pool, context.stream, capture_error_mode="thread_local"
        ):
            run_eagerly()
        return graph.replay

    def _reallocate_templates(self, capacity: int) -> None:
        """Discard the graphs, which hold the old address. The constructor also calls this."""
        super()._reallocate_templates(capacity)
        self._graphs = {}
        # The graphs of one context never run concurrently, so they share a memory pool.
        self._memory_pools = {
            context: torch.cuda.graph_pool_handle() if context.stream else None
            for context in self._contexts
        }


class CudaGraphRunner(BaseCudaGraphRunner[StreamContext], TorchRunner):
    """Has one graph per tile count."""


class CudaGraphFrameRunner(BaseCudaGraphRunner[FrameStreamContext], TorchFrameRunner):
    """Has one backbone graph per padded size and frame count, and one head graph per row count."""
