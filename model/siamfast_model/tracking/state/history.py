"""A session's recent frames, downscaled, to which late detections refer."""

from typing import NamedTuple

from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_core.types import Floats, Ids
from siamfast_model.structures.frames import ScaledImage

INITIAL_HIGH_RESOLUTION_FRAMES = 8
MAX_HIGH_RESOLUTION_FRAMES = 30


class PastFrame(NamedTuple):
    frame_id: int
    time: float
    keys: Ids
    """The track key of each row of `boxes`."""
    boxes: Floats
    camera_matrix: Floats
    """The (2, 3) transform from the previous frame's pixels."""
    thumbnail: ScaledImage | None
    """None if the session was restored from a snapshot without it."""
    high_resolution_image: ScaledImage | None
    """Dropped when the frame is older than the session's detection delay."""

    @property
    def image(self) -> ScaledImage | None:
        """The retained copy with the highest resolution."""
        return self.high_resolution_image or self.thumbnail


type History = tuple[PastFrame, ...]


def append_frame(history: History, frame: PastFrame, high_resolution_count: int) -> History:
    """Only `frame` and the `high_resolution_count` frames before it keep high-resolution copies."""
    frames = [*history[-MAX_DETECTION_AGE_FRAMES:], frame]
    for index in reversed(range(len(frames) - high_resolution_count - 1)):
        if frames[index].high_resolution_image is None:
            break
        frames[index] = frames[index]._replace(high_resolution_image=None)
    return tuple(frames)


def find_frame(history: History, frame_id: int) -> int | None:
    """Return the index of `frame_id`, or of the preceding frame if it was never received."""
    for index in reversed(range(len(history))):
        if history[index].frame_id == frame_id:
            return index
    for index in reversed(range(len(history) - 1)):
        if history[index].frame_id < frame_id < history[index + 1].frame_id:
            return index
    return None
