"""`siamfast serve` as a process."""

import argparse
import os
import subprocess
import sys
from dataclasses import fields

import pytest

from siamfast_cli.commands import serve
from siamfast_cli.main import main
from siamfast_client import Client, InvalidInput, Unavailable
from siamfast_server.config import ServerConfig, get_flag_name
from siamfast_server.config_loader import load_config
from siamfast_testing.server_process import ServerProcess
from tests.server.harness import BOXES, IMAGE, SCENE, SMALL_IMAGE

WITHOUT_SERVER_PACKAGES = """
import sys
from siamfast_cli.main import EXTRA_BY_MODULE, main
sys.modules.update(dict.fromkeys(EXTRA_BY_MODULE))
sys.exit(main())
"""
HUNG_SERVER = """
import sys, threading
from siamfast_cli.main import main
from siamfast_model import Engine
Engine.warm_up = lambda self, target_count: None
Engine.step = lambda self, jobs: threading.Event().wait()
sys.exit(main(["serve", *sys.argv[1:]]))
"""


def parse_flags(*flags):
    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    return load_config(vars(parser.parse_args(flags)))


def test_flags_override_environment_variables(monkeypatch):
    for name, value in {"MAX_TARGETS": "7", "MAX_SESSIONS": "8", "INSECURE": "false"}.items():
        monkeypatch.setenv(f"SIAMFAST_{name}", value)
    config = parse_flags("--max-sessions", "9")
    assert (config.max_targets, config.max_sessions, config.insecure) == (7, 9, False)
    assert (config.listen, parse_flags("--insecure").insecure) == ("127.0.0.1:50051", True)


def test_help_shows_no_token(monkeypatch, capsys):
    monkeypatch.setenv("SIAMFAST_TOKEN", "hunter2")
    with pytest.raises(SystemExit):
        parse_flags("--help")
    assert "hunter2" not in capsys.readouterr().out


def test_empty_variable_is_ignored_and_invalid_variable_is_named(monkeypatch):
    monkeypatch.setenv("SIAMFAST_MAX_TARGETS", "")
    assert parse_flags() == ServerConfig()
    monkeypatch.setenv("SIAMFAST_MAX_TARGETS", "many")
    with pytest.raises(InvalidInput, match=r"SIAMFAST_MAX_TARGETS: .*'many'"):
        parse_flags()
    assert parse_flags("--max-targets", "7").max_targets == 7


def test_token_is_not_parsed_as_json_or_shown_in_repr(monkeypatch):
    monkeypatch.setenv("SIAMFAST_TOKEN", "1234e5678")
    assert parse_flags().token == "1234e5678"
    assert "1234e5678" not in repr(parse_flags())


def test_help_lists_every_flag_without_the_server_packages():
    command = [sys.executable, "-c", WITHOUT_SERVER_PACKAGES, "serve"]
    help_text = subprocess.check_output([*command, "--help"], text=True)
    flags = {get_flag_name(setting.name) for setting in fields(ServerConfig)}
    assert flags <= set(help_text.split())
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, "pip install" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--listen", "50051"], "host:port"),
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--max-targets", "0"], "--max-targets must be above 0"),
        (["--max-targets", "many"], "--max-targets: Input should be a valid integer"),
        (["--idle-timeout-s", "nan"], "--idle-timeout-s must be above 0"),
        (["--device", "cuda:63"], "cannot use device"),
        (["--weights", "absent.safetensors"], "absent.safetensors"),
        (["--weights", __file__], "test_command.py"),
    ],
)
def test_start_up_error_names_its_cause(flags, expected, capsys, monkeypatch):
    monkeypatch.setattr("siamfast_server.process.configure_logging", lambda level: None)
    assert main(["serve", "--listen", "127.0.0.1:0", "--metrics-listen", "off", *flags]) == 2
    assert expected in capsys.readouterr().err


def test_session_resumes_after_sigterm_and_sigkill_and_log_has_no_secrets():
    environment = {**os.environ, "SIAMFAST_TOKEN": "hunter2", "SIAMFAST_LOG_LEVEL": "debug"}
    with (
        ServerProcess(environment=environment) as replica,
        Client(replica.address, token="hunter2") as client,
        client.session() as session,
    ):
        session.init_targets(IMAGE, BOXES, ids=[0, 2**40])
        session.track(IMAGE)
        with pytest.raises(InvalidInput):
            session.track(b"private pixels")
        replica.process.terminate()
        assert replica.process.wait(60) == 0
        assert len(replica.read_events()) == len(replica.read_log().splitlines())
        assert replica.read_events()[-1]["message"] == "stopped"
        assert "hunter2" not in replica.read_log() and "private" not in replica.read_log()

        for frame in (1, 2):
            replica.start()
            result = session.track(SCENE.render_frame(frame))
            assert (result.frame_id, result.ids.tolist()) == (frame, [0, 2**40])
            replica.kill()


def test_a_hung_device_ends_the_process():
    with ServerProcess(["--step-timeout-s", "0.1"], [sys.executable, "-c", HUNG_SERVER]) as replica:
        with Client(replica.address) as client, pytest.raises(Unavailable):
            client.session().track(SMALL_IMAGE)
        assert replica.process.wait(60) == 1
        assert "--step-timeout-s" in replica.read_events()[-1]["reason"]
