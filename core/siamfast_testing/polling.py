"""Wait for a condition by polling it."""

import time
from collections.abc import Callable

POLL_INTERVAL_S = 0.01


def wait_until(condition: Callable[[], object], description: str, timeout_s: float = 120) -> None:
    """Call `condition` until it returns a true value.

    Raises:
        TimeoutError: `timeout_s` elapsed first. The message includes `description`.
    """
    deadline = time.monotonic() + timeout_s
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s:g} s for {description}")
        time.sleep(POLL_INTERVAL_S)
