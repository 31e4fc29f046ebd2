"""Frame buffers, and the downscaled copies of a frame that a session retains."""

import math
from typing import NamedTuple, Protocol

import cv2
import numpy as np

from siamfast_core.types import Pixels
from siamfast_model.structures.crops import CropWindows, crop_tiles

THUMBNAIL_PIXELS = 320 * 180
HIGH_RESOLUTION_PIXELS = 960 * 540


def compute_downscaled_size(
    size: tuple[int, int], max_pixels: int = THUMBNAIL_PIXELS
) -> tuple[int, int]:
    """Scale the width and height `size` uniformly to an area of at most about `max_pixels`."""
    scale = min(1.0, math.sqrt(max_pixels / math.prod(size)))
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


class FrameBuffer(Protocol):
    """The pixels of one frame, in any pixel format."""

    @property
    def size(self) -> tuple[int, int]:
        """The frame's width and height, which define its coordinate system."""

    def downscale(self, max_pixels: int) -> "ScaledImage":
        """Return a BGR copy that shares no memory with this buffer."""

    def crop_tiles(self, windows: CropWindows, out: Pixels) -> None:
        """Resample N windows into the (N, S, S, 3) BGR array `out`."""

    def to_bgr_image(self) -> "ScaledImage":
        """Return the whole frame in BGR at the stored resolution. It may share this memory."""


class ScaledImage(NamedTuple):
    """A `FrameBuffer` of interleaved pixels, whose resolution may be below the frame's."""

    pixels: Pixels
    size: tuple[int, int]
    """The width and height of the original frame."""

    @staticmethod
    def from_array(image: Pixels) -> "ScaledImage":
        return ScaledImage(image, (image.shape[1], image.shape[0]))

    def downscale(self, max_pixels: int) -> "ScaledImage":
        output_size = compute_downscaled_size(self.size, max_pixels)
        return ScaledImage(np.asarray(cv2.resize(self.pixels, output_size)), self.size)

    def crop_tiles(self, windows: CropWindows, out: Pixels) -> None:
        crop_tiles(self.pixels, self.scale_windows(windows), out)

    def to_bgr_image(self) -> "ScaledImage":
        return self

    def scale_windows(self, windows: CropWindows) -> CropWindows:
        """Convert `windows` from frame coordinates to the coordinates of `pixels`."""
        height, width = self.pixels.shape[:2]
        if (width, height) == self.size:
            return windows
        scale = np.divide((width, height), self.size, dtype=np.float32)
        return CropWindows(windows.origins * scale, windows.steps * scale)


class FrameResolutions(NamedTuple):
    """A frame and its downscaled copies. It needs no session state, so any thread can build it."""

    full: FrameBuffer | None
    """None for a frame that is only added to the history."""
    high_resolution_image: ScaledImage | None
    """The copy from which late detections take their templates."""
    thumbnail: ScaledImage
    gray_thumbnail: ScaledImage
    """The thumbnail in grayscale."""

    @staticmethod
    def from_frame(
        frame: Pixels | FrameBuffer, with_high_resolution: bool = False
    ) -> "FrameResolutions":
        full = ScaledImage.from_array(frame) if isinstance(frame, np.ndarray) else frame
        thumbnail = full.downscale(THUMBNAIL_PIXELS)
        gray_pixels = np.asarray(cv2.cvtColor(thumbnail.pixels, cv2.COLOR_BGR2GRAY), np.uint8)
        high_resolution_image = None
        if with_high_resolution and math.prod(full.size) > THUMBNAIL_PIXELS:
            high_resolution_image = full.downscale(HIGH_RESOLUTION_PIXELS)
        gray_thumbnail = ScaledImage(gray_pixels, full.size)
        return FrameResolutions(full, high_resolution_image, thumbnail, gray_thumbnail)
