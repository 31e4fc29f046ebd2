"""Runs the whole-frame model in eager torch: a backbone call per frame size, then the heads."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from torch import Tensor

from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.architectures.fpn.frame_sizes import (
    Size,
    count_pyramid_cells,
    list_padded_sizes,
    select_padded_size,
)
from siamfast_model.modeling.architectures.fpn.queries import (
    append_table_columns,
    create_padding_query,
)
from siamfast_model.modeling.architectures.fpn.step import BackboneStep, HeadStep
from siamfast_model.modeling.queries import PREDICTION_SIZE
from siamfast_model.runtime.backends.torch.base import BaseTorchRunner, BatchShape
from siamfast_model.runtime.backends.torch.batching import (
    MAX_FRAMES_PER_BATCH,
    MAX_REGIONS_PER_BATCH,
    BatchBuckets,
)
from siamfast_model.runtime.backends.torch.sample_inputs import generate_sample_queries
from siamfast_model.runtime.backends.torch.stream_context import FrameStreamContext
from siamfast_model.runtime.frame_runner import FrameRunner, InputFrame
from siamfast_model.runtime.parallel import split_rows
from siamfast_model.runtime.template_pool import SCRATCH_SLOT


class TorchFrameRunner(BaseTorchRunner[FrameStreamContext], FrameRunner):
    """Each context has one pyramid table, which holds the frames of its latest backbone call."""

    @cached_property
    def frame_buckets(self) -> dict[Size, BatchBuckets]:
        """The frame counts of each padded size, in ascending order of area."""
        sizes = list_padded_sizes(self.config.max_frame_pixels)
        max_pixels = self._batching.max_backbone_frames * math.prod(sizes[-1])
        return {
            size: BatchBuckets(1, min(max_pixels // math.prod(size), MAX_FRAMES_PER_BATCH))
            for size in sizes
        }

    def execute_frames(
        self, frames: Sequence[InputFrame], queries: Floats, template_slots: Ids
    ) -> Floats:
        groups = defaultdict[Size, list[InputFrame]](list)
        for frame in frames:
            groups[select_padded_size(frame.size, self.config.max_frame_pixels)].append(frame)
        predictions = np.empty((len(queries), PREDICTION_SIZE), np.float32)
        with self._acquire_context() as context:
            for padded_size, group in groups.items():
                batch_count = math.ceil(len(group) / self.frame_buckets[padded_size].max_size)
                for batch in (group[indices] for indices in split_rows(len(group), batch_count)):
                    self._encode_frames(context, batch, padded_size)
                    rows = np.concatenate([frame.rows for frame in batch])
                    positions = np.arange(len(batch)).repeat([len(frame.rows) for frame in batch])
                    offsets = positions * count_pyramid_cells(padded_size)
                    predictions[rows] = self._execute_regions(
                        context,
                        append_table_columns(queries[rows], padded_size, offsets),
                        template_slots[rows],
                    )
        return predictions

    def estimate_frame_memory_bytes(self) -> int:
        """On a GPU, the host holds only the pinned frames."""
        if self.device.type == "cuda":
            return sum(context.host_frame_bytes for context in self._contexts)
        return super().estimate_frame_memory_bytes()

    def list_warm_up_shapes(self) -> list[BatchShape]:
        return [*self._list_warm_up_frame_shapes(), *super().list_warm_up_shapes()]

    def warm_up(self, target_count: int) -> None:
        """Inputs are random and not constant, because a CUDA graph is verified on them."""
        rng, row_count = np.random.default_rng(0), self.buckets.max_size
        frame_shapes = self._list_warm_up_frame_shapes()
        lease = self.template_pool.allocate_slots(1)
        template = rng.normal(0, 0.1, (1, self.config.template_size)).astype(np.float16)
        self.write_templates(lease.slots, template)
        slots = np.full((row_count, 3), [lease.slots[0], lease.slots[0], SCRATCH_SLOT])
        last_size = frame_shapes[-1][1:]
        queries = generate_sample_queries(self.config, last_size, row_count, rng)
        with self._acquire_all_contexts():
            for context in self._contexts:
                with context.activate_stream():
                    first_count, first_size = frame_shapes[0][0], frame_shapes[0][1:]
                    pixels = context.get_host_frames(first_count, first_size).numpy()
                    pixels[:] = rng.integers(0, 256, pixels.shape, np.uint8)
                    context.upload_frames(first_count, first_size)
                    for frame_count, width, height in frame_shapes:
                        self._launch_backbone(context, frame_count, (width, height))
                    for bucket in reversed(self.buckets.sizes):
                        self._execute_regions(context, queries[:bucket], slots[:bucket])

    def _list_warm_up_frame_shapes(self) -> list[tuple[int, int, int]]:
        """In descending order, so that smaller batches reuse the memory of the largest."""
        config, no_regions = self.config, np.empty((0, 4), np.float32)
        shapes = {(1, *next(iter(self.frame_buckets)))}
        for size in self._batching.warm_up_frame_sizes:
            input_size = config.compute_input_size(size, no_regions)
            padded_size = select_padded_size(input_size, config.max_frame_pixels)
            shapes |= {(count, *padded_size) for count in self.frame_buckets[padded_size].sizes}
        return sorted(shapes, key=math.prod, reverse=True)

    def _encode_frames(
        self, context: FrameStreamContext, frames: Sequence[InputFrame], padded_size: Size
    ) -> None:
        """Enqueue the backbone. The stream must be idle, so that no copy reads the host buffer."""
        self._write_frames(frames, context.get_host_frames(len(frames), padded_size).numpy())
        context.upload_frames(len(frames), padded_size)
        # Padding frames hold stale pixels. No region reads their cells.
        bucket = self.frame_buckets[padded_size].select_bucket(len(frames))
        self._launch_backbone(context, bucket, padded_size)

    def _launch_backbone(self, context: FrameStreamContext, bucket: int, padded_size: Size) -> None:
        cells = context.table[: bucket * count_pyramid_cells(padded_size)]

        def run_eagerly() -> None:
            frames = context.get_device_frames(bucket, padded_size)
            cells.copy_(BackboneStep(self._device_network)(frames))

        self._launch_kernels(context, (bucket, *padded_size), run_eagerly, cells)

    def _get_max_row_count(self) -> int:
        return min(super()._get_max_row_count(), MAX_REGIONS_PER_BATCH)

    def _create_context(self) -> FrameStreamContext:
        max_counts = [(size, buckets.max_size) for size, buckets in self.frame_buckets.items()]
        max_pixels = max(math.prod(size) * count for size, count in max_counts)
        max_cells = max(count_pyramid_cells(size) * count for size, count in max_counts)
        return FrameStreamContext(
            self._torch_device,
            self.buckets.max_size,
            max_pixels,
            (max_cells, self.config.channels),
            self._device_network.dtype,
        )

    def _create_padding_query(self) -> Floats:
        return create_padding_query(self.config.tile_size)

    def _run_step(
        self, context: FrameStreamContext, tiles: Tensor, templates: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        return HeadStep(self._device_network)(context.table, templates, queries)
