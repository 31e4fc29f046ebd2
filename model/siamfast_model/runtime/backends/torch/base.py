"""The base class of torch runners: template storage, stream contexts and region batching."""

import copy
import math
import queue
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
from torch import Tensor

from siamfast_core.devices import Device
from siamfast_core.errors import Unavailable
from siamfast_core.types import Floats, Ids, Pixels
from siamfast_model.modeling.network import SiameseNetwork
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.backends.torch.batching import (
    CPU_BATCHING,
    CUDA_BATCHING,
    BatchBuckets,
    BatchingConfig,
)
from siamfast_model.runtime.backends.torch.stream_context import StreamContext
from siamfast_model.runtime.parallel import split_rows
from siamfast_model.runtime.runner import ModelRunner, Templates
from siamfast_model.runtime.template_pool import BLANK_SLOT, MIN_CAPACITY, SCRATCH_SLOT

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

type BatchShape = tuple[int, ...]
"""Identifies a sequence of kernels: `(rows,)` for regions, `(frames, width, height)` for frames."""


@contextmanager
def translate_out_of_memory() -> Iterator[None]:
    """Raise torch's out-of-memory error as `MemoryError`, which callers catch without torch."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError(str(error)) from None


class BaseTorchRunner[Context: StreamContext](ModelRunner):
    def __init__(
        self,
        network: SiameseNetwork,
        device: Device,
        precision: str,
        batching: BatchingConfig | None = None,
    ) -> None:
        """`network` is in fp32 on the CPU, and is copied. `batching` defaults to the device's."""
        super().__init__(network.config, device)
        self.network = network
        self._torch_device = torch_device = torch.device(str(device))
        self._batching = batching or (CUDA_BATCHING if device.type == "cuda" else CPU_BATCHING)
        self.buckets = BatchBuckets(self._batching.min_tile_count, self._get_max_row_count())
        self.steps_in_flight = self._batching.steps_in_flight
        self._device_network = copy.deepcopy(network).cast_parameters(DTYPES[precision])
        self._device_network.to(torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        template_size = self.config.template_size
        self._templates = torch.zeros(0, template_size, dtype=torch.float16, device=torch_device)
        self._padding_query = self._create_padding_query()
        self._contexts = [self._create_context() for _ in range(self.steps_in_flight)]
        self._idle_contexts = queue.SimpleQueue[Context]()
        self._acquire_all_lock = threading.Lock()
        for context in self._contexts:
            self._idle_contexts.put(context)
        self.template_pool.reserve_capacity(MIN_CAPACITY)

    def read_templates(self, slots: Ids) -> Templates:
        with self._acquire_context():
            return self._templates[torch.tensor(slots, device=self._torch_device)].cpu().numpy()

    def write_templates(self, slots: Ids, templates: Templates) -> None:
        with self._acquire_context() as context:
            values = torch.tensor(templates, device=self._torch_device)
            self._templates[torch.tensor(slots, device=self._torch_device)] = values
            context.synchronize_stream()

    def check_device(self) -> None:
        try:
            torch.ones(1, device=self._torch_device).add(1).item()
        except RuntimeError as error:
            raise Unavailable(f"device {self.device} is unusable: {error}") from error

    def get_device_memory_bytes(self) -> int:
        return torch.cuda.memory_reserved(self._torch_device) if self.device.type == "cuda" else 0

    def list_warm_up_shapes(self) -> list[BatchShape]:
        """Return the shapes that `warm_up` runs in each context."""
        return [(bucket,) for bucket in self.buckets.sizes]

    def _get_max_row_count(self) -> int:
        return max(self._batching.max_batch_pixels // self.config.tile_size**2, 1)

    @abstractmethod
    def _create_context(self) -> Context: ...

    @abstractmethod
    def _create_padding_query(self) -> Floats: ...

    @abstractmethod
    def _run_step(
        self, context: Context, tiles: Tensor, templates: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the predictions and the updated templates of one batch of regions."""

    def _execute_regions(
        self,
        context: Context,
        queries: Floats,
        template_slots: Ids,
        write_tiles: Callable[[slice, Pixels], None] | None = None,
    ) -> Floats:
        """Run any number of regions in batches. The context's stream is idle on return."""
        predictions = np.empty((len(queries), PREDICTION_SIZE), np.float32)
        for rows in split_rows(len(queries), math.ceil(len(queries) / self.buckets.max_size)):
            row_count = rows.stop - rows.start
            bucket = self.buckets.select_bucket(row_count)
            host_slots, host_queries, host_tiles = (
                buffer.numpy() for buffer in context.get_host_inputs(bucket)
            )
            host_slots[:row_count] = template_slots[rows]
            host_slots[row_count:] = BLANK_SLOT, BLANK_SLOT, SCRATCH_SLOT
            host_queries[:row_count] = queries[rows]
            host_queries[row_count:] = self._padding_query
            if write_tiles:
                write_tiles(rows, host_tiles)
            context.upload_inputs(bucket, row_count)
            self._launch_step(context, bucket)
            predictions[rows] = context.download_predictions(row_count).numpy()
        return predictions

    def _launch_step(self, context: Context, bucket: int) -> None:
        """Enqueue the step on the uploaded inputs. It writes only slots that it does not read."""

        def run_eagerly() -> None:
            slots, queries, tiles = context.get_device_inputs(bucket)
            templates = self._templates[slots[:, :2]]
            predictions, updated_templates = self._run_step(context, tiles, templates, queries)
            self._templates.index_copy_(0, slots[:, 2], updated_templates)
            context.predictions[:bucket] = predictions

        self._launch_kernels(context, (bucket,), run_eagerly, context.predictions[:bucket])

    def _launch_kernels(
        self, context: Context, shape: BatchShape, run_eagerly: Callable[[], None], output: Tensor
    ) -> None:
        """Enqueue `run_eagerly`, which is idempotent, uses static buffers and fills `output`."""
        run_eagerly()

    def _resize_storage(self, capacity: int) -> None:
        with self._acquire_all_contexts():
            self._reallocate_templates(capacity)

    def _reallocate_templates(self, capacity: int) -> None:
        """The caller holds all contexts."""
        resized = self._templates.new_zeros(capacity, self._templates.shape[1])
        resized[: len(self._templates)] = self._templates
        if self.device.type == "cuda":
            torch.cuda.synchronize(self._torch_device)
        self._templates = resized

    @contextmanager
    def _acquire_context(self) -> Iterator[Context]:
        context = self._idle_contexts.get()
        try:
            with translate_out_of_memory(), context.activate_stream():
                yield context
        except BaseException:
            # A pending copy may still read the pinned buffers, which the next step overwrites.
            context.synchronize_stream()
            raise
        finally:
            self._idle_contexts.put(context)

    @contextmanager
    def _acquire_all_contexts(self) -> Iterator[None]:
        with self._acquire_all_lock, translate_out_of_memory(), ExitStack() as stack:
            for _ in self._contexts:
                stack.callback(self._idle_contexts.put, self._idle_contexts.get())
            yield
