"""`serve`, `pull` and `check` share the options that choose a config and its models."""

from collections.abc import Iterable, Mapping
from typing import Annotated

import typer

from duplex.cli.terminal import text_option
from duplex.config.errors import ConfigError
from duplex.config.loading import load_config, parse_override
from duplex.config.schema import Config

Source = Annotated[str, typer.Option(metavar="NAME|FILE", help="A bundled config, or a TOML file.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key: stages.llm.threads=2"),
]
_model, _url = text_option("MODEL"), text_option("URL")
_LLM_URL = "An OpenAI-compatible endpoint. Its key, if any, is read from DUPLEX_LLM_API_KEY."
Llm = Annotated[str | None, _model("A hub name or folder, or a model at --llm-url.")]
LlmUrl = Annotated[str | None, _url(_LLM_URL)]
LlmFree = Annotated[
    bool, typer.Option("--llm-free", help="--llm-url costs nothing, so use it ahead of time.")
]
Stt = Annotated[str | None, _model("A Whisper on the hub or on disk, or one at --stt-url.")]
SttUrl = Annotated[str | None, _url("The same for transcription, with DUPLEX_STT_API_KEY.")]
Tts = Annotated[str | None, _model("Piper voices on the hub or on disk, or at --tts-url.")]
TtsUrl = Annotated[str | None, _url("The same for speech, with DUPLEX_TTS_API_KEY.")]


def model_keys(
    llm: Llm,
    llm_url: LlmUrl,
    stt: Stt,
    stt_url: SttUrl,
    tts: Tts,
    tts_url: TtsUrl,
    llm_free: LlmFree = False,
) -> dict[str, object]:
    return {
        "stages.llm.model": llm,
        "stages.llm.url": llm_url,
        "stages.llm.kind": "openai-chat" if llm_url else None,
        "stages.llm.free": llm_free or None,
        "stages.asr.model": stt,
        "stages.asr.url": stt_url,
        "stages.asr.kind": "openai-transcription" if stt_url else None,
        "stages.tts.model": tts,
        "stages.tts.url": tts_url,
        "stages.tts.kind": "openai-speech" if tts_url else None,
    }


def load(source: str, assignments: Assignments, flags: Mapping[str, object]) -> Config:
    """`flags` has the key that each option sets, with None if it was not given."""
    overrides = dict(map(parse_override, assignments or []))
    given = {key: value for key, value in flags.items() if value is not None}
    _check_stages_exist(source, overrides, given)
    overrides |= given
    if given.get("stages.llm.url") and "stages.llm.model" not in overrides:
        raise ConfigError("--llm-url needs --llm, the name of a model at that endpoint")
    try:
        return load_config(source, overrides)
    except ConfigError as error:
        if "stages.llm.free" in given and "stages.llm.free" in str(error):
            raise ConfigError("--llm-free is for an endpoint, so it needs --llm-url") from None
        raise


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
