"""The interface between tracking and a model on a device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from siamfast_core.devices import Device
from siamfast_core.types import Floats, Ids
from siamfast_model.modeling.config import ArchitectureConfig
from siamfast_model.modeling.queries import Predictions, Priors
from siamfast_model.runtime.parallel import ParallelExecutor, get_thread_count
from siamfast_model.runtime.template_pool import TemplatePool
from siamfast_model.structures.frames import FrameBuffer

type Templates = NDArray[np.float16]


class ModelRunner(ABC):
    """Thread-safe. Every method raises `MemoryError` if the device is out of memory."""

    steps_in_flight = 1
    """The number of concurrent steps that saturates the device."""

    def __init__(self, config: ArchitectureConfig, device: Device) -> None:
        self.config, self.device = config, device
        self.template_pool = TemplatePool(self._resize_storage)
        self.executor = ParallelExecutor(get_thread_count())

    @abstractmethod
    def execute(
        self,
        frames: Sequence[FrameBuffer],
        frame_indices: NDArray[np.intp],
        regions: Floats,
        priors: Priors,
        template_slots: Ids,
    ) -> Predictions:
        """Search N >= 1 regions for their targets, and extract one template from each.

        All coordinates are in frame pixels.

        Args:
            frames: The frames, of any sizes. A frame may have no region.
            frame_indices: (N,) index into `frames` of each region, in any order.
            regions: (N, 4) boxes on which the search windows are centered.
            priors: The expected boxes, and the boxes to extract templates from.
            template_slots: (N, 3) slots of the initial and the recent template, which are read,
                and of the updated template, which is written.

        Returns:
            One row per region, in the order of `regions`.
        """

    @abstractmethod
    def read_templates(self, slots: Ids) -> Templates:
        """Return a host copy with shape `(*slots.shape, D)`."""

    @abstractmethod
    def write_templates(self, slots: Ids, templates: Templates) -> None:
        """Store (N, D) `templates` in (N,) `slots`."""

    @abstractmethod
    def warm_up(self, target_count: int) -> None:
        """Run every batch shape once, and reserve storage for `target_count` targets."""

    def check_device(self) -> None:  # noqa: B027
        """Raise `Unavailable` if the device is unusable. The default assumes that it is usable."""

    def estimate_frame_memory_bytes(self) -> int:
        """Return the peak host memory for encoding whole frames. A tile model needs none."""
        return 0

    def get_device_memory_bytes(self) -> int:
        """Return the GPU memory that this process has reserved."""
        return 0

    @abstractmethod
    def _resize_storage(self, capacity: int) -> None:
        """Grow the template storage to `capacity` slots, keeping its contents."""
