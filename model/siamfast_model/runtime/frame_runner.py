"""The base class of runners for networks that encode each frame once."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from siamfast_core.types import Floats, Ids, Pixels
from siamfast_model.modeling.architectures.fpn.config import FpnConfig
from siamfast_model.modeling.architectures.fpn.frame_sizes import Size, list_padded_sizes
from siamfast_model.modeling.architectures.fpn.queries import pack_frame_queries
from siamfast_model.modeling.queries import Predictions, Priors
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.structures.crops import CropWindows
from siamfast_model.structures.frames import FrameBuffer, ScaledImage
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR

CPU_BYTES_PER_PIXEL_AND_CHANNEL = 7
"""The backbone's peak memory. At 64 channels, 5.1 was measured in int8 and 6.7 in fp32."""


class InputFrame(NamedTuple):
    """A frame with at least one region. It is converted and resized only in `write_pixels`."""

    source: FrameBuffer
    size: Size
    """The size at which it is encoded, without padding."""
    rows: NDArray[np.intp]
    """The indices of its regions."""

    def write_pixels(self, out: Pixels) -> None:
        """Write to the top left of the (H, W, 3) array `out`, and pad with the mean color."""
        width, height = self.size
        pixels = self.source.to_bgr_image().pixels
        if pixels.shape[:2] == (height, width):
            out[:height, :width] = pixels
        else:
            cv2.resize(pixels, self.size, out[:height, :width], interpolation=cv2.INTER_AREA)
        # Broadcasting a whole row is several times faster than broadcasting one pixel.
        mean_row = np.tile(np.array(PIXEL_MEAN_BGR, np.uint8), (out.shape[1], 1))
        out[:height, width:], out[height:] = mean_row[width:], mean_row


class FrameRunner(ModelRunner):
    """Encodes each distinct frame that has a region, and pools all regions from those features."""

    config: FpnConfig

    def execute(
        self,
        frames: Sequence[FrameBuffer],
        frame_indices: NDArray[np.intp],
        regions: Floats,
        priors: Priors,
        template_slots: Ids,
    ) -> Predictions:
        input_frames = self._collect_input_frames(frames, frame_indices, regions)
        input_sizes, scales = np.empty((2, len(regions), 2), np.float32)
        for source, size, rows in input_frames:
            input_sizes[rows], scales[rows] = size, np.divide(size, source.size)
        windows = self.config.compute_windows(regions)
        input_windows = CropWindows(windows.origins * scales, windows.steps * scales)
        queries = pack_frame_queries(priors.to_tile(windows), input_windows, input_sizes)
        predictions = self.execute_frames(input_frames, queries, template_slots)
        return Predictions.unpack(predictions).to_frame(windows)

    def estimate_frame_memory_bytes(self) -> int:
        """A CPU encodes at most the pixels of one frame of the largest size at a time."""
        config = self.config
        pixel_count = math.prod(list_padded_sizes(config.max_frame_pixels)[-1])
        channel_count = max(config.channels, config.backbone_widths[0])
        return CPU_BYTES_PER_PIXEL_AND_CHANNEL * channel_count * pixel_count

    @abstractmethod
    def execute_frames(
        self, frames: Sequence[InputFrame], queries: Floats, template_slots: Ids
    ) -> Floats:
        """Map the result of `pack_frame_queries` to (N, PREDICTION_SIZE) in tile coordinates.

        The `rows` of `frames` partition the N rows.
        """

    def _write_frames(self, frames: Sequence[InputFrame], buffers: Iterable[Pixels]) -> None:
        """Call `write_pixels` of each frame on its buffer, in parallel."""
        pairs = list(zip(frames, buffers, strict=True))
        self.executor.run_all(lambda pair: pair[0].write_pixels(pair[1]), pairs)

    def _collect_input_frames(
        self, frames: Sequence[FrameBuffer], frame_indices: NDArray[np.intp], regions: Floats
    ) -> list[InputFrame]:
        first_indices: dict[int, int] = {}
        canonical_indices = np.array(
            [first_indices.setdefault(id(frame), index) for index, frame in enumerate(frames)]
        )[frame_indices]
        order = canonical_indices.argsort(kind="stable")
        used_indices, starts = np.unique(canonical_indices[order], return_index=True)
        input_frames = []
        for index, rows in zip(used_indices.tolist(), np.split(order, starts[1:]), strict=True):
            frame = frames[index]
            stored_size = _get_stored_size(frame)
            stored_scales = np.divide(stored_size * 2, frame.size * 2, dtype=np.float32)
            size = self.config.compute_input_size(stored_size, regions[rows] * stored_scales)
            input_frames.append(InputFrame(frame, size, rows))
        return input_frames


def _get_stored_size(frame: FrameBuffer) -> Size:
    """A frame from a session's history has fewer pixels than its coordinate system."""
    if isinstance(frame, ScaledImage):
        return frame.pixels.shape[1], frame.pixels.shape[0]
    return frame.size
