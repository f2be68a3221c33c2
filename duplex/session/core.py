"""The core runs a conversation as a pure function: `(input, now) -> effects`.

There is no I/O, clock or randomness here or in any part that this imports, so the same inputs at
the same times always give the same effects.
"""

import math
from collections.abc import Callable
from functools import partial

import msgspec

from duplex.audio.formats import AudioFormat
from duplex.config.errors import ConfigError, convert
from duplex.config.schema import Config, Settings, check_languages, check_tools
from duplex.pipeline.chunks import End, Failed
from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.context import Context
from duplex.session.effects import Effect, HangUp, Wake
from duplex.session.events import Command, RefusedError
from duplex.session.extraction import Extraction
from duplex.session.fit_check import FitCheck
from duplex.session.history.conversation import Item
from duplex.session.history.limits import check_clip
from duplex.session.history.prompting import fixed_size
from duplex.session.history.window import size_of
from duplex.session.model_led.floor import ModelFloor
from duplex.session.steady import Steady
from duplex.session.turns.dialogue import Dialogue
from duplex.session.turns.floor import ServerFloor
from duplex.stage.payloads import LISTEN_RATE_HZ, Activity, Payload, Voice

_MIN_CHECKED_BYTES = 1000
"""Instructions, tools and system items that come to less than this fit any model."""


class Past(msgspec.Struct, frozen=True):
    """A `Past` says how far a call had come in a session that was lost."""

    items: tuple[events.ItemView, ...]
    turn: int
    epoch: int


class Open(msgspec.Struct, frozen=True):
    """`Open` is a session's first input."""

    settings: Settings | None = None
    client_can_pause: bool = False
    continuous: bool = False
    """The protocol has no turns. Its settings are final, and it is also sent `Ambience`."""
    past: Past | None = None
    cancels_on_speech: bool | None = None
    """The client itself cancels or truncates any reply when it is told that the caller speaks.

    By default a client is taken to do so if it cannot pause, since nothing else stops its player.
    """
    agent: Assignment | None = None
    has_backlog: bool = False
    """What the caller sent while the stages woke comes first, and a `Link` marks its end."""


class Close(msgspec.Struct, frozen=True):
    """The call is over, for this reason. Only ticks and the output of jobs may follow."""

    reason: str


class Link(msgspec.Struct, frozen=True):
    """The client's connection has dropped, or is back."""

    up: bool


class Tick(msgspec.Struct, frozen=True):
    """The time of the last `Wake` has come."""


class JobOutput(msgspec.Struct, frozen=True):
    """A stage has given a payload for a job, or has ended it."""

    job: int
    outcome: Payload | End | Failed


Input = Open | Close | Link | Tick | JobOutput | Command
_ROUTINE = {events.AppendAudio, Activity, Tick, events.Played}


def changed_settings(
    settings: Settings, changes: dict[str, object], heard_languages: tuple[str, ...] = ()
) -> Settings:
    """Raises `RefusedError`, which names the setting at fault."""
    try:
        given = convert(changes, Settings)  # only what changes, since the tools may be large
        check_tools(given.tools)
        check_languages(given, heard_languages)
    except (ConfigError, ValueError) as error:
        raise RefusedError("invalid_value", str(error)) from None
    return msgspec.structs.replace(settings, **{name: getattr(given, name) for name in changes})


def _is_streamed(command: Command) -> bool:
    """Whether it is of a kind that clients send all the time, and so may overtake a frame."""
    is_frame = isinstance(command, events.AddItem) and command.is_frame
    return is_frame or type(command) in _ROUTINE


