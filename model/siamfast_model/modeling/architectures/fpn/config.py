"""Hyperparameters and crop geometry of the whole-frame architecture."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from siamfast_core.types import Floats
from siamfast_model.modeling.architectures.fpn.frame_sizes import Size, list_padded_sizes
from siamfast_model.modeling.architectures.pixelwise.config import PixelwiseConfig
from siamfast_model.modeling.architectures.roi.config import compute_bin_size
from siamfast_model.modeling.config import ArchitectureConfig, check_range
from siamfast_model.modeling.dimensions import RPN_KERNEL_BINS
from siamfast_model.structures.boxes import repeat_columns

if TYPE_CHECKING:
    from torch import Tensor

SEARCH_BINS = 31
SEARCH_RADIUS_BINS = 8
BIN_PX = 4
"""The size of a bin in a region's coordinates. No tile of pixels is ever cropped."""


@dataclass(frozen=True, kw_only=True)
class FpnConfig(ArchitectureConfig):
    """The defaults are ResNet-18 at full width."""

    pixels_per_cost_unit: ClassVar[float] = 5_000

    backbone_widths: tuple[int, int, int] = (64, 128, 256)
    """Channel counts at strides 4, 8 and 16."""
    channels: int = 64
    """Channel count of the pyramid's levels."""
    score_channels: int = 48
    box_channels: int = 16
    """The widths of the PD-RPN's two branches."""
    refinement_widths: tuple[int, int, int] = (64, 96, 160)
    refinement_channels: int = 48
    """`backbone_widths` and `channels` of the pixel-wise network that refines the PD-RPN's box."""
    max_frame_pixels: int = 1920 * 1080
    """Larger frames are downscaled before the backbone, which bounds time and memory."""

    def __post_init__(self) -> None:
        check_range("max_frame_pixels", self.max_frame_pixels, 64 * 64, 4096 * 2160)
        for name in ("backbone_widths", "refinement_widths"):
            check_range(f"each of {name}", min(getattr(self, name)), 2)
        for name in ("channels", "score_channels", "box_channels", "refinement_channels"):
            check_range(name, getattr(self, name), 2)

    @property
    def refinement(self) -> PixelwiseConfig:
        return PixelwiseConfig(
            backbone_widths=self.refinement_widths, channels=self.refinement_channels
        )

    @property
    def kernel_shape(self) -> tuple[int, int, int]:
        return self.score_channels + self.box_channels, RPN_KERNEL_BINS, RPN_KERNEL_BINS

    @property
    def kernel_size(self) -> int:
        """A template is the PD-RPN's kernel, followed by the refinement network's template."""
        return math.prod(self.kernel_shape)

    @property
    def tile_size(self) -> int:
        return SEARCH_BINS * BIN_PX

    @property
    def template_size(self) -> int:
        return self.kernel_size + self.refinement.template_size

    def compute_crop_size[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        return repeat_columns(compute_bin_size(sides), 2) * SEARCH_BINS

    def compute_search_radius[Array: (Floats, "Tensor")](self, sides: Array) -> Array:
        return repeat_columns(compute_bin_size(sides), 2) * SEARCH_RADIUS_BINS

    def compute_frame_scale(self, size: Size, regions: Floats) -> float:
        """Return the factor in (0, 1] by which a frame is resized before the backbone.

        It depends on no other frame, so that a session's boxes do not depend on its batch.

        Args:
            size: The frame's width and height.
            regions: (N, 4) boxes of all regions in the frame, in the pixels of `size`.
        """
        return min(1.0, math.sqrt(self.max_frame_pixels / math.prod(size)))

    def compute_input_size(self, size: Size, regions: Floats) -> Size:
        """Return the size at `compute_frame_scale`, reduced if it fits in no padded size."""
        width, height = size
        max_scale = max(
            min(padded_width / width, padded_height / height)
            for padded_width, padded_height in list_padded_sizes(self.max_frame_pixels)
        )
        scale = min(self.compute_frame_scale(size, regions), max_scale)
        return max(round(width * scale), 1), max(round(height * scale), 1)

    def compute_step_cost(self, region_count: int, frame_pixels: int) -> float:
        return super().compute_step_cost(region_count, min(frame_pixels, self.max_frame_pixels))
