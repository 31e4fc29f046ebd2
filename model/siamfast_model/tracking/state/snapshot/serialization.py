"""Converts between a `SessionState` and snapshot bytes.

Past frames keep their thumbnails, but not their high-resolution copies. Under other weights the
templates are discarded, and are extracted again from the next frame.
"""

import json
from dataclasses import asdict

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from siamfast_core.errors import InvalidInput, Overloaded
from siamfast_model.runtime.runner import ModelRunner
from siamfast_model.runtime.template_pool import BLANK_SLOT
from siamfast_model.settings import TrackingSettings, parse_dataclass
from siamfast_model.structures.frames import ScaledImage
from siamfast_model.structures.tracks import TrackTable
from siamfast_model.tracking.state.history import History, PastFrame
from siamfast_model.tracking.state.session import SessionState
from siamfast_model.tracking.state.snapshot.migration import migrate_snapshot
from siamfast_model.tracking.state.snapshot.schema import (
    FORMAT_VERSION,
    Arrays,
    Header,
    validate_snapshot,
)
from siamfast_model.tracking.state.snapshot.thumbnails import decode_thumbnails, encode_thumbnails

MAX_HEADER_BYTES = 8192
_PARSE_ERRORS = (SafetensorError, LookupError, TypeError, ValueError, OverflowError, RecursionError)


def write_snapshot(state: SessionState, runner: ModelRunner, fingerprint: str) -> bytes:
    header = Header(
        version=FORMAT_VERSION,
        fingerprint=fingerprint,
        options=state.options,
        next_id=state.next_id,
        next_key=state.next_key,
        next_frame_id=state.next_frame_id,
        clock=state.clock,
        frame_size=state.frame_size,
        frozen_time=state.frozen_time,
        detector_timing=state.detector_timing,
    )
    table = asdict(header) | {
        "detector_timing": state.detector_timing and state.detector_timing._asdict()
    }
    slots, rows = np.unique(np.append(BLANK_SLOT, state.tracks.template_slots), return_inverse=True)
    arrays = {
        "header": np.frombuffer(json.dumps(table, default=float).encode(), np.uint8),
        **{f"tracks.{name}": column for name, column in state.tracks.get_columns().items()},
        "tracks.template_slots": rows[1:].reshape(-1, 2),
        "templates": runner.read_templates(slots[1:]),
        **_encode_history(state.history),
    }
    if state.reference_image:
        arrays["reference_image"] = state.reference_image.pixels
    if state.untracked_camera_matrix is not None:
        arrays["untracked_camera_matrix"] = state.untracked_camera_matrix
    return save({name: np.ascontiguousarray(array) for name, array in arrays.items()})


def read_snapshot(
    data: bytes, runner: ModelRunner, fingerprint: str, settings: TrackingSettings, max_targets: int
) -> SessionState:
    """Raises InvalidInput if `data` is invalid, and Overloaded if it exceeds `max_targets`."""
    try:
        arrays = load(data)
        table = json.loads(arrays.pop("header").tobytes()[:MAX_HEADER_BYTES])
        table, arrays = migrate_snapshot(table, arrays, settings)
        header = parse_dataclass(Header, table)
        if (count := len(arrays["tracks.ids"])) > max_targets:
            raise Overloaded(f"the snapshot has {count} targets, over the limit of {max_targets}")
        has_same_weights = header.fingerprint == fingerprint
        validate_snapshot(header, arrays, runner.config.template_size if has_same_weights else None)
        history = _decode_history(arrays)
    except _PARSE_ERRORS as error:
        reason = f"missing key {error}" if isinstance(error, KeyError) else str(error)
        raise InvalidInput(f"cannot restore the snapshot: {reason[:200]}") from None

    tracks, templates = TrackTable.zeros(count), arrays["templates"]
    for name, column in tracks.get_columns().items():
        column[:] = arrays[f"tracks.{name}"]
    lease = runner.template_pool.allocate_slots(len(templates) if has_same_weights else 0)
    if has_same_weights:
        runner.write_templates(lease.slots, templates)
        tracks.template_slots = np.append(BLANK_SLOT, lease.slots)[tracks.template_slots]
    else:
        tracks.template_slots, tracks.embeddings = BLANK_SLOT, 0
    size, pixels = header.frame_size, arrays.get("reference_image")
    return SessionState(
        options=header.options,
        tracks=tracks,
        lease=lease,
        next_id=header.next_id,
        next_key=header.next_key,
        next_frame_id=header.next_frame_id,
        clock=header.clock,
        frame_size=size,
        reference_image=ScaledImage(pixels, size) if size and pixels is not None else None,
        untracked_camera_matrix=arrays.get("untracked_camera_matrix"),
        frozen_time=header.frozen_time,
        history=history,
        detector_timing=header.detector_timing,
    )


def _encode_history(history: History) -> Arrays:
    empty = TrackTable.zeros(0)
    matrices = np.array([frame.camera_matrix for frame in history], np.float32)
    return {
        "history.frame_ids": np.array([frame.frame_id for frame in history], np.int64),
        "history.times": np.array([frame.time for frame in history], np.float64),
        "history.track_counts": np.array([len(frame.keys) for frame in history], np.int64),
        "history.camera_matrices": matrices.reshape(-1, 2, 3),
        "history.keys": np.concatenate([empty.keys, *(frame.keys for frame in history)]),
        "history.boxes": np.concatenate([empty.boxes, *(frame.boxes for frame in history)]),
        **encode_thumbnails(history),
    }


def _decode_history(arrays: Arrays) -> History:
    ends = np.cumsum(arrays["history.track_counts"])
    frames = zip(
        arrays["history.frame_ids"].tolist(),
        arrays["history.times"].tolist(),
        np.split(arrays["history.keys"], ends)[:-1],
        np.split(arrays["history.boxes"], ends)[:-1],
        arrays["history.camera_matrices"],
        decode_thumbnails(arrays, len(ends)),
        [None] * len(ends),
        strict=True,
    )
    return tuple(map(PastFrame._make, frames))
