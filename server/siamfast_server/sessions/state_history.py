"""A resumable session's recent states, to which a reconnecting client can rewind."""

from collections import deque
from typing import NamedTuple

from siamfast.v1 import tracker_pb2 as pb
from siamfast_core.wire import MAX_IN_FLIGHT_REQUESTS
from siamfast_model import SessionState
from siamfast_model.tracking.job import SkippedFrame


class SessionProgress(NamedTuple):
    """Everything that a request can change."""

    state: SessionState
    next_frame_id: int
    """Greater than `state.next_frame_id` after live mode has skipped frames."""
    last_targets: pb.Targets | None = None
    skipped_frames: tuple[SkippedFrame, ...] = ()


class _Entry(NamedTuple):
    sequence: int
    progress: SessionProgress


class StateHistory:
    """Consecutive entries can share a state, and `max_state_count` counts it once."""

    def __init__(self, max_state_count: int) -> None:
        self._max_state_count = max_state_count
        self._entries = deque[_Entry]()
        self._state_count = 0

    def append_state(self, sequence: int, progress: SessionProgress) -> None:
        entries = self._entries
        self._state_count += not entries or entries[-1].progress.state is not progress.state
        entries.append(_Entry(sequence, progress))
        while (
            self._state_count > self._max_state_count or len(entries) > 2 * MAX_IN_FLIGHT_REQUESTS
        ):
            self._state_count -= entries.popleft().progress.state is not entries[0].progress.state

    def find_state(self, sequence: int) -> SessionProgress | None:
        return next((entry.progress for entry in self._entries if entry.sequence == sequence), None)

    def reset_to_state(self, sequence: int, progress: SessionProgress) -> None:
        self._entries, self._state_count = deque([_Entry(sequence, progress)]), 1
