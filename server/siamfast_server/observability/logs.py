"""Logging to stderr, as one JSON object per line."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from pythonjsonlogger.json import JsonFormatter

RATE_WINDOW_S = 10.0
MAX_LINES_PER_WINDOW = 5
MAX_DETAILS_CHARACTERS = 500


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler(sys.stderr)
    field_names = {"levelname": "level", "name": "logger"}
    handler.setFormatter(
        JsonFormatter([*field_names, "message"], rename_fields=field_names, timestamp=True)
    )
    # Only the server's own loggers follow the level: at debug, libraries may print requests.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("siamfast_server").setLevel(level.upper())
    logging.captureWarnings(True)


@dataclass
class _Window:
    start_time: float
    line_count: int = 0


class RateLimitedLogger:
    """For events that clients cause. Each pair of `message` and `code` has its own limit."""

    def __init__(self, name: str, clock: Callable[[], float] = time.monotonic) -> None:
        self._logger, self._clock = logging.getLogger(name), clock
        self._windows: dict[tuple[str, str], _Window] = {}

    def log(self, level: int, message: str, code: str, details: object, **fields: object) -> None:
        """`message` and `code` must be from a fixed set. `details` may contain client text."""
        now, suppressed_count = self._clock(), 0
        window = self._windows.setdefault((message, code), _Window(now))
        if now - window.start_time >= RATE_WINDOW_S:
            suppressed_count = max(window.line_count - MAX_LINES_PER_WINDOW, 0)
            window.start_time, window.line_count = now, 0
        window.line_count += 1
        if window.line_count <= MAX_LINES_PER_WINDOW:
            details_text = str(details)[:MAX_DETAILS_CHARACTERS]
            fields |= {"code": code, "details": details_text, "suppressed": suppressed_count}
            self._logger.log(level, message, extra=fields)
