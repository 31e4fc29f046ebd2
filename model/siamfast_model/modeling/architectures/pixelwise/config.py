"""Hyperparameters and crop geometry of the pixel-wise architecture."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from siamfast_core.types import Floats
from siamfast_model.modeling.config import ArchitectureConfig, check_range
from siamfast_model.modeling.dimensions import PIXELWISE_TEMPLATE_CELLS
from siamfast_model.structures.boxes import compute_geometric_mean

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class PixelwiseConfig(ArchitectureConfig):
    """The defaults are those of the shipped weights `siamfast`."""

    backbone_widths: tuple[int, int, int] = (32, 64, 128)
    """Channel counts at strides 4, 8 and 16."""
    channels: int = 32
    """Channel count of the keys that are correlated."""
    tile_px: int = 64
    """The side of a tile."""
    context: float = 1.2
    """A window exceeds its box on each axis by this multiple of the box's geometric mean side."""

    def __post_init__(self) -> None:
        check_range("each of backbone_widths", min(self.backbone_widths), 2)
        check_range("channels", self.channels, 2)
        check_range("context", self.context, 0.5, 4)
        check_range("tile_px", self.tile_px, 32, 256)
        if self.tile_px % 16:
            raise ValueError(f"tile_px must be a multiple of 16, got {self.tile_px}")

    @property
    def tile_size(self) -> int:
        return self.tile_px

    @property
    def template_size(self) -> int:
        return PIXELWISE_TEMPLATE_CELLS**2 * self.channels

    def compute_crop_size[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        """Windows are not square, so boxes of all aspect ratios fill a similar part of the tile."""
        return sides + compute_geometric_mean(sides) * self.context

    def compute_search_radius[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        return (self.compute_crop_size(sides) - sides * 0.7) / 2
