"""Run `siamfast serve` in a child process."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from siamfast_core.errors import Unavailable
from siamfast_testing.metrics import scrape_metric
from siamfast_testing.polling import wait_until

SERVE_COMMAND = (sys.executable, "-m", "siamfast_cli", "serve")
START_TIMEOUT_S = 300
STOP_TIMEOUT_S = 20


class ServerProcess:
    """A server that can be signaled, restarted and scraped. A `with` block starts and kills it.

    Args:
        flags: Arguments appended to `command`.
        command: The program and subcommand to run.
        environment: The child's environment variables. None inherits this process's.
        address: The gRPC listen address. With port 0, the first start selects a free port, and
            later starts reuse it.
        new_process_group: Whether to isolate the server from the terminal's Ctrl-C.
    """

    def __init__(
        self,
        flags: Iterable[str] = (),
        command: Sequence[str] = SERVE_COMMAND,
        environment: Mapping[str, str] | None = None,
        address: str = "127.0.0.1:0",
        new_process_group: bool = False,
    ) -> None:
        self.address, self.metrics_address = address, "127.0.0.1:0"
        self._command = [*command, *flags]
        self._environment = environment
        self._process_group = 0 if new_process_group else None
        self._log_file = tempfile.NamedTemporaryFile(suffix=".log")  # noqa: SIM115

    def start(self) -> None:
        """Start the process with an empty log, and wait until it is serving.

        Raises:
            Unavailable: The process exited, or was not serving after `START_TIMEOUT_S`.
        """
        self._log_file.seek(0)
        self._log_file.truncate()
        self.process = subprocess.Popen(
            [*self._command, "--listen", self.address, "--metrics-listen", self.metrics_address],
            stdout=self._log_file,
            stderr=self._log_file,
            env=self._environment,
            process_group=self._process_group,
        )
        try:
            wait_until(self._poll_startup, "the server to start", START_TIMEOUT_S)
        except BaseException as error:
            self.kill()
            if isinstance(error, TimeoutError):
                raise Unavailable(str(error)) from None
            raise

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL after `STOP_TIMEOUT_S`."""
        self.process.terminate()
        try:
            self.process.wait(STOP_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def read_log(self) -> str:
        return Path(self._log_file.name).read_text(encoding="utf-8", errors="replace")

    def read_events(self) -> list[dict[str, Any]]:
        """Return the log's complete JSON lines."""
        lines = self.read_log().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def scrape_metric(self, name: str, **labels: str) -> float:
        return scrape_metric(self.metrics_address, name, **labels)

    def _poll_startup(self) -> bool:
        """Return whether the server has logged its bound addresses, and store them."""
        if self.process.poll() is not None:
            log = self.read_log()
            reason = log.strip().rpartition("\n")[2].removeprefix("siamfast: error: ")
            error = Unavailable(f"the server did not start: {reason}")
            error.add_note(log)
            raise error
        for event in self.read_events():
            if "listen" in event:
                self.address, self.metrics_address = event["listen"], event["metrics_listen"]
                return True
        return False

    def __enter__(self) -> Self:
        try:
            self.start()
        except BaseException:
            self._log_file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        self._log_file.close()
