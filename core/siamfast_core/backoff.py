"""Delays between reconnection attempts."""


class ExponentialBackoff:
    """A delay that starts at `initial_delay_s` and doubles up to `max_delay_s`."""

    def __init__(self, initial_delay_s: float, max_delay_s: float) -> None:
        self._initial_delay_s = self._delay_s = initial_delay_s
        self._max_delay_s = max_delay_s

    def get_next_delay(self) -> float:
        """Return the delay before the next attempt, in seconds, and double it."""
        delay_s, self._delay_s = self._delay_s, min(2 * self._delay_s, self._max_delay_s)
        return delay_s

    def reset(self) -> None:
        self._delay_s = self._initial_delay_s
