"""The current snapshot format, and the validation of untrusted snapshots.

Arrays:
    header: `Header` as UTF-8 JSON.
    tracks.NAME: Each column of `TrackTable`. A template slot is a row of `templates` counted from
        1, or 0 for no template.
    templates: (T, D) float16.
    history.frame_ids, .times, .track_counts, .camera_matrices: One row per past frame.
    history.keys, .boxes: One row per track of each past frame, concatenated.
    thumbnail_jpegs, thumbnail_index: Optional. See `thumbnails.py`.
    reference_image, untracked_camera_matrix: Optional. See `SessionState`.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from siamfast_core.checks import MAX_ID, check_unique_ids
from siamfast_core.options import MAX_DETECTION_AGE_FRAMES, SessionOptions
from siamfast_model.structures.boxes import MIN_SIDE_PX
from siamfast_model.structures.frames import compute_downscaled_size
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.state.clock import MEDIAN_WINDOW, UNRELIABLE_WINDOW, Clock
from siamfast_model.tracking.state.history import MAX_HIGH_RESOLUTION_FRAMES
from siamfast_model.tracking.state.session import DetectorTiming
from siamfast_model.tracking.state.status import DEPARTED, TENTATIVE

type Arrays = dict[str, np.ndarray]

FORMAT_VERSION = 3
MAX_FRAME_SIDE_PX = 2**24 - 1
MAX_TEMPLATE_VALUE = 1e3
MAX_FLOAT_VALUE = 1e9
MAX_TIME = 2.0**63
MAX_KEY = 2**62
MIN_BOX_SIDE_PX = MIN_SIDE_PX / 100
MIN_CAMERA_SCALE = 1e-5
_OPTIONAL_ARRAYS = {"reference_image", "untracked_camera_matrix"}
_NON_NEGATIVE_COLUMNS = (
    "variance",
    "covariance",
    "velocity_variance",
    "innovation_variance",
    "time_since_update",
    "age",
    "scores",
)


@dataclass(frozen=True)
class Header:
    version: int
    fingerprint: str
    """Of the weights that produced the templates and embeddings."""
    options: SessionOptions
    next_id: int
    next_key: int
    next_frame_id: int
    clock: Clock
    frame_size: tuple[int, int] | None
    frozen_time: float
    detector_timing: DetectorTiming | None


def validate_snapshot(header: Header, arrays: Arrays, template_size: int | None) -> None:
    """Raise ValueError or KeyError if it is invalid. A `template_size` of None accepts any."""
    _validate_header(header)
    _validate_shapes(header, arrays, template_size)
    _validate_values(header, arrays)


def _validate_header(header: Header) -> None:
    clock = header.clock
    _check_range("next_id", header.next_id, 1, MAX_ID + 1)
    _check_range("next_key", header.next_key, 0, MAX_KEY)
    _check_range("next_frame_id", header.next_frame_id, 0, MAX_ID)
    _check_range("frame_size", header.frame_size or (), 1, MAX_FRAME_SIDE_PX)
    _check_range("frozen_time", header.frozen_time, 0, MAX_TIME)
    _check_range("clock.now", clock.now, 0, MAX_TIME)
    _check_range("clock.timestamp_s", clock.timestamp_s or 0, -1e308, 1e308)
    _check_range("clock.steps", clock.steps, 1e-300, MAX_TIME)
    _check_range("clock.steps length", len(clock.steps), 0, MEDIAN_WINDOW)
    _check_range("clock.durations_s", clock.durations_s, 0, MAX_TIME)
    _check_range("clock.durations_s length", len(clock.durations_s), 0, UNRELIABLE_WINDOW)
    _check_range("clock.unreliable_frames", clock.unreliable_frames, 0, UNRELIABLE_WINDOW)
    if timing := header.detector_timing:
        _check_range("detector_timing.last_time", timing.last_time, 0, MAX_TIME)
        _check_range("detector_timing.interval", timing.interval, 0, MAX_TIME)
        name = "detector_timing.high_resolution_frame_count"
        _check_range(name, timing.high_resolution_frame_count, 0, MAX_HIGH_RESOLUTION_FRAMES)


def _validate_shapes(header: Header, arrays: Arrays, template_size: int | None) -> None:
    track_count, frame_count = len(arrays["tracks.ids"]), len(arrays["history.frame_ids"])
    _check_range("history length", frame_count, 0, MAX_DETECTION_AGE_FRAMES + 1)
    box_count = sum(arrays["history.track_counts"][:frame_count].tolist())
    template_count, stored_size = arrays["templates"].shape
    template_shape = (min(template_count, 2 * track_count), template_size or stored_size)
    layouts: dict[str, tuple[DTypeLike, tuple[int, ...]]] = {
        "templates": (np.float16, template_shape),
        "history.frame_ids": (np.int64, (frame_count,)),
        "history.times": (np.float64, (frame_count,)),
        "history.track_counts": (np.int64, (frame_count,)),
        "history.camera_matrices": (np.float32, (frame_count, 2, 3)),
        "history.keys": (np.int64, (box_count,)),
        "history.boxes": (np.float32, (box_count, 4)),
        "reference_image": (np.uint8, compute_downscaled_size(header.frame_size or (1, 1))[::-1]),
        "untracked_camera_matrix": (np.float32, (2, 3)),
    }
    for name, column in TrackTable.zeros(0).get_columns().items():
        layouts[f"tracks.{name}"] = (column.dtype, (track_count, *column.shape[1:]))
    for name, (dtype, shape) in layouts.items():
        if name in _OPTIONAL_ARRAYS and name not in arrays:
            continue
        if (arrays[name].dtype, arrays[name].shape) != (dtype, shape):
            raise ValueError(
                f"{name} must be {np.dtype(dtype)} with shape {shape}, "
                f"got {arrays[name].dtype} with shape {arrays[name].shape}"
            )


def _validate_values(header: Header, arrays: Arrays) -> None:
    if header.frame_size is None and len(arrays["tracks.ids"]):
        raise ValueError("frame_size is required if there are tracks")
    limits: dict[str, tuple[float, float]] = {
        name: (-MAX_FLOAT_VALUE, MAX_FLOAT_VALUE)
        for name, array in arrays.items()
        if array.dtype == np.float32
    }
    limits |= {f"tracks.{name}": (0, MAX_FLOAT_VALUE) for name in _NON_NEGATIVE_COLUMNS}
    limits |= {
        "templates": (-MAX_TEMPLATE_VALUE, MAX_TEMPLATE_VALUE),
        "tracks.status": (TENTATIVE, DEPARTED),
        "tracks.exit_edges": (0, 3),
        "tracks.template_slots": (0, len(arrays["templates"])),
        "history.times": (0, MAX_TIME),
        "history.track_counts": (0, MAX_ID),
    }
    for name, (minimum, maximum) in limits.items():
        _check_range(name, arrays[name], minimum, maximum)
    for name in ("tracks.boxes", "history.boxes"):
        _check_range(f"{name} sides", arrays[name][:, 2:], MIN_BOX_SIDE_PX, MAX_FLOAT_VALUE)
    for name in arrays.keys() & {"history.camera_matrices", "untracked_camera_matrix"}:
        scales = np.hypot(arrays[name][..., 0], arrays[name][..., 1])
        _check_range(f"{name} scales", scales, MIN_CAMERA_SCALE, np.inf)
    ids = check_unique_ids(arrays["tracks.ids"][arrays["tracks.status"] != TENTATIVE])
    _check_range("tracks.ids", ids, -MAX_ID - 1, header.next_id - 1)


def _check_range(name: str, values: ArrayLike, minimum: float, maximum: float) -> None:
    """NaN is outside every range."""
    array = np.asarray(values)
    if not (is_valid := np.logical_and(array >= minimum, array <= maximum)).all():
        invalid_value = array.flat[is_valid.argmin()]
        raise ValueError(f"{name} must be in [{minimum}, {maximum}], got {invalid_value}")
