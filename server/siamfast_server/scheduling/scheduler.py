"""Select the sessions of the next batch, by weighted fair queuing on the model's cost.

Sessions are ordered by virtual finish time. A step starts whenever the engine is free, so a single
stream has no batching delay, and batch sizes grow with the load.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple


class _QueueEntry(NamedTuple):
    """Times are virtual: they are measured in cost served per session."""

    start_time: float
    finish_time: float
    pixel_count: int
    region_count: int


class Scheduler[Key: Hashable]:
    """A queue of sessions that have a request ready for the engine.

    Args:
        max_pixels: The limit on the frame pixels of a batch of several sessions.
        max_regions: The limit on the search regions of a batch of several sessions.
        compute_cost: Maps a step's region count and pixel count to the model's cost.
    """

    def __init__(
        self, max_pixels: int, max_regions: int, compute_cost: Callable[[int, int], float]
    ) -> None:
        self._compute_cost = compute_cost
        self._max_pixels = max_pixels
        self._max_regions = max_regions
        self._entries: dict[Key, _QueueEntry] = {}
        self._last_finish_times: dict[Key, float] = {}
        self._virtual_time = 0.0

    def enqueue_session(self, session: Key, pixel_count: int, region_count: int) -> None:
        """A session that is already queued keeps its start time, and gets the new cost."""
        if entry := self._entries.get(session):
            start_time = entry.start_time
        else:
            start_time = max(self._virtual_time, self._last_finish_times.get(session, 0))
        finish_time = start_time + 1 + self._compute_cost(region_count, pixel_count)
        self._entries[session] = _QueueEntry(start_time, finish_time, pixel_count, region_count)

    def dequeue_session(self, session: Key) -> None:
        self._entries.pop(session, None)

    def remove_session(self, session: Key) -> None:
        """Discard all state of a closed session."""
        self.dequeue_session(session)
        self._last_finish_times.pop(session, None)

    def pop_batch(self) -> list[Key]:
        """Dequeue the longest prefix that is within the limits, and at least one session."""
        batch: list[Key] = []
        pixel_count = region_count = 0
        for session, entry in sorted(self._entries.items(), key=lambda item: item[1].finish_time):
            pixel_count += entry.pixel_count
            region_count += entry.region_count
            if batch and (pixel_count > self._max_pixels or region_count > self._max_regions):
                break
            batch.append(session)
            self._virtual_time = max(self._virtual_time, entry.start_time)
            self._last_finish_times[session] = entry.finish_time
            del self._entries[session]
        return batch
