"""The input and output types of the public API.

Boxes are `x0, y0, x1, y1` in pixels of the frame as sent, with the origin at its top-left corner.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from siamfast_core.errors import SiamFastError

type Pixels = NDArray[np.uint8]
type Image = Pixels | bytes
"""A uint8 array (BGR, BGRA or grayscale), or JPEG or PNG bytes."""
type Floats = NDArray[np.floating[Any]]
"""float32 at run time. NumPy's stubs do not preserve the precision through arithmetic."""
type Ids = NDArray[np.int64]

NO_CLASS = -1
"""The class id of a target or a detection that has none."""
NO_TARGET = -1
"""In `TrackResult.detection_ids`, a detection that started and corrected no target."""


def create_empty_ids() -> Ids:
    return np.empty(0, np.int64)


class TargetState(IntEnum):
    """Whether a target is visible in a frame. The box of a lost target is a prediction."""

    TRACKED = 1
    LOST = 2


@dataclass(frozen=True, eq=False)
class Detections:
    """A detector's output for one frame. Zero rows mean that it ran and detected nothing."""

    boxes: ArrayLike
    """(M, 4) as x0, y0, x1, y1."""
    scores: ArrayLike
    """(M,), from 0 to 1."""
    class_ids: ArrayLike | None = None
    """(M,). A target takes the majority class of its detections."""
    frame_id: int | None = None
    """The earlier frame that late detections belong to; None for the frame they are sent with."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One item of `track_stream`."""

    image: Image
    frame_id: int | None = None
    detections: Detections | None = None
    timestamp_s: float | None = None
    """The capture time in seconds, on any clock."""


@dataclass(frozen=True, eq=False)
class TrackResult:
    """Every target of a session after one frame, one row per target."""

    frame_id: int
    ids: Ids = field(default_factory=create_empty_ids)
    """(N,)."""
    boxes: Floats = field(default_factory=lambda: np.empty((0, 4), np.float32))
    """(N, 4)."""
    scores: Floats = field(default_factory=lambda: np.empty(0, np.float32))
    """(N,): from 0 to 1, the confidence that the target is visible in its box."""
    states: NDArray[np.uint8] = field(default_factory=lambda: np.empty(0, np.uint8))
    """(N,): `TargetState` values."""
    class_ids: Ids = field(default_factory=create_empty_ids)
    """(N,): from the detections that the target matched, or `NO_CLASS`."""
    removed_ids: Ids = field(default_factory=create_empty_ids)
    """The targets that the session retired on this frame."""
    skipped: bool = False
    """Live mode skipped this frame, and the rows are those of the last tracked one."""
    error: SiamFastError | None = None
    """Why this frame was not tracked. The result then has no rows."""
    detections_error: SiamFastError | None = None
    """Why the detections were ignored although the frame was tracked."""
    image: Image | None = None
    """In `track_stream`, the input image. In `track_video`, set only with `images=True`."""
    timestamp_s: float | None = None
    """The frame's timestamp, unchanged."""
    detection_ids: Ids = field(default_factory=create_empty_ids)
    """(M,): for each detection sent, the id that it started or corrected, or `NO_TARGET`."""
    corrupt: bool = False
    """The video decoder concealed damage in this frame or its references. It is still tracked."""

    def __len__(self) -> int:
        return len(self.ids)
