"""What works when only the SDK is installed."""

import subprocess
import sys

import pytest

from siamfast_cli.main import COMMANDS, INSTALL_COMMANDS

BLOCK_OPTIONAL_MODULES = f"""
import sys

class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        if name in {sorted(INSTALL_COMMANDS)}:
            raise ModuleNotFoundError(f"No module named {{name!r}}", name=name)

sys.meta_path.insert(0, ImportBlocker())
"""


def run_without_extras(code):
    command = [sys.executable, "-c", BLOCK_OPTIONAL_MODULES + code]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def run_command_without_extras(*arguments):
    return run_without_extras(
        f"from siamfast_cli.main import main; sys.exit(main({list(arguments)}))"
    )


def test_sdk_imports():
    process = run_without_extras("from siamfast_client import AsyncClient, Client")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_help_succeeds(command):
    process = run_command_without_extras(command, "--help")
    assert (process.returncode, process.stderr) == (0, "")
    assert process.stdout.startswith(f"usage: siamfast {command}")
    assert {"serve": "--max-targets", "train": "--recipe"}.get(command, "") in process.stdout


@pytest.mark.parametrize(
    "arguments", [["serve", "--listen", "127.0.0.1:0"], ["eval", "."], ["demo", "--max-frames=1"]]
)
def test_missing_module_error_names_the_extra(arguments):
    process = run_command_without_extras(*arguments)
    assert process.returncode == 2
    [message] = process.stderr.splitlines()
    assert 'pip install ".[cpu]"' in message
