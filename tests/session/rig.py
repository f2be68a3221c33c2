"""A session core in virtual time, with scripted models, a microphone and a player."""

import heapq
import itertools
import math
from collections import defaultdict

import numpy as np

from duplex import load_config
from duplex.audio.formats import from_pcm16
from duplex.client.player import Player
from duplex.pipeline.chunks import End, Failed
from duplex.session import events
from duplex.session.core import Core, JobOutput, Open, Tick
from duplex.session.effects import (
    CancelJob,
    FeedJob,
    HangUp,
    SetAside,
    StartJob,
    SteerJob,
    ToolRan,
    Wake,
)
from duplex.stage import payloads
from tests.support import scripted, tones
from tests.support.scripted_lead import Parrot
from tests.support.serving import SCRIPTED


def _chars(prompt):
    pictures = sum(isinstance(part, payloads.ImagePart) for part in prompt.media)
    texts = sum(len(message.text) + 20 for message in prompt.messages)
    return texts + 1000 * pictures + len(repr(prompt.tools))


class Rig:
    """`delays_s` says how long each kind of job takes. Kinds in `failing` fail instead."""

    def __init__(
        self,
        frame_ms=20,
        *,
        client_can_pause=False,
        continuous=False,
        punctuation=(),
        config=SCRIPTED[1],
        settings=None,
        agent=None,
        has_backlog=False,
        **overrides,
    ):
        self.config = load_config(config, overrides)
        self.core = Core("test", self.config)
        self.frame_ms = frame_ms
        self.now = 0.0
        self.delays_s = {payloads.Audio: 0.001, payloads.Utterance: 0.15, payloads.Prompt: 0.1}
        self.failing = set()
        self.blocked = set()  # jobs that give nothing for now
        self.events, self.times, self.started = [], [], []
        self.jobs = {}  # those that are running, with their credit
        self._agenda, self._order = [], itertools.count()
        self._wake_at = math.inf
        self._unheard, self._parrots = {}, defaultdict(Parrot)
        self.fed, self.set_aside, self.hung_up = [], [], None
        self.context_chars = math.inf  # the language model refuses a longer prompt
        self.client_can_pause = client_can_pause
        self.punctuation = dict(punctuation)  # what the recogniser writes after these texts
        self.doubt = {}  # fields of its transcripts
        self.deaf_until_ms = 0  # the detector misses what comes before
        self.echo = None  # delay in seconds and gain, from the speaker to the microphone
        self.committed_by_hand = set()
        self.speaker = np.empty(0, np.float32)  # what has been played, with no gaps
        self._room = np.zeros(48000, np.float32)  # the last 2 s of the speaker, gaps and all
        self._player = Player(24000)
        self.tool_runs, self.tool_result = [], payloads.ToolResult("noon")
        self.send(
            Open(settings, client_can_pause, continuous, agent=agent, has_backlog=has_backlog)
        )

    def send(self, given):
        for effect in self.core.handle(given, self.now):
            match effect:
                case events.Event():
                    self.events.append(effect)
                    self.times.append(self.now)
                    self._player.note(effect)
                    if isinstance(given, events.Commit) and isinstance(effect, events.ItemAdded):
                        self.committed_by_hand.add(effect.item.id)
                case StartJob(job, payload):
                    self.started.append(payload)
                    self.jobs[job] = effect.urgency.credit_ms
                    self._serve(job, payload)
                case FeedJob(job, payloads.Payload() as payload):
                    self.fed.append(payload)
                    self._serve(job, payload)
                case SteerJob(job, urgency):
                    self.jobs[job] = urgency.credit_ms
                case CancelJob(job):
                    del self.jobs[job]
                case SetAside():
                    self.set_aside.append(effect)
                case ToolRan():
                    self.tool_runs.append(effect)
                case HangUp(code):
                    self.hung_up = code
                case Wake(at):
                    self._wake_at = at

    def configure(self, **changes):
        self.send(events.Configure(changes))

    def wait(self, seconds):
        """Let time pass with no audio coming in."""
        until = self.now + seconds
        while (at := min(self._wake_at, self._agenda[0][0] if self._agenda else math.inf)) <= until:
            self.now = max(self.now, at)
            if at == self._wake_at:
                self._wake_at = math.inf
                self.send(Tick())
            else:
                heapq.heappop(self._agenda)[2]()
        self.now = until

    def play(self, *sounds):
        """Send sounds in real time: samples, words, or so many milliseconds of silence."""
        audio_format = self.all(events.Opened | events.Configured)[-1].settings.input_format
        makers = {str: tones.speak, int: tones.silence}
        samples = np.concatenate(
            [makers[type(s)](s, audio_format.rate_hz) if type(s) in makers else s for s in sounds]
        )
        size = self.frame_ms * audio_format.rate_hz // 1000
        for at in range(0, len(samples), size):
            frame = samples[at : at + size]
            self.wait(len(frame) / audio_format.rate_hz)
            played = from_pcm16(self._player.read(len(frame) * 24000 // audio_format.rate_hz * 2))
            self.speaker = np.concatenate([self.speaker, played if played.any() else played[:0]])
            self._room = np.concatenate([self._room, played])[-48000:]
            if self.echo:
                delay, gain = round(self.echo[0] * 24000), self.echo[1]
                frame = frame + gain * self._room[-delay - len(frame) : -delay]
            self.send(events.AppendAudio(audio_format.encode(frame)))

    def play_until(self, kind):
        """Send silence until there is a new event of this kind, and return it."""
        count = len(self.all(kind))
        for _ in range(3000):
            self.play(self.frame_ms)
            if found := self.all(kind)[count:]:
                return found[0]
        raise AssertionError(f"no {kind} came")

    def all(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def time_of(self, event):
        return next(at for at, each in zip(self.times, self.events, strict=True) if each is event)

    def audio(self, response_id):
        deltas = [d.audio for d in self.all(events.AudioDelta) if d.response_id == response_id]
        return from_pcm16(b"".join(deltas))

    def undisturbed_count(self):
        other = Rig()
        other.play("count")
        return other.audio(other.play_until(events.ResponseEnded).response_id)

    def history(self):
        """The conversation as the next response would see it, without the instructions."""
        self.send(events.Respond(instructions="", speak=False))
        self.play_until(events.ResponseEnded)
        prompts = [p for p in self.started if isinstance(p, payloads.Prompt) and p.max_tokens != 0]
        return [message.text for message in prompts[-1].messages]

    def _later(self, delay_s, action):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action))

    def _serve(self, job, payload):
        """A cancelled job's output may still be on its way, as it may in a real ring."""
        outputs = self._outputs(job, payload)
        if type(payload) in self.failing:
            outputs = [Failed("as scripted")]

        def step():
            if self.jobs.get(job, 1) > 0 and job not in self.blocked:
                self.send(JobOutput(job, outputs.pop(0)))
            if outputs and job in self.jobs:
                self._later(0.03 * isinstance(payload, payloads.Prompt | payloads.Say), step)

        if outputs:
            self._later(self.delays_s.get(type(payload), 0.05), step)

    def _outputs(self, job, payload):
        match payload:
            case payloads.Audio(pcm):
                pcm = self._unheard.get(job, b"") + pcm
                probabilities = tones.activity(from_pcm16(pcm))
                self._unheard[job] = pcm[1024 * len(probabilities) :]
                if self.now * 1000 < self.deaf_until_ms:
                    probabilities = [0] * len(probabilities)
                return [payloads.Activity(512, probabilities)] if probabilities else []
            case payloads.Utterance(pcm):
                text = tones.hear(from_pcm16(pcm), 16000)
                return [
                    payloads.Transcript(text + self.punctuation.get(text, ""), **self.doubt),
                    End(),
                ]
            case payloads.Briefing() | payloads.Sound() | payloads.Hush() | payloads.Picture():
                return self._parrots[job].answer(payload)
            case payloads.ToolRequest():
                return [self.tool_result, End()]
            case payloads.Pause():
                return [payloads.Completeness(0.1), End()]
            case payloads.Prompt() if (size := _chars(payload)) > self.context_chars:
                return [Failed(f"{size} is too long", True, self.context_chars / size)]
            case payloads.Prompt(_, voice, max_tokens) if max_tokens != 0:
                *outputs, usage = scripted.reply(payload)
                end = End("length" if max_tokens and max_tokens < len(outputs) else "complete")
                say = scripted.speech if voice else payloads.Text
                outputs = [say(each) if isinstance(each, str) else each for each in outputs]
                return [*outputs[:max_tokens], usage, end]
            case payloads.Prompt():
                return [End()]
            case payloads.Say(text):
                return [*map(scripted.speech, scripted.pieces(text)), End()]
