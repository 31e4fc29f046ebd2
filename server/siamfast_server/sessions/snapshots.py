"""When a resumable session's client gets a snapshot, and what the snapshot contains."""

from dataclasses import replace

from siamfast_core.options import MAX_DETECTION_AGE_FRAMES
from siamfast_core.wire import FRAMING_BYTES
from siamfast_model import Engine, SessionState

SNAPSHOT_INTERVAL_REQUESTS = 50
SNAPSHOT_INTERVAL_BYTES = 32 * 2**20
"""Bounds the requests that the client retains for a replay."""
FIRST_DETECTIONS_TIMEOUT_FRAMES = 2 * MAX_DETECTION_AGE_FRAMES
"""Up to this age, a session without detections is assumed to wait for a slow detector."""


def expects_late_detections(state: SessionState) -> bool:
    """A periodic snapshot has thumbnails only in this case, since each costs a JPEG encoding."""
    is_new = state.detector_timing is None and state.clock.now <= FIRST_DETECTIONS_TIMEOUT_FRAMES
    return bool(state.high_resolution_frame_count or is_new)


def create_snapshot(
    engine: Engine, state: SessionState, max_message_bytes: int, include_thumbnails: bool = True
) -> bytes:
    """Serialize `state`, without thumbnails if the client could not send it back with them."""
    if include_thumbnails:
        snapshot = engine.create_snapshot(state)
        if len(snapshot) + FRAMING_BYTES <= max_message_bytes:
            return snapshot
    history = tuple(frame._replace(thumbnail=None) for frame in state.history)
    return engine.create_snapshot(replace(state, history=history))


class SnapshotSchedule:
    """Counts the requests and bytes since the last periodic snapshot."""

    def __init__(self) -> None:
        self._request_count = self._byte_count = 0
        self._is_forced = False

    @property
    def is_due(self) -> bool:
        return (
            self._is_forced
            or self._request_count >= SNAPSHOT_INTERVAL_REQUESTS
            or self._byte_count >= SNAPSHOT_INTERVAL_BYTES
        )

    def record_request(self, message_bytes: int) -> None:
        self._request_count += 1
        self._byte_count += message_bytes

    def force_snapshot(self) -> None:
        self._is_forced = True

    def reset_interval(self) -> None:
        self._request_count = self._byte_count = 0
        self._is_forced = False