class Core:
    """The `Core` passes each input to the part that it is for, and then advances them all."""

    def __init__(self, session_id: str, config: Config) -> None:
        self._context = context = Context(session_id, config)
        self._dialogue = Dialogue(context)
        self._turns = turns = ServerFloor(context, self._dialogue)  # with no detector, it is idle
        lead, detected = config.abilities.lead, turns if config.abilities.detects_speech else None
        self._floor = ModelFloor(context, self._dialogue, lead, detected) if lead else turns
        self._steady = Steady(context, turns, self._dialogue)
        self._wake_at = math.inf
        self._check: FitCheck | None = None
        self._extraction: Extraction | None = None
        self.detected_format: AudioFormat | None = None
        """The input's format, while a detector decides the turns."""

    @property
    def is_checking(self) -> bool:
        """A change waits for the language model's word. Another command would cut that short."""
        return self._check is not None

    @property
    def is_finished(self) -> bool:
        """The call is over. An agent's first waits for its last words, tools and report fields."""
        context = self._context
        if self._extraction:
            return self._extraction.done
        return context.is_closed and (context.agent is None or self._dialogue.is_settled)

    @property
    def is_routine(self) -> bool:
        """The session is steady, and the caller is either silent or in the middle of speaking."""
        return self._steady.holds and not self._turns.is_pausing

    @property
    def may_end_turn(self) -> bool:
        """The detector's next answer may end the caller's turn."""
        return self._turns.may_end_turn

    @property
    def is_between_turns(self) -> bool:
        """The detector is listening, and has heard nothing that may still become a turn."""
        return self._floor is self._turns and self._turns.is_between_turns

    @property
    def missing_bytes(self) -> int:
        """Less of the caller's audio than this can decide nothing, so it may as well wait."""
        if self._floor is not self._turns:
            return 0
        given = self._context.settings.input_format
        samples = self._turns.missing_samples - 1  # a resampler may give one early
        return samples * given.rate_hz // LISTEN_RATE_HZ * given.sample_bytes

    def snapshot(self) -> tuple[Settings, list[events.ItemView]]:
        """Return the settings and the history, as far as the events so far have told them."""
        return self._context.settings, self._dialogue.conversation.told_items()

    def handle(self, given: Input, now: float) -> list[Effect]:
        context = self._context
        context.now = now
        kind: type = type(given)
        match given:
            case JobOutput():
                kind = type(given.outcome)
                if handle := context.jobs.get(given.job):
                    handle.take(given.outcome)
            case Tick():
                self._wake_at = math.inf
                self._fail_stalled_jobs()
            case Command() if not context.is_closed:
                if self._check and kind is not events.Played:
                    self._settle()
                if not _is_streamed(given):
                    self._dialogue.release_frames()
                try:
                    self._obey(given)
                except RefusedError as refusal:
                    self._refuse(given, refusal)
            case Link(up):
                context.link_up = up
            case Open():
                self._open(given)
            case Close():
                self._close()
        if context.is_closed:
            self._wind_up()
            self._ask_to_wake(math.inf)
        else:
            self._ask_to_wake(self._advance(kind))
        effects, context.effects = context.effects, []
        return effects

    def _advance(self, kind: type) -> float:
        """Do whatever an input of this kind has made possible, and return when to wake."""
        steady, is_routine = self._steady, kind in _ROUTINE
        if not (is_routine and steady.holds):
            if self._check:
                self._check = self._check.narrowed()
                if self._check.is_decided(self._context):
                    self._settle()
            self._floor.advance()
        elif (wake_at := steady.advance(kind)) is not None:
            return wake_at
        self._dialogue.advance(
            floor_is_free=self._turns.is_free,
            floor_is_taken=self._turns.is_taken,
            contested=self._turns.is_contested,
        )
        if not self._dialogue.responder.speculator.speculation:
            self._dialogue.release_frames()
        steady.holds = False
        if is_routine and self._floor is self._turns and not self._check:
            steady.review()
        checked_at = self._check.gives_up_at if self._check else math.inf
        return min(self._floor.wake_at, self._dialogue.wake_at, checked_at)

    def _close(self) -> None:
        self._context.is_closed, self._check = True, None
        self._dialogue.responder.cancel_all("call_ended")
        self._dialogue.pictures.tell_of_replaced()
        if self._context.agent:
            self._floor.close()
            self._dialogue.responder.speculator.stop()
        self._turns.abandon()

    def _wind_up(self) -> None:
        dialogue, agent = self._dialogue, self._context.agent
        dialogue.gather()
        if agent and agent.report_schema and dialogue.is_settled and not self._extraction:
            items = dialogue.conversation.for_model(dialogue.conversation.items)
            self._extraction = Extraction(self._context, agent, items)

    def _open(self, given: Open) -> None:
        context = self._context
        context.client_can_pause, context.continuous = given.client_can_pause, given.continuous
        cancels = given.cancels_on_speech
        self._dialogue.reflex.is_expected = (
            not given.client_can_pause if cancels is None else cancels
        )
        context.agent = given.agent
        if given.has_backlog:
            context.has_backlog, context.link_up = True, False
        settings = given.settings or context.settings

        def refuse(refusal: RefusedError) -> None:
            context.emit(refusal.event())
            context.effects.append(HangUp(refusal.code))

        self._if_it_fits(settings, None, partial(self._begin, settings, given.past), refuse)

    def _begin(self, settings: Settings, past: Past | None) -> None:
        context, agent = self._context, self._context.agent
        self._set(settings)
        if past:
            context.count_on_from(past.turn, past.epoch)
            context.settings = msgspec.structs.replace(context.settings, greeting="")
        able = context.config.abilities
        abilities = context.model_leads, able.clones, able.transcribes
        chosen = agent.name if agent else None, context.is_locked, able.sees
        context.emit(events.Opened(context.session_id, context.settings, *abilities, *chosen))
        self._dialogue.greeting.open()
        if past:
            context.emit(self._dialogue.conversation.restore(past.items))
            self._dialogue.responder.tools.restore()
            context.begin_epoch()  # the client may still hold audio of the lost session, or a pause
        if agent and not context.model_leads:  # so that it is read during the greeting
            self._dialogue.responder.speculator.prefill(context.settings)

    def _set(self, settings: Settings) -> None:
        context, agent = self._context, self._context.agent
        voices = context.config.voice_names()
        context.settings = agent.with_voice(settings, voices) if agent and voices else settings
        is_detecting = self._floor is self._turns and settings.turn_detection != "manual"
        self.detected_format = settings.input_format if is_detecting else None

    def _obey(self, command: Command) -> None:
        dialogue, responder = self._dialogue, self._dialogue.responder
        match command:
            case events.AppendAudio():
                dialogue.greeting.note_audio()
                self._floor.append(command.audio)
            case events.Played():
                responder.acknowledge(command)
            case events.Commit():
                self._floor.commit()
            case events.ClearInput():
                self._floor.clear()
            case events.Configure(changes):
                heard = self._context.config.abilities.heard_languages
                settings = changed_settings(self._context.settings, changes, heard)
                configure = partial(self._configure, settings, new_voice="voice" in changes)
                self._if_it_fits(settings, None, configure, partial(self._refuse, command))
            case events.AddItem(is_frame=True):
                dialogue.add_frame(command)
            case events.AddItem(role="system"):
                item = Item("", "system", False, command.text)
                add = partial(self._attempt, command, partial(dialogue.add_item, command))
                self._if_it_fits(self._context.settings, item, add, partial(self._refuse, command))
            case events.CloneVoice(clip, transcript):
                check_clip(clip, can_clone=self._context.config.abilities.clones)
                self._context.clone = Voice(clip=clip, transcript=transcript)
            case events.AddItem():
                dialogue.add_item(command)
            case events.RetrieveItem(item_id):
                dialogue.retrieve(item_id)
            case events.DeleteItem(item_id):
                dialogue.delete(item_id)
            case events.Truncate(item_id, played_ms):
                dialogue.truncate(item_id, played_ms)
            case events.Respond():
                dialogue.respond(command)
            case events.CancelResponse(response_id):
                dialogue.cancel(response_id)
            case events.ClearOutput():
                responder.clear_output()

    def _configure(self, settings: Settings, *, new_voice: bool) -> None:
        self._set(settings)
        if new_voice:
            self._context.clone = Voice()
        self._context.emit(events.Configured(self._context.settings))

    def _attempt(self, command: Command, action: Callable[[], None]) -> None:
        try:
            action()
        except RefusedError as refusal:
            self._refuse(command, refusal)

    def _refuse(self, command: Command, refusal: RefusedError) -> None:
        self._context.emit(refusal.event(command.id))

    def _if_it_fits(
        self,
        settings: Settings,
        system_item: Item | None,
        accept: Callable[[], None],
        refuse: Callable[[RefusedError], None],
    ) -> None:
        """Make a change to what no prompt may leave out, unless the model has no room for it."""
        context, added = self._context, [system_item] if system_item else []
        old, new = (
            (context.instructions(each), context.tools(each))
            for each in (context.settings, settings)
        )
        if (added or new != old) and not (context.model_leads or settings.transcribe_only):
            items = (*self._dialogue.conversation.items, *added)
            size = fixed_size(*new) + sum(size_of(each) for each in items if each.role == "system")
            responder = self._dialogue.responder
            if size >= _MIN_CHECKED_BYTES and (
                probe := responder.speculator.prefill(settings, *added)
            ):
                alone = partial(responder.speculator.prefill, settings, *added, only_system=True)
                has_turns = any(each.role != "system" for each in items)
                self._check = FitCheck(probe, accept, refuse, alone if has_turns else None)
                return
        accept()

    def _settle(self) -> None:
        if check := self._check:
            self._check = None
            check.settle()

    def _fail_stalled_jobs(self) -> None:
        context = self._context
        for number, job in list(context.jobs.items()):
            if job.stalls_at <= context.now and number in context.jobs:
                waited_s = context.config.pipeline.stall_timeout_s
                job.take(Failed(f"the models gave no output for {waited_s:g} s"))

    def _ask_to_wake(self, at: float) -> None:
        for job in self._context.jobs.values():
            if job.stalls_at < at:
                at = job.stalls_at
        if at != self._wake_at:
            self._wake_at = at
            self._context.effects.append(Wake(at))
