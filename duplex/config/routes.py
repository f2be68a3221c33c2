"""Routes say which payload goes where. They follow from the edges and the stages' types."""

from collections.abc import Iterable
from itertools import pairwise

from duplex.config.errors import ConfigError, nearest
from duplex.config.kinds import find_kind
from duplex.config.schema import Abilities, Config
from duplex.stage.payloads import SESSION_TAKES, Completeness, Payload

SESSION = "session"

Routes = dict[str, dict[str, str]]
"""For each sender, the receiver of each payload type that it gives, by the type's name."""


def route(config: Config) -> Routes:
    """Check chains such as "session -> llm -> tts -> session". Raise `ConfigError` if unsound."""
    kinds = {name: find_kind(stage.kind) for name, stage in config.stages.items()}
    if any(kind.lead for kind in kinds.values()):
        needed, optional = {"Briefing", "Sound", "Hush"}, {"Audio", "Utterance", "Picture"}
    elif any(kinds[name].hears and each.allows_audio() for name, each in config.stages.items()):
        needed, optional = {"Audio", "Prompt"}, {"Utterance", "Say"}
    else:
        needed, optional = {"Audio", "Utterance", "Prompt"}, {"Say"}
    if config.turns.audio_judge:
        needed.add("Pause")
    if SESSION in kinds:
        raise ConfigError(f'stages.{SESSION}: "{SESSION}" is not a name that a stage can have')
    gives = {SESSION: needed | optional} | {n: _names(k.gives) for n, k in kinds.items()}
    takes = {SESSION: _names(SESSION_TAKES)} | {n: _names(k.takes) for n, k in kinds.items()}
    routes: Routes = {name: {} for name in gives}
    for chain in config.pipeline.edges:
        for sender, receiver in pairwise(_stops(chain, routes)):
            carried = gives[sender] & takes[receiver]
            if not carried:
                able = [name for name in takes if name != sender and gives[sender] & takes[name]]
                raise ConfigError(
                    f'pipeline.edges: "{sender} -> {receiver}" carries nothing: {sender} gives '
                    f"{_listed(gives[sender])} and {receiver} takes {_listed(takes[receiver])}"
                    + (f'; did you mean "{sender} -> {able[0]}"?' if able else "")
                )
            for payload in carried:
                if (other := routes[sender].setdefault(payload, receiver)) != receiver:
                    raise ConfigError(
                        f"pipeline.edges: {sender} sends {payload} to both {other} and {receiver}"
                    )
    reached = {receiver for receivers in routes.values() for receiver in receivers.values()}
    for name in routes:
        if name in kinds and name not in reached:
            raise ConfigError(f"stages.{name}: no edge in pipeline.edges leads to this stage")
        if stranded := (needed if name == SESSION else gives[name]) - routes[name].keys():
            raise ConfigError(f"pipeline.edges: no edge carries {name}'s {_listed(stranded)}")
    return routes


def abilities(config: Config, routes: Routes) -> Abilities:
    kinds = {name: find_kind(stage.kind) for name, stage in config.stages.items()}
    entries = routes[SESSION]
    writer = config.stages[entries["Prompt"]] if "Prompt" in entries else None
    recogniser = config.stages.get(entries.get("Utterance", ""))
    model = entries.get("Picture") or entries.get("Prompt")
    return Abilities(
        lead=kinds[entries["Sound"]].lead if "Sound" in entries else None,
        detects_speech="Audio" in entries,
        transcribes="Utterance" in entries,
        streams="Utterance" in entries and kinds[entries["Utterance"]].streams,
        heard_languages=recogniser.heard_languages() if recogniser else (),
        judges_words="Prompt" in entries and Completeness in kinds[entries["Prompt"]].gives,
        hears=writer is not None and kinds[entries["Prompt"]].hears and writer.allows_audio(),
        sees=model is not None and kinds[model].sees and config.stages[model].allows_pictures(),
        clones=any(
            kinds[name].clones and each.allows_clips() for name, each in config.stages.items()
        ),
        max_reply_tokens=writer.max_reply_tokens() if writer else None,
        voices=config.stages[entries["Say"]].languages_by_voice() if "Say" in entries else {},
    )


def downstream(routes: Routes, stage: str) -> frozenset[str]:
    """The stages that a job may pass through once it has entered `stage`."""
    passed, frontier = set[str](), {stage}
    while frontier := frontier - passed - {SESSION}:
        passed |= frontier
        frontier = {receiver for sender in frontier for receiver in routes[sender].values()}
    return frozenset(passed)


def _stops(chain: str, routes: Routes) -> list[str]:
    stops = [stop.strip() for stop in chain.split("->")]
    if len(stops) < 2:
        raise ConfigError(f'pipeline.edges: "{chain}" is not of the form "a -> b"')
    for stop in stops:
        if stop not in routes:
            raise ConfigError(f'pipeline.edges: no stage is named "{stop}"{nearest(stop, routes)}')
    return stops


def _names(payloads: Iterable[type[Payload]]) -> set[str]:
    return {payload.__name__ for payload in payloads}


def _listed(names: set[str]) -> str:
    return " and ".join(sorted(names))
