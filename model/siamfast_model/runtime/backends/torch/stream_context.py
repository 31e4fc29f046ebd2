"""The stream and buffers of one step in flight: one upload, one download and one wait per batch."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from siamfast_model.modeling.architectures.fpn.frame_sizes import Size
from siamfast_model.modeling.architectures.fpn.queries import PYRAMID_QUERY_SIZE
from siamfast_model.modeling.queries import PREDICTION_SIZE

_INPUT_DTYPES = (torch.int64, torch.float32, torch.uint8)


class InputBuffers(NamedTuple):
    """Views of one byte buffer. The tiles are last, so the padding rows' tiles are not uploaded."""

    template_slots: Tensor
    queries: Tensor
    tiles: Tensor


class StreamContext:
    """The buffers are never reallocated, because CUDA graphs record their addresses."""

    def __init__(
        self, device: torch.device, max_row_count: int, query_size: int, tile_size: int
    ) -> None:
        is_cuda = device.type == "cuda"
        self.stream = torch.cuda.Stream(device) if is_cuda else None
        self._row_shapes = (3,), (query_size,), (tile_size, tile_size, 3)
        self._row_bytes = [
            dtype.itemsize * math.prod(shape)
            for dtype, shape in zip(_INPUT_DTYPES, self._row_shapes, strict=True)
        ]
        input_bytes = max_row_count * sum(self._row_bytes)
        self._host_input = torch.zeros(input_bytes, dtype=torch.uint8, pin_memory=is_cuda)
        self._host_output = torch.zeros(max_row_count, PREDICTION_SIZE, pin_memory=is_cuda)
        with self.activate_stream():
            self._device_input = torch.zeros(input_bytes, dtype=torch.uint8, device=device)
            self.predictions = torch.zeros(max_row_count, PREDICTION_SIZE, device=device)

    @contextmanager
    def activate_stream(self) -> Iterator[None]:
        with torch.no_grad(), torch.cuda.stream(self.stream):
            yield

    def get_host_inputs(self, bucket: int) -> InputBuffers:
        return self._split_buffer(self._host_input, bucket)

    def get_device_inputs(self, bucket: int) -> InputBuffers:
        return self._split_buffer(self._device_input, bucket)

    def upload_inputs(self, bucket: int, row_count: int) -> None:
        slot_bytes, query_bytes, tile_bytes = self._row_bytes
        byte_count = (slot_bytes + query_bytes) * bucket + tile_bytes * row_count
        self._device_input[:byte_count].copy_(self._host_input[:byte_count], non_blocking=True)

    def download_predictions(self, row_count: int) -> Tensor:
        """Return a view that is valid until this context's next download."""
        host_rows = self._host_output[:row_count]
        host_rows.copy_(self.predictions[:row_count], non_blocking=True)
        self.synchronize_stream()
        return host_rows

    def synchronize_stream(self) -> None:
        if self.stream:
            self.stream.synchronize()

    def _split_buffer(self, buffer: Tensor, bucket: int) -> InputBuffers:
        byte_counts = [bucket * row_bytes for row_bytes in self._row_bytes]
        parts = buffer[: sum(byte_counts)].split(byte_counts)
        layout = zip(parts, _INPUT_DTYPES, self._row_shapes, strict=True)
        return InputBuffers(
            *(part.view(dtype).view(bucket, *shape) for part, dtype, shape in layout)
        )


class FrameStreamContext(StreamContext):
    """Adds the buffers of one backbone call. Its regions have no tiles."""

    def __init__(
        self,
        device: torch.device,
        max_row_count: int,
        max_pixels: int,
        table_shape: tuple[int, int],
        dtype: torch.dtype,
    ) -> None:
        super().__init__(device, max_row_count, PYRAMID_QUERY_SIZE, tile_size=0)
        is_cuda = device.type == "cuda"
        self.host_frame_bytes = 3 * max_pixels
        self._host_frames = torch.zeros(
            self.host_frame_bytes, dtype=torch.uint8, pin_memory=is_cuda
        )
        with self.activate_stream():
            self._device_frames = self._host_frames.to(device)
            self.table = torch.empty(table_shape, dtype=dtype, device=device)

    def get_host_frames(self, frame_count: int, padded_size: Size) -> Tensor:
        """Return a view that may be written only while the stream is idle."""
        return _view_as_frames(self._host_frames, frame_count, padded_size)

    def get_device_frames(self, frame_count: int, padded_size: Size) -> Tensor:
        return _view_as_frames(self._device_frames, frame_count, padded_size)

    def upload_frames(self, frame_count: int, padded_size: Size) -> None:
        """On a CPU both buffers are the same tensor, and nothing is copied."""
        if self._device_frames is not self._host_frames:
            host_frames = self.get_host_frames(frame_count, padded_size)
            self.get_device_frames(frame_count, padded_size).copy_(host_frames, non_blocking=True)


def _view_as_frames(buffer: Tensor, frame_count: int, size: Size) -> Tensor:
    width, height = size
    return buffer[: frame_count * height * width * 3].view(frame_count, height, width, 3)
