"""`duplex serve`."""

from collections.abc import Iterable
from typing import Annotated

import typer
import uvloop

from duplex.cli.terminal import ApiKey, explained
from duplex.client import route_url
from duplex.gateway import server
from duplex.logs import configure_logs
from duplex.pipeline.config_file import load_config, parse_override
from duplex.pipeline.schema import ConfigError


def serve(
    config: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="A bundled config, or a TOML file.")
    ] = "cpu",
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Override a key: stages.llm.threads=2"),
    ] = None,
    host: Annotated[str | None, typer.Option(help="Overrides server.host (127.0.0.1).")] = None,
    port: Annotated[int | None, typer.Option(help="Overrides server.port (8998).")] = None,
    api_key: ApiKey = None,
    allow_unauthenticated: Annotated[
        bool,
        typer.Option("--allow-unauthenticated", help="Serve beyond loopback with no key."),
    ] = False,
    tls_cert: Annotated[
        str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this PEM certificate.")
    ] = None,
    tls_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
    record: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Record every session there, for `duplex replay`."),
    ] = None,
    llm: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A hub name or folder, or a model at --llm-url."),
    ] = None,
    llm_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="An OpenAI-compatible endpoint. Its key, if any, is read from DUPLEX_LLM_API_KEY.",
        ),
    ] = None,
    stt: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="A Whisper on the hub or on disk, or one at --stt-url."),
    ] = None,
    stt_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The same for transcription, with DUPLEX_STT_API_KEY."),
    ] = None,
    tts: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Piper voices on the hub or on disk, or at --tts-url."),
    ] = None,
    tts_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The same for speech, with DUPLEX_TTS_API_KEY."),
    ] = None,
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
        "stages.llm.model": llm,
        "stages.llm.url": llm_url,
        "stages.llm.kind": "openai-chat" if llm_url else None,
        "stages.asr.model": stt,
        "stages.asr.url": stt_url,
        "stages.asr.kind": "openai-transcription" if stt_url else None,
        "stages.tts.model": tts,
        "stages.tts.url": tts_url,
        "stages.tts.kind": "openai-speech" if tts_url else None,
    }
    with explained():
        overrides = dict(map(parse_override, assignments or []))
        given = {key: value for key, value in flags.items() if value is not None}
        _check_stages_exist(config, overrides, given)
        overrides |= given
        if llm_url and "stages.llm.model" not in overrides:
            raise ConfigError("--llm-url needs --llm, the name of a model at that endpoint")
        loaded = load_config(config, overrides)
        configure_logs()
        uvloop.run(server.serve(loaded, _announce))


def _check_stages_exist(config: str, overrides: dict[str, object], flags: Iterable[str]) -> None:
    """These options change a stage of the cascade. They do not add one."""
    if not (named := sorted({key.split(".")[1] for key in flags if key.startswith("stages.")})):
        return
    try:
        loaded = load_config(config, overrides)
    except ConfigError:
        return  # the options may give what it lacks
    for name in named:
        if name not in loaded.stages:
            option = "--stt" if name == "asr" else f"--{name}"
            why = ": its one model listens and speaks by itself" if loaded.abilities.lead else ""
            purpose = f"{option} and {option}-url set stages.{name}"
            raise ConfigError(f'{purpose}, and "{config}" has no such stage{why}')


def _announce(url: str) -> None:
    typer.echo(f"Talk at {url} or connect to {route_url(url, 'realtime')}")
