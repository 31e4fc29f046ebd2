"""A `FrameBuffer` of YUV planes. Only tiles and downscaled copies are converted to BGR."""

from functools import cache
from typing import NamedTuple

import av
import cv2
import numpy as np

from siamfast_core.types import Floats, Pixels
from siamfast_core.video.packets import UPRIGHT, DecodedFrame
from siamfast_model.structures.crops import CropWindows, crop_tiles
from siamfast_model.structures.frames import FrameBuffer, ScaledImage, compute_downscaled_size
from siamfast_model.structures.pixels import PIXEL_MEAN_BGR

_PLANE_CHANNELS = {"yuv420p": (1, 1, 1), "yuvj420p": (1, 1, 1), "nv12": (1, 2)}
_BT601 = (0.299, 0.114)
_LUMA_WEIGHTS = {
    1: (0.2126, 0.0722),  # BT.709
    2: _BT601,  # Unspecified
    5: _BT601,
    6: _BT601,
    9: (0.2627, 0.0593),  # BT.2020
}
"""The luma weights of red and blue, by FFmpeg's `AVColorSpace`."""
_FULL_RANGE = 2


class YuvFrame(NamedTuple):
    planes: list[Pixels]
    """(H, W, channels): the luma, then the chroma at half its size."""
    size: tuple[int, int]
    bgr_matrix: Floats
    """The (3, 4) affine transform from YUV to BGR."""
    fill_color: list[float]
    """The YUV value of pixels outside the frame."""

    def downscale(self, max_pixels: int) -> ScaledImage:
        shape = compute_downscaled_size(self.size, max_pixels)
        return ScaledImage(
            self._convert_to_bgr([cv2.resize(plane, shape) for plane in self.planes]), self.size
        )

    def crop_tiles(self, windows: CropWindows, out: Pixels) -> None:
        plane_tiles, fills = [], iter(self.fill_color)
        for index, plane in enumerate(self.planes):
            scale = 0.5 if index else 1.0
            tiles = np.empty((*out.shape[:3], plane.shape[2]), np.uint8)
            fill = [next(fills) for _ in range(plane.shape[2])]
            crop_tiles(
                plane, CropWindows(windows.origins * scale, windows.steps * scale), tiles, fill
            )
            plane_tiles.append(tiles.reshape(-1, *tiles.shape[2:]))
        out[:] = self._convert_to_bgr(plane_tiles).reshape(out.shape)

    def to_bgr_image(self) -> ScaledImage:
        luma, *chroma = self.planes
        planes = [luma, *(cv2.resize(plane, self.size) for plane in chroma)]
        return ScaledImage(self._convert_to_bgr(planes), self.size)

    def _convert_to_bgr(self, planes: list[np.ndarray]) -> Pixels:
        return np.asarray(cv2.transform(cv2.merge(planes), self.bgr_matrix), np.uint8)


def create_frame_buffer(decoded: DecodedFrame) -> FrameBuffer:
    """Wrap the planes without copying. Other formats and orientations are converted to BGR."""
    frame = decoded.frame
    if (
        not isinstance(frame, av.VideoFrame)
        or decoded.orientation != UPRIGHT
        or frame.colorspace not in _LUMA_WEIGHTS
        or frame.format.name not in _PLANE_CHANNELS
    ):
        return ScaledImage.from_array(decoded.to_bgr())
    planes = []
    for plane, channels in zip(frame.planes, _PLANE_CHANNELS[frame.format.name], strict=True):
        rows = np.frombuffer(plane, np.uint8).reshape(plane.height, plane.line_size)  # type: ignore[call-overload]
        planes.append(
            rows[:, : plane.width * channels].reshape(plane.height, plane.width, channels)
        )
    is_full_range = frame.color_range == _FULL_RANGE or frame.format.name == "yuvj420p"
    return YuvFrame(
        planes, (frame.width, frame.height), *_compute_conversion(frame.colorspace, is_full_range)
    )


@cache
def _compute_conversion(colorspace: int, is_full_range: bool) -> tuple[Floats, list[float]]:
    """Return the `bgr_matrix` and `fill_color` of a color space."""
    red, blue = _LUMA_WEIGHTS[colorspace]
    luma = np.array([blue, 1 - red - blue, red])
    chroma = (np.eye(3)[[0, 2]] - luma) / (2 - 2 * luma[[0, 2], None])
    to_yuv = np.vstack([luma, chroma]) * (
        1 if is_full_range else np.array([[219], [224], [224]]) / 255
    )
    offsets = np.array([0 if is_full_range else 16, 128, 128])
    inverse = np.linalg.inv(to_yuv)
    fill_color = (to_yuv @ PIXEL_MEAN_BGR + offsets).tolist()
    return np.column_stack([inverse, -inverse @ offsets]), fill_color
