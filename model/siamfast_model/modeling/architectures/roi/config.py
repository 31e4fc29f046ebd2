"""Hyperparameters and crop geometry of the RoI architectures."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from siamfast_core.types import Floats
from siamfast_model.modeling.config import ArchitectureConfig, check_range
from siamfast_model.modeling.dimensions import (
    ALEXNET_BORDER_PX,
    ALEXNET_LEVEL,
    ALIGNMENT_BOX_CELLS,
    ALIGNMENT_FOREGROUND_CHANNELS,
    CORRELATION_KERNEL_BINS,
    PYRAMID_GRID_PX,
    PYRAMID_LEVEL_COUNT,
    RPN_KERNEL_BINS,
)
from siamfast_model.structures.boxes import repeat_columns

if TYPE_CHECKING:
    from torch import Tensor

CONTEXT_BINS = 15
REFINEMENT_BINS = 23
"""The bins per side that contain the alignment patch of a tall box."""
REFINEMENT_BIAS_SIZE = 8
"""A template ends with the deltas that both refinement heads predict for its own box."""


def compute_bin_size[Array: (Floats, "Tensor")](sides: Array) -> Array:
    """Return the (N, 1) pixels per bin for (N, 2) sides: equation 4's side A over 15 bins."""
    width, height = sides[:, :1], sides[:, 1:]
    context = (width + height) / 2
    return ((width + context) * (height + context)) ** 0.5 / CONTEXT_BINS


@dataclass(frozen=True, kw_only=True)
class RoiConfig(ArchitectureConfig):
    """The fields that are common to both similarity heads."""

    search_bins: ClassVar[int] = 19
    """The side of the search area."""

    backbone: Literal["resnet18", "alexnet"] = "resnet18"
    backbone_widths: tuple[int, ...] = (32, 64, 128)
    """ResNet-18: at strides 4, 8 and 16. AlexNet: four widths; SiamFC's are 96, 256, 384, 384."""
    channels: int = 32
    """Channel count of the feature maps that are pooled and correlated."""
    levels: tuple[int, int] = (1, PYRAMID_LEVEL_COUNT)
    """The finest and the coarsest pyramid level. Level k has stride 2^k."""
    refine: bool = True
    """Whether the alignment and box refinement heads refine the similarity head's box."""
    penalties: bool = True
    """Whether the erosion and distractor penalties apply."""
    bin_px: float = 4.1
    """Tile pixels per bin of the search area."""

    def __post_init__(self) -> None:
        widths = self.backbone_widths
        if self.backbone == "alexnet":
            if len(widths) != 4 or any(width % 2 for width in (*widths, self.channels)):
                raise ValueError(
                    "alexnet needs four even backbone_widths and even channels, "
                    f"got {list(widths)} and {self.channels}"
                )
            if self.levels != (ALEXNET_LEVEL, ALEXNET_LEVEL):
                raise ValueError(
                    f"alexnet supports only levels = {[ALEXNET_LEVEL] * 2}, got {list(self.levels)}"
                )
        elif len(widths) != 3:
            raise ValueError(f"resnet18 needs three backbone_widths, got {list(widths)}")
        check_range("each of backbone_widths", min(widths), 2)
        check_range("channels", self.channels, 2)
        check_range("bin_px", self.bin_px, 2, 16)
        check_range("levels[1]", self.levels[1], 1, PYRAMID_LEVEL_COUNT)
        check_range("levels[0]", self.levels[0], 1, self.levels[1])

    @property
    @abstractmethod
    def kernel_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one correlation kernel."""

    @property
    def level(self) -> int:
        """Equation 1's pyramid level. Tiles normalize scale, so it is the same for all targets."""
        return min(max(int(math.log2(self.bin_px)), self.levels[0]), self.levels[1])

    @property
    def border_px(self) -> int:
        """The tile pixels on each side that the backbone's feature map does not cover."""
        return ALEXNET_BORDER_PX if self.backbone == "alexnet" else 0

    @property
    def tile_size(self) -> int:
        bin_count = max(self.search_bins, REFINEMENT_BINS) if self.refine else self.search_bins
        grid_count = math.ceil(bin_count * self.bin_px / PYRAMID_GRID_PX)
        return grid_count * PYRAMID_GRID_PX + 1 + 2 * self.border_px

    @property
    def template_part_sizes(self) -> list[int]:
        """Kernel, alignment cells and foreground features (if `refine`), and refinement bias."""
        widths = (self.channels, ALIGNMENT_FOREGROUND_CHANNELS) if self.refine else ()
        alignment_sizes = (ALIGNMENT_BOX_CELLS**2 * width for width in widths)
        return [math.prod(self.kernel_shape), *alignment_sizes, REFINEMENT_BIAS_SIZE]

    @property
    def template_size(self) -> int:
        return sum(self.template_part_sizes)

    def compute_crop_size[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        return repeat_columns(compute_bin_size(sides), 2) * (self.tile_size / self.bin_px)

    def compute_search_radius[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        """The response map is 6 bins smaller than the search area. Its outer cells are excluded."""
        return repeat_columns(compute_bin_size(sides), 2) * ((self.search_bins - 9) // 2)


@dataclass(frozen=True, kw_only=True)
class RpnConfig(RoiConfig):
    """The SiamFAST paper's PD-RPN, on tiles."""

    score_channels: int = 24
    box_channels: int = 8
    """The widths of the RPN's two branches."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("score_channels", self.score_channels, 2)
        check_range("box_channels", self.box_channels, 2)

    @property
    def kernel_shape(self) -> tuple[int, int, int]:
        return self.score_channels + self.box_channels, RPN_KERNEL_BINS, RPN_KERNEL_BINS


@dataclass(frozen=True, kw_only=True)
class CorrelationConfig(RoiConfig):
    """SiamMT's multi-scale cross-correlation, on tiles."""

    scale_step: float = 1.0375
    """The ratio between adjacent search scales."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.scale_step > 1:
            raise ValueError(f"scale_step must be > 1, got {self.scale_step}")

    @property
    def kernel_shape(self) -> tuple[int, int, int]:
        return self.channels, CORRELATION_KERNEL_BINS, CORRELATION_KERNEL_BINS
