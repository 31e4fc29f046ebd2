"""An owner's part of a shared counter. Counters change only through reservations."""

from siamfast_server.resources.counters import SharedCounter


class Reservation:
    """Has one owner, which calls `release` when it ends: a request, a session or a batch."""

    __slots__ = ("_counter", "amount")

    def __init__(self, counter: SharedCounter) -> None:
        self._counter = counter
        self.amount = 0

    def try_resize(self, amount: int, limit: float) -> bool:
        """Set the amount, unless an increase would make the counter's total exceed `limit`."""
        is_acquired = self._counter.try_acquire(amount - self.amount, limit)
        if is_acquired:
            self.amount = amount
        return is_acquired

    def resize(self, amount: int) -> None:
        """Set the amount, regardless of any limit."""
        self._counter.add(amount - self.amount)
        self.amount = amount

    def release(self) -> None:
        """Set the amount to 0. A second call has no effect."""
        self.resize(0)
