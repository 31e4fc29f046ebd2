"""Batch size buckets. Padding to a bucket limits the number of shapes that torch executes."""

from bisect import bisect_left
from typing import NamedTuple

from siamfast_model.modeling.architectures.fpn.frame_sizes import Size

MAX_FRAMES_PER_BATCH = 8
MAX_REGIONS_PER_BATCH = 512
"""Limits of the whole-frame model, which bound the number of graphs and their memory."""


class BatchingConfig(NamedTuple):
    """Batching limits of a device."""

    min_tile_count: int
    max_batch_pixels: int
    """The limit on the tile pixels of one batch of regions."""
    steps_in_flight: int
    max_backbone_frames: int
    """The limit on the pixels of one batch of whole frames, in frames of the largest size."""
    warm_up_frame_sizes: tuple[Size, ...]
    """Batches of other frame sizes are first run when such a frame arrives."""


CPU_BATCHING = BatchingConfig(1, 64 * 64**2, 1, 1, ())
"""Batches whose features fit the CPU's cache."""
CUDA_BATCHING = BatchingConfig(
    16,
    4096 * 64**2,
    2,
    4,
    ((320, 180), (640, 480), (854, 480), (960, 540), (1280, 720), (1920, 1080)),
)
"""Large batches. The host prepares one step while the device executes the other."""


class BatchBuckets:
    """Each size is at most 1.5 times the previous one, so at most a third of a batch is padding."""

    def __init__(self, min_size: int, max_size: int) -> None:
        self.max_size = max_size
        candidates = {size for power in range(16) for size in (2**power, 3 * 2**power)}
        self.sizes = sorted(
            {max_size, *(size for size in candidates if min_size <= size < max_size)}
        )

    def select_bucket(self, row_count: int) -> int:
        """Return the smallest size that is at least `row_count`."""
        return self.sizes[bisect_left(self.sizes, row_count)]
