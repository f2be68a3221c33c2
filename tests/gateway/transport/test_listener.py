"""Where `duplex serve` agrees to listen, and TLS."""

import asyncio
import socket

import pytest
from typer.testing import CliRunner

import duplex
from duplex import cli
from duplex.audio.files import write_wav
from tests.support import serving, tones
from tests.support.certificates import self_signed


@pytest.fixture
def last_words(monkeypatch):
    """Of a `duplex serve` that cannot open any port, whatever its guard does."""

    def create_server(*_, **__):
        raise OSError("got as far as listening")

    def serve(*options):
        result = CliRunner().invoke(cli.app, ["serve", *serving.SCRIPTED, *options])
        assert result.exit_code == 1
        [line] = result.stderr.splitlines()
        return line

    monkeypatch.setattr(socket, "create_server", create_server)
    monkeypatch.setattr("duplex.cli.serve.configure_logs", lambda _: None)
    monkeypatch.delenv("DUPLEX_API_KEY", raising=False)
    return serve


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1", "localhost.example"])
def test_listening_beyond_loopback_needs_a_key_or_the_flag(last_words, host):
    assert "--allow-unauthenticated" in last_words("--host", host)
    for option in (
        "--allow-unauthenticated",
        "--api-key=k",
        "--set=server.allow_unauthenticated=true",
    ):
        assert "as far as listening" in last_words("--host", host, option)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_loopback_needs_neither(last_words, host):
    assert "as far as listening" in last_words("--host", host)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--tls-key a.key", "needs server.tls_cert"),
        ("--tls-cert absent.pem --tls-key a.key", "server.tls_cert: cannot read"),
        ("--tls-cert a.pem --tls-key absent.key", "server.tls_key: cannot read"),
        ("--tls-cert a.key --tls-key a.pem", "a.key holds no certificate"),
        ("--tls-cert a.pem", "a.pem holds no private key"),
        ("--tls-cert b.pem --tls-key a.key", "a.key is not the key of b.pem"),
        ("--tls-cert b.pem --tls-key b.key", "b.key has a passphrase"),
        ("--tls-cert cut.pem --tls-key a.key", "cannot use cut.pem"),
        ("--tls-cert both.pem", "as far as listening"),
    ],
)
def test_tls_files_are_checked_first(last_words, tmp_path, monkeypatch, options, message):
    cert, key = self_signed(tmp_path, "a")
    self_signed(tmp_path, "b", passphrase="secret")
    (tmp_path / "both.pem").write_text(cert.read_text() + key.read_text())
    (tmp_path / "cut.pem").write_text(cert.read_text()[:200])
    monkeypatch.chdir(tmp_path)
    assert message in last_words(*options.split())


@pytest.mark.slow
async def test_both_clients_call_over_tls_once_they_trust_the_certificate(tmp_path, monkeypatch):
    cert, key = self_signed(tmp_path)
    write_wav(tmp_path / "in.wav", tones.speak("red"), 24000)
    with serving.serving(*serving.SCRIPTED, "--tls-cert", cert, "--tls-key", key) as server:
        url = f"https://{server.address}"
        assert f"{url} or connect to wss://{server.address}/v1/realtime" in server.announcement
        with pytest.raises(duplex.CallError, match="certificate"):
            async with duplex.connect(url):
                pass
        monkeypatch.setenv("SSL_CERT_FILE", str(cert))
        async with duplex.connect(url) as call, asyncio.timeout(30):
            assert isinstance(await anext(call), duplex.events.Opened)
        assert "you said red" in serving.duplex("call", "in.wav", "--url", url, cwd=tmp_path).stdout
