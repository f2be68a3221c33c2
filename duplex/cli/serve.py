"""`duplex serve` loads a config and runs the server."""

from typing import Annotated

import typer
import uvloop

from duplex.cli import config_options as options
from duplex.cli.terminal import ApiKey, explained, file_option
from duplex.client.call import route_url
from duplex.gateway import server
from duplex.logs import configure_logs


def serve(
    config: options.Source = "cpu",
    assignments: options.Assignments = None,
    host: Annotated[str | None, typer.Option(help="Overrides server.host (127.0.0.1).")] = None,
    port: Annotated[int | None, typer.Option(help="Overrides server.port (8998).")] = None,
    api_key: ApiKey = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback with no key.")
    ] = False,
    tls_cert: Annotated[str | None, file_option("Serve HTTPS with this PEM certificate.")] = None,
    tls_key: Annotated[str | None, file_option("The certificate's private key.")] = None,
    record: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Record every session there, for `duplex replay`."),
    ] = None,
    log_level: Annotated[
        str | None,
        typer.Option(metavar="LEVEL", help="debug, info (the default), warning or error."),
    ] = None,
    llm: options.Llm = None,
    llm_url: options.LlmUrl = None,
    llm_free: options.LlmFree = False,
    stt: options.Stt = None,
    stt_url: options.SttUrl = None,
    tts: options.Tts = None,
    tts_url: options.TtsUrl = None,
) -> None:
    """Serve conversations until Ctrl-C."""
    flags = {
        "server.host": host,
        "server.port": port,
        "server.api_key": api_key,
        "server.allow_unauthenticated": allow_unauthenticated or None,
        "server.tls_cert": tls_cert,
        "server.tls_key": tls_key,
        "server.record": record,
        "server.log_level": log_level and log_level.lower(),
        **options.model_keys(llm, llm_url, stt, stt_url, tts, tts_url, llm_free),
    }
    with explained():
        loaded = options.load(config, assignments, flags)
        configure_logs(loaded.server.log_level)
        uvloop.run(server.serve(loaded, _announce))


def _announce(url: str) -> None:
    typer.echo(f"Talk at {url} or connect to {route_url(url, 'realtime')}")
