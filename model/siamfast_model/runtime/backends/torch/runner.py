"""Runs a tile model in eager torch. In fp32 it is the reference for the other backends."""

from functools import partial

import numpy as np
from torch import Tensor

from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.queries import QUERY_SIZE, Priors
from siamfast_model.modeling.step import TileStep
from siamfast_model.runtime.backends.torch.base import BaseTorchRunner
from siamfast_model.runtime.backends.torch.sample_inputs import generate_sample_inputs
from siamfast_model.runtime.backends.torch.stream_context import StreamContext
from siamfast_model.runtime.template_pool import SCRATCH_SLOT
from siamfast_model.runtime.tile_runner import CropFunction, TileRunner

WARM_UP_TILE_COUNT = 8


class TorchRunner(BaseTorchRunner[StreamContext], TileRunner):
    def execute_tiles(self, crop: CropFunction, queries: Floats, template_slots: Ids) -> Floats:
        with self._acquire_context() as context:
            write_tiles = partial(self._crop_in_parallel, crop)
            return self._execute_regions(context, queries, template_slots, write_tiles)

    def warm_up(self, target_count: int) -> None:
        sample = generate_sample_inputs(self.network, WARM_UP_TILE_COUNT)
        lease = self.template_pool.allocate_slots(WARM_UP_TILE_COUNT)
        self.write_templates(lease.slots, sample.templates[:, 0])
        scratch_slots = np.full(WARM_UP_TILE_COUNT, SCRATCH_SLOT)
        slots = np.column_stack([lease.slots, lease.slots, scratch_slots])
        inputs = slots, sample.queries, sample.tiles
        with self._acquire_all_contexts():
            for context in self._contexts:
                # In descending order, smaller buckets reuse the memory of the largest.
                for bucket in reversed(self.buckets.sizes):
                    sample_rows = np.arange(bucket) % WARM_UP_TILE_COUNT
                    for buffer, values in zip(context.get_host_inputs(bucket), inputs, strict=True):
                        buffer.numpy()[:] = values[sample_rows]
                    with context.activate_stream():
                        context.upload_inputs(bucket, bucket)
                        self._launch_step(context, bucket)
                        context.synchronize_stream()

    def _create_context(self) -> StreamContext:
        row_count, tile_size = self.buckets.max_size, self.config.tile_size
        return StreamContext(self._torch_device, row_count, QUERY_SIZE, tile_size)

    def _create_padding_query(self) -> Floats:
        return Priors.create_centered(1, self.config.tile_size).pack()

    def _run_step(
        self, context: StreamContext, tiles: Tensor, templates: Tensor, queries: Tensor
    ) -> tuple[Tensor, Tensor]:
        return TileStep(self._device_network)(tiles, templates, queries)
