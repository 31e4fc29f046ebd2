import pytest

from siamfast_cli.backend import ModelChoice
from siamfast_cli.local_server import run_local_server
from siamfast_cli.main import main
from siamfast_testing.scenes import Scene
from tests.cli.helpers import (
    format_box_flags,
)


@pytest.fixture
def run_cli(capsys):
    """A function that runs `siamfast`, checks its exit code and returns the captured output."""

    def run_command(*arguments, exit_code=0):
        try:
            actual_exit_code = main([str(argument) for argument in arguments])
        except SystemExit as error:
            actual_exit_code = error.code
        captured = capsys.readouterr()
        assert actual_exit_code == exit_code, captured.err
        return captured

    return run_command


@pytest.fixture(scope="session")
def server_address():
    with run_local_server(ModelChoice()) as server:
        yield server.address


@pytest.fixture
def scene():
    return Scene(320, 192, 2, object_size=40, seed=3)


@pytest.fixture
def sequence(scene, write_sequence):
    return write_sequence(scene, 12)


@pytest.fixture
def box_flags(scene):
    return format_box_flags(scene.get_boxes(0))
