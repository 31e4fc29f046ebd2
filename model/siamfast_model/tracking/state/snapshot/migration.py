"""Migration of snapshots from earlier format versions, before validation.

Each step hard-codes the layouts of its two versions, and does not depend on `TrackTable`.
"""

from typing import Any

import numpy as np

from siamfast_model.settings import TrackingSettings
from siamfast_model.tracking.state.snapshot.schema import FORMAT_VERSION, Arrays
from siamfast_model.tracking.state.status import DEPARTED, LOST, TRACKED

type Table = dict[str, Any]

_VERSION_2_FLOAT_COLUMNS: dict[str, int | slice] = {
    "boxes": slice(0, 4),
    "velocity": slice(4, 8),
    "variance": slice(8, 12),
    "covariance": slice(12, 16),
    "velocity_variance": slice(16, 20),
    "innovation_variance": slice(20, 21),
    "scores": 21,
    "age": 22,
    "time_since_update": 23,
    "reid_evidence": 24,
    "missed_detection_time": 25,
    "class_vote_margin": 26,
    "embeddings": slice(27, None),
}
_VERSION_2_INT_COLUMNS: dict[str, int | slice] = {
    "ids": 0,
    "keys": 1,
    "class_ids": 2,
    "status": 3,
    "is_caller_defined": 4,
    "hit_count": 5,
    "miss_count": 6,
    "exit_edges": 7,
    "template_slots": slice(8, None),
}
_VERSION_2_ARRAY_NAMES = {
    "past_keys": "history.keys",
    "past_boxes": "history.boxes",
    "past_cameras": "history.camera_matrices",
    "last_seen": "reference_image",
    "untracked_move": "untracked_camera_matrix",
}


def migrate_snapshot(
    header: Table, arrays: Arrays, settings: TrackingSettings
) -> tuple[Table, Arrays]:
    """Return the header and arrays in the current format version.

    Raises:
        ValueError: The header's version is not supported.
    """
    if (version := header["version"]) not in range(1, FORMAT_VERSION + 1):
        raise ValueError(f"format version must be in [1, {FORMAT_VERSION}], got {version!r}")
    if version == 1:
        header, arrays = _migrate_from_version_1(header, arrays, settings)
    if version <= 2:
        header, arrays = _migrate_from_version_2(header, arrays)
    return header, arrays


def _migrate_from_version_1(
    header: Table, arrays: Arrays, settings: TrackingSettings
) -> tuple[Table, Arrays]:
    """Version 1 does not record how a track was created, so all count as caller-defined."""
    records, motion, templates = arrays["records"], arrays["motion"], arrays["looks"]
    count, now = len(records), header["clock"]
    shapes = (records.shape, motion.shape, templates.shape[:2])
    if shapes != (expected_shapes := ((count, 5), (count, 28), (count, 2))):
        raise ValueError(f"version 1 table shapes must be {expected_shapes}, got {shapes}")
    ids, class_ids, start_times, miss_counts, first_miss_times = records.T
    is_lost = motion[:, 27] >= settings.life_cycle.lost_after_frames
    columns = {
        "innovation_variance": motion[:, 23:24],
        "scores": motion[:, 26],
        "age": now - start_times,
        "time_since_update": motion[:, 27],
        "missed_detection_time": (now - first_miss_times) * (miss_counts > 0),
        "ids": ids,
        "keys": np.arange(count),
        "class_ids": class_ids,
        "status": np.where(is_lost, LOST, TRACKED),
        "is_caller_defined": 1,
        "miss_count": miss_counts,
        "template_slots": np.arange(2 * count).reshape(-1, 2) + 1,
    }
    floats, ints = np.zeros((count, 59), np.float32), np.zeros((count, 10), np.int64)
    floats[:, :20] = motion[:, :20]  # The box and the Kalman filter's state.
    for table, layout in ((floats, _VERSION_2_FLOAT_COLUMNS), (ints, _VERSION_2_INT_COLUMNS)):
        for name in layout.keys() & columns.keys():
            table[:, layout[name]] = columns[name]
    detector = (now, 0, 0) if miss_counts.any() else None
    return header | {"next_key": count, "clock": {"now": now}, "detector": detector}, {
        "floats": floats,
        "ints": ints,
        "templates": templates.reshape(2 * count, templates.shape[2]),
        "past_keys": np.empty(0, np.int64),
        "past_boxes": np.empty((0, 4), np.float32),
        "past_cameras": np.empty((0, 2, 3), np.float32),
    }


def _migrate_from_version_2(header: Table, arrays: Arrays) -> tuple[Table, Arrays]:
    """Version 2 stores the track columns by position, and the history's index in the header."""
    header = header | {"version": 3}
    header["frozen_time"] = header.pop("frozen_for", 0.0)
    header["detector_timing"] = header.pop("detector", None)
    arrays = {_VERSION_2_ARRAY_NAMES.get(name, name): array for name, array in arrays.items()}
    past_frames = header.pop("past", ())
    arrays["history.frame_ids"] = np.array([frame[0] for frame in past_frames], np.int64)
    arrays["history.times"] = np.array([frame[1] for frame in past_frames], np.float64)
    arrays["history.track_counts"] = np.array([frame[2] for frame in past_frames], np.int64)
    for key, layout in (("floats", _VERSION_2_FLOAT_COLUMNS), ("ints", _VERSION_2_INT_COLUMNS)):
        table = arrays.pop(key)
        arrays |= {f"tracks.{name}": table[:, index] for name, index in layout.items()}
    # One column held a departed track's re-entry depth, and any other track's evidence.
    is_departed, values = arrays["tracks.status"] == DEPARTED, arrays["tracks.reid_evidence"]
    arrays["tracks.reentry_depth"] = np.where(is_departed, values, 0)
    arrays["tracks.reid_evidence"] = np.where(is_departed, 0, values)
    return header, arrays
