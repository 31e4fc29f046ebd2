"""The base class of architecture configs: hyperparameters, crop geometry and step cost."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from siamfast_core.types import Floats
from siamfast_model.structures.crops import CropWindows

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class ArchitectureConfig(ABC):
    """The fields of a subclass are stored in weights files, and are the keys of a recipe."""

    pixels_per_cost_unit: ClassVar[float] = 500_000
    """The number of frame pixels that cost as much to process as one region."""

    @property
    @abstractmethod
    def tile_size(self) -> int:
        """S: the side in pixels of the square coordinate system of one region."""

    @property
    @abstractmethod
    def template_size(self) -> int:
        """D: the number of values in one template."""

    @abstractmethod
    def compute_crop_size[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        """Return the (N, 2) window sizes for boxes with (N, 2) `sides`, both in frame pixels."""

    @abstractmethod
    def compute_search_radius[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        """Return the largest (N, 2) offset from a window's center at which a box is found."""

    def compute_windows(self, regions: Floats) -> CropWindows:
        """Return the crop windows centered on (N, 4) boxes in frame pixels."""
        crop_sizes = self.compute_crop_size(regions[:, 2:])
        return CropWindows(regions[:, :2] - crop_sizes / 2, crop_sizes / self.tile_size)

    def compute_step_cost(self, region_count: int, frame_pixels: int) -> float:
        """Estimate the cost of one session's step for scheduling, in units of one region."""
        return region_count + frame_pixels / self.pixels_per_cost_unit


def check_range(name: str, value: float, minimum: float, maximum: float = float("inf")) -> None:
    """Raise ValueError unless the config field `name` is in [minimum, maximum]."""
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be in [{minimum}, {maximum}], got {value}")
