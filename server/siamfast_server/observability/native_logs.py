"""Convert the lines that gRPC's C++ core writes to stderr into rate-limited JSON.

The core reports failed TLS handshakes only there, and Python has no hook for its logger. A separate
process reads the lines, so that the last messages of a crash are not lost with the server.
"""

import logging
import os
import re
import signal
import sys

from siamfast_server.observability.logs import RateLimitedLogger, configure_logging

_MODULE = "siamfast_server.observability.native_logs"
_ABSEIL_LINE = re.compile(r"([IWE])\d{4} [\d:.]+ +\d+ (\S+:\d+)\] (.*)")
_LEVELS = {"I": logging.INFO, "W": logging.WARNING, "E": logging.ERROR}
_STDERR = 2


def redirect_native_logs(level: str) -> None:
    """Pipe file descriptor 2 into the converter. Python's own logs bypass it."""
    read_end, write_end = os.pipe()
    command = [sys.executable, "-P", "-m", _MODULE, level]
    stdin_action = (os.POSIX_SPAWN_DUP2, read_end, 0)
    # The converter exits at EOF. A signal to the whole process group must not end it earlier.
    signals = (signal.SIGINT, signal.SIGTERM)
    os.posix_spawn(command[0], command, os.environ, file_actions=[stdin_action], setsigmask=signals)
    sys.stderr = os.fdopen(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace")
    os.dup2(write_end, _STDERR)
    os.close(read_end)
    os.close(write_end)
    configure_logging(level)


def _convert_lines(level: str) -> None:
    configure_logging(level)
    logger = RateLimitedLogger(_MODULE)
    for line in sys.stdin.buffer:
        if not (match := _ABSEIL_LINE.match(line.decode(errors="replace"))):
            sys.stderr.buffer.write(line)
            sys.stderr.buffer.flush()
        elif match[3].startswith("Handshake failed"):
            logger.log(logging.WARNING, "TLS handshake failed", "UNAVAILABLE", match[3])
        else:
            logger.log(_LEVELS[match[1]], "gRPC core message", match[2], match[3])


if __name__ == "__main__":
    _convert_lines(sys.argv[1])
