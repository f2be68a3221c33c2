"""All parts of a core share one context, through which they emit effects and run jobs."""

import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter

import msgspec

from duplex.config.schema import Config, Settings
from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.priority import SLACK_S, Priority, Urgency
from duplex.session.assignment import Assignment
from duplex.session.effects import CancelJob, Effect, FeedJob, SetAside, StartJob, SteerJob
from duplex.session.events import Cleared, Event
from duplex.session.languages import language_for
from duplex.session.languages.choice import session_tag
from duplex.session.languages.language import Language
from duplex.stage.payloads import Payload, Tool, Voice


class Context:
    """The `Context` holds a session's time, settings, turn, epoch, jobs and effects."""

    def __init__(self, session_id: str, config: Config) -> None:
        self.session_id = session_id
        self.config = config
        self.settings = config.session
        self.agent: Assignment | None = None
        self.withholds_tools = False
        """The model must speak before it may use the agent's tools again."""
        self.is_closed = False
        self.client_can_pause = False
        self.continuous = False
        self.clone = Voice()  # it holds only a clip and its transcript, if the client gave them
        self.client_acks = False
        self.link_up = True
        self.has_backlog = False
        """The call begins with what the caller sent while the stages woke."""
        self.spoken_language: str | None = None
        """The code of the language that the caller was last heard to speak."""
        self.is_flooding = False
        """The client has sent much audio ahead of its time, so nobody waits on it as on speech."""
        self.now = 0.0
        self._turn = self._epoch = 0
        self.effects: list[Effect] = []
        self.jobs: dict[int, JobHandle] = {}
        self.job_numbers = itertools.count(1)
        self._ids: Counter[str] = Counter()

    @property
    def turn(self) -> int:
        return self._turn

    @property
    def epoch(self) -> int:
        return self._epoch

    @property
    def language_tag(self) -> str | None:
        """The session's language, or None while nothing says what it is."""
        return session_tag(self.settings, self.spoken_language)

    @property
    def language(self) -> Language:
        """The words of the session's language, which is English until something says otherwise."""
        return language_for(self.language_tag or "en", self.config.turns)

    @property
    def model_leads(self) -> bool:
        return self.config.abilities.lead is not None

    @property
    def answers_turns(self) -> bool:
        settings = self.settings
        return settings.auto_respond and not (settings.transcribe_only or self.model_leads)

    @property
    def is_locked(self) -> bool:
        return bool(self.agent and self.agent.is_locked)

    def instructions(self, settings: Settings) -> str:
        """Return what the model is told, which for a locked agent no setting can change."""
        own = self.agent.instructions if self.agent else None
        return settings.instructions if own is None else own

    def tools(self, settings: Settings, *, with_agents: bool = True) -> tuple[Tool, ...]:
        """Return the tools that the model is offered: the agent's, and any of the client's."""
        if (agent := self.agent) is None:
            return settings.offered_tools
        own = agent.tools if with_agents and not self.withholds_tools else ()
        if agent.is_locked:
            return own
        theirs = (tool for tool in settings.tools if not agent.runs(tool.name))
        return msgspec.structs.replace(settings, tools=(*own, *theirs)).offered_tools

    @property
    def reserve_s(self) -> float:
        return self.config.playback.reserve_ms / 1000

    def fair(self, urgency: Urgency) -> Urgency:
        slack_s = urgency.priority.slack_s(self.reserve_s)
        if self.is_flooding and 0 < slack_s < SLACK_S[Priority.BULK]:
            return msgspec.structs.replace(urgency, priority=Priority.BULK)
        return urgency

    def emit(self, event: Event, turn: int | None = None) -> None:
        event.turn = self._turn if turn is None else turn
        event.epoch = self._epoch
        self.effects.append(event)

    def set_aside(
        self,
        what: str,
        reason: str,
        item_ids: tuple[str, ...] = (),
        *,
        text: str = "",
        span_ms: tuple[int, ...] = (),
    ) -> None:
        self.effects.append(SetAside(what, reason, item_ids, text, span_ms))

    def begin_turn(self) -> None:
        self._turn += 1

    def begin_epoch(self) -> None:
        """Tell the client to drop all the output that it holds."""
        self._epoch += 1
        self.emit(Cleared())

    def count_on_from(self, turn: int, epoch: int) -> None:
        self._turn, self._epoch = turn, epoch

    def new_id(self, prefix: str) -> str:
        self._ids[prefix] += 1
        return f"{prefix}_{self.session_id}_{self._ids[prefix]}"


class JobHandle(ABC):
    """A `JobHandle` gathers one job's results. Its owner looks at them after every input."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._job: int | None = None
        self.outcome: End | Failed | None = None
        self.started_at = self.ended_at = context.now
        self.stalls_at = math.inf

    @property
    def done(self) -> bool:
        return self.outcome is not None

    @property
    def error(self) -> str | None:
        return self.outcome.message if isinstance(self.outcome, Failed) else None

    @abstractmethod
    def _on_output(self, payload: Payload) -> None: ...

    def take(self, outcome: Payload | End | Failed) -> None:
        if isinstance(outcome, Payload):
            if self.stalls_at < math.inf:
                self._expect_output(True, anew=True)
            self._on_output(outcome)
        else:
            self.stop()
            self.outcome, self.ended_at = outcome, self._context.now

    def stop(self) -> None:
        if self._job is not None:
            del self._context.jobs[self._job]
            self._context.effects.append(CancelJob(self._job))
            self._job = None

    def _start(
        self,
        payload: Payload,
        urgency: Urgency,
        *,
        turn: int = 0,
        samples: range | None = None,
        more_follows: bool = False,
    ) -> None:
        context = self._context
        self._job = job = next(context.job_numbers)
        context.jobs[job] = self
        turn, urgency = turn or context.turn, context.fair(urgency)
        bounds = None if samples is None else (samples.start, samples.stop)
        context.effects.append(StartJob(job, payload, turn, context.epoch, urgency, bounds))
        if not more_follows:
            self._feed(End())
        self._expect_output(True, anew=True)

    def _feed(self, payload: Payload | End) -> None:
        assert self._job is not None
        self._context.effects.append(FeedJob(self._job, payload))

    def _steer(self, urgency: Urgency) -> None:
        if self._job is not None:
            self._context.effects.append(SteerJob(self._job, self._context.fair(urgency)))
            self._expect_output(urgency.credit_ms > 0)

    def _expect_output(self, expected: bool, *, anew: bool = False) -> None:
        if not expected:
            self.stalls_at = math.inf
        elif anew or self.stalls_at == math.inf:
            self.stalls_at = self._context.now + self._context.config.pipeline.stall_timeout_s
