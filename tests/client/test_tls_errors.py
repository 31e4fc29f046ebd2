"""A connection that fails because of TLS gives an error that names TLS."""

import socket

import pytest
import trustme

from siamfast_client import Client, Tls, Unavailable


@pytest.fixture(autouse=True)
def disable_connect_retries(monkeypatch):
    monkeypatch.setattr("siamfast_client.transport.resumable_stream._CONNECT_TIMEOUT_S", 0)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
@pytest.mark.parametrize(
    ("server_mode", "client_mode", "expected"),
    [
        ("tls", "plaintext", "requires TLS"),
        ("tls", "public", "TLS handshake .* certificate verify failed"),
        ("plaintext", "trusting", "TLS handshake .* may not use TLS"),
        ("mutual", "trusting", "TLS handshake .* client certificate"),
    ],
)
def test_failed_handshake_names_tls(serve, tmp_path, host, server_mode, client_mode, expected):
    authority, (ca, pem) = trustme.CA(), (str(tmp_path / name) for name in ("ca.pem", "own.pem"))
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1", "localhost").private_key_and_cert_chain_pem.write_to_path(pem)
    settings = {} if server_mode == "plaintext" else {"tls_cert": pem, "tls_key": pem}
    server = serve(**settings, **({"tls_client_ca": ca} if server_mode == "mutual" else {}))
    tls = {"plaintext": None, "public": True, "trusting": Tls(ca)}[client_mode]
    with Client(server.address.replace("127.0.0.1", host), tls=tls) as client:
        for connect in (client.session, client.server_info):
            with pytest.raises(Unavailable, match=expected):
                connect()


def test_closed_port_error_does_not_mention_tls():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_port.getsockname()[1]}"
        with Client(address, tls=True) as client, pytest.raises(Unavailable) as exception_info:
            client.session()
    assert "TLS" not in str(exception_info.value)
