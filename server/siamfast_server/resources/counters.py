"""Counters that limits apply to. Workers share them, so a limit holds for the whole server."""

import mmap

_COUNTER_COUNT = 5


class SharedCounter:
    """A sum over one cell per process. Each process writes only its cell, so no lock is needed."""

    def __init__(self, cells: memoryview, process_index: int) -> None:
        self._cells, self._process_index = cells, process_index

    @property
    def total(self) -> int:
        return sum(self._cells)

    def add(self, amount: int) -> None:
        self._cells[self._process_index] += amount

    def try_acquire(self, amount: int, limit: float) -> bool:
        """Add `amount` unless the total would exceed `limit`. A decrease always succeeds.

        The addition precedes the check, so that two processes cannot acquire the same capacity.
        """
        self.add(amount)
        if exceeds_limit := amount > 0 and self.total > limit:
            self.add(-amount)
        return not exceeds_limit


class SharedCounters:
    """`claimed_targets` is `targets` plus the targets that running steps could start."""

    BYTES_PER_PROCESS = _COUNTER_COUNT * 8

    def __init__(self, memory: mmap.mmap | bytearray | None = None, process_index: int = 0) -> None:
        self._cells = cells = memoryview(memory or bytearray(self.BYTES_PER_PROCESS)).cast("q")
        self.sessions, self.session_bytes, self.queued_bytes, self.targets, self.claimed_targets = (
            SharedCounter(cells[offset::_COUNTER_COUNT], process_index)
            for offset in range(_COUNTER_COUNT)
        )

    def reset_process(self, process_index: int) -> None:
        """Zero the cells of a process that has exited."""
        for offset in range(_COUNTER_COUNT):
            self._cells[process_index * _COUNTER_COUNT + offset] = 0
