"""A loopback server for the commands and benchmarks that need one."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from siamfast_cli.backend import ModelChoice
from siamfast_testing.server_process import ServerProcess


@contextmanager
def run_local_server(
    model: ModelChoice, module: str = "siamfast_cli", flags: Sequence[str] = ()
) -> Iterator[ServerProcess]:
    """Run `python -m MODULE serve`, without the SIAMFAST_* variables, and drain it on exit."""
    command = sys.executable, "-m", module, "serve"
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith("SIAMFAST_")
    }
    flags = [*model.to_flags(), *flags]
    # Ctrl-C must reach only the client, which needs the server to finish its outputs.
    with ServerProcess(flags, command, environment, new_process_group=True) as server:
        try:
            yield server
        finally:
            server.stop()
