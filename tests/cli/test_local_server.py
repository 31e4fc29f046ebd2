import pytest

from siamfast_cli.backend import ModelChoice
from siamfast_cli.local_server import run_local_server
from siamfast_client import Client, Unavailable


def test_server_ignores_environment_settings_and_drains_on_exit(monkeypatch):
    monkeypatch.setenv("SIAMFAST_TOKEN", "secret")
    with (
        run_local_server(ModelChoice()) as server,
        Client(server.address) as client,
        client.session(),
    ):
        assert server.scrape_metric("siamfast_sessions") == 1
    assert server.process.returncode == 0


def test_startup_failure_is_raised_with_its_cause(tmp_path):
    model = ModelChoice(str(tmp_path / "absent.safetensors"))
    with pytest.raises(Unavailable, match=r"did not start: .*absent"), run_local_server(model):
        pass
