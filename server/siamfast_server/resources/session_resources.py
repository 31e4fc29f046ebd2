"""The reservations that a session holds until it closes."""

from siamfast_core.errors import Overloaded
from siamfast_server.resources.budget import MemoryBudget
from siamfast_server.resources.reservation import Reservation

HIGH_RESOLUTION_FRACTION = 0.5
"""High-resolution history frames are optional, so they are allocated only while session memory is
below this fraction of `max_session_bytes`."""


class SessionResources:
    """Memory is reserved for a session's peak usage, so that a later allocation cannot fail."""

    def __init__(self, budget: MemoryBudget, drop_late: bool) -> None:
        self.high_resolution_count = 0
        """The number of high-resolution history frames that the reservation covers."""
        self._budget, self._drop_late = budget, drop_late
        counters = budget.counters
        self._slot = Reservation(counters.sessions)
        self._history = Reservation(counters.session_bytes)
        self._decoder = Reservation(counters.session_bytes)
        self._targets = Reservation(counters.targets)
        self._claimed_targets = Reservation(counters.claimed_targets)

    def try_reserve_slot(self, max_sessions: int) -> bool:
        return self._slot.try_resize(1, max_sessions)

    def reserve_history(self) -> None:
        """Raise `Overloaded` if there is no memory for the thumbnails of past frames."""
        history_bytes = self._budget.estimate_history_bytes(self._drop_late)
        self._reserve_bytes(self._history, history_bytes, "another session")

    def reserve_decoder(self, decoder_bytes: int) -> None:
        """Grow the reservation to at least `decoder_bytes`, or raise `Overloaded`."""
        if decoder_bytes > self._decoder.amount:
            self._reserve_bytes(self._decoder, decoder_bytes, "the video decoder")

    def set_target_count(self, target_count: int) -> None:
        if target_count != self._targets.amount:
            self._targets.resize(target_count)
            self._claimed_targets.resize(target_count)

    def request_high_resolution_frames(self, frame_count: int) -> None:
        """Reserve `frame_count` high-resolution history frames if they fit, and otherwise none."""
        if frame_count == self.high_resolution_count:
            return
        limit = HIGH_RESOLUTION_FRACTION * self._budget.limits.max_session_bytes
        for candidate_count in (frame_count, 0):
            history_bytes = self._budget.estimate_history_bytes(self._drop_late, candidate_count)
            if self._history.try_resize(history_bytes, limit):
                self.high_resolution_count = candidate_count
                return

    def release(self) -> None:
        for reservation in (
            self._slot,
            self._history,
            self._decoder,
            self._targets,
            self._claimed_targets,
        ):
            reservation.release()

    def _reserve_bytes(self, reservation: Reservation, byte_count: int, purpose: str) -> None:
        if not reservation.try_resize(byte_count, self._budget.limits.max_session_bytes):
            raise Overloaded(f"{purpose} would exceed {self._budget.describe_memory_limit()}")
