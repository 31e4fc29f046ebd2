"""Compressed video packets, and the frames that they decode to."""

import math
from typing import NamedTuple

import av
import numpy as np

from siamfast_core.errors import InvalidInput
from siamfast_core.types import Pixels

SENDABLE_CODECS = ("h264", "hevc")
DAMAGED = "it is damaged, or refers to a frame that is lost"


class Orientation(NamedTuple):
    """The transform from stored to displayed pixels."""

    rotation_degrees: int = 0
    """Anticlockwise."""
    mirrored: bool = False
    """Left and right are swapped after the rotation."""

    @staticmethod
    def from_frame(frame: av.VideoFrame) -> "Orientation":
        """Return the frame's display matrix, rounded to a multiple of 90 degrees."""
        if (side_data := frame.side_data.get("DISPLAYMATRIX")) is None:
            return UPRIGHT
        a, b, _, c, d = np.frombuffer(bytes(side_data), np.int32)[:5].tolist()
        mirrored = a * d < b * c
        degrees = -math.degrees(math.atan2(b, -a if mirrored else a))
        return Orientation(round(degrees / 90) % 4 * 90, mirrored)


UPRIGHT = Orientation()


class Packet(NamedTuple):
    """One access unit of H.264 or H.265, in Annex B. A keyframe carries its parameter sets."""

    codec: str
    data: bytes
    timestamp_s: float
    keyframe: bool = False
    orientation: Orientation = UPRIGHT
    hidden: bool = False
    """It is decoded, and yields no frame."""
    is_first_frame: bool = False
    """It holds the first intact frame that is displayed."""


class DecodedFrame(NamedTuple):
    """One frame in display order. A lost frame has no `frame`."""

    timestamp_s: float
    frame: av.VideoFrame | Pixels | None
    orientation: Orientation = UPRIGHT
    corrupt: bool = False
    """The decoder concealed damage in it, or in a frame that it may refer to."""
    loss_reason: str = DAMAGED

    @property
    def error(self) -> InvalidInput | None:
        if self.frame is not None:
            return None
        return InvalidInput(f"the frame at {self.timestamp_s:.3f} s is lost: {self.loss_reason}")

    def to_bgr(self) -> Pixels:
        """Return the pixels in display orientation."""
        if self.frame is None:
            raise self.error  # type: ignore[misc]
        if isinstance(self.frame, np.ndarray):
            return self.frame
        # The default of one thread per core has more overhead than gain.
        image = self.frame.to_ndarray(format="bgr24", threads=1)
        image = np.rot90(image, self.orientation.rotation_degrees // 90)
        return np.ascontiguousarray(
            image[:, ::-1] if self.orientation.mirrored else image, np.uint8
        )
