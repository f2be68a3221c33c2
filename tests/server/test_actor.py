"""An actor holds back audio that can decide nothing yet."""

import math
import time
from unittest import mock

import numpy as np
import pytest

from duplex import load_config
from duplex.audio.formats import AudioFormat, from_pcm16
from duplex.pipeline.chunks import End
from duplex.server.actor import SessionActor
from duplex.session import events
from duplex.session.core import Core, Open
from duplex.stage import payloads
from tests.support import tones
from tests.support.serving import SCRIPTED

CONFIG = load_config(SCRIPTED[1])
LEADING = load_config("personaplex-dummy")


class Line:
    """A `Line` has an actor, and a detector that answers after so many more messages."""

    def __init__(self, audio_format, lag=0, config=CONFIG):
        self.decisions, self.inputs, self.sent = [], [], 0
        self.heard, self.refusals, self.last_job = [], [], None
        self._format, self._lag = audio_format, lag
        self._unheard, self._answers = b"", []
        self.client = mock.Mock(start=self._feed, feed=self._feed)
        self.due = []
        self.actor = SessionActor(
            config, self.client, [lambda *_: self], self._tell, None, None, self.due.append
        )
        self.actor.post(Open())
        self.actor.post(events.Configure({"input_format": audio_format}))

    def say(self, samples):
        size = self._format.rate_hz // 50
        for at in range(0, len(samples), size):
            self.sent += 1
            self.actor.post(events.AppendAudio(self._format.encode(samples[at : at + size])))
            while self._answers and self._answers[0][0] <= self.sent:
                self.client.connect.call_args.args[1](*self._answers.pop(0)[1:])
            if self.actor.is_crowded:
                self.sweep()

    def sweep(self):
        if self.actor.wake_at <= time.monotonic():
            self.actor.wake()

    def note(self, given, now, effects):
        self.inputs.append(given)

    @property
    def pieces(self):
        return [each.audio for each in self.inputs if isinstance(each, events.AppendAudio)]

    def _tell(self, event):
        if isinstance(event, events.SpeechStarted | events.SpeechStopped):
            self.decisions.append((type(event), self.sent))
        elif isinstance(event, events.AudioDelta):
            self.heard.append(event.audio)
        elif isinstance(event, events.Rejected):
            self.refusals.append(event)

    def _feed(self, connection, job, payload, *_, **__):
        self.last_job = job
        if isinstance(payload, payloads.Audio):
            self._unheard += payload.pcm
            if heard := tones.activity(from_pcm16(self._unheard)):
                self._unheard = self._unheard[1024 * len(heard) :]
                self._answers.append((self.sent + self._lag, job, payloads.Activity(512, heard)))


@pytest.mark.parametrize("lag", [0, 1])
@pytest.mark.parametrize("silence_ms", [1000, 1017, 1034, 1051])
@pytest.mark.parametrize(
    "audio_format", [AudioFormat("pcm16", 16000), AudioFormat(), AudioFormat("pcmu", 8000)]
)
def test_a_turn_begins_and_ends_at_the_same_message_with_half_the_inputs(
    audio_format, silence_ms, lag
):
    rate_hz = audio_format.rate_hz
    quiet = tones.silence(silence_ms, rate_hz)
    samples = np.concatenate([quiet, tones.speak("red", rate_hz), quiet])
    holding, plain = Line(audio_format, lag), Line(audio_format, lag)
    holding.say(samples)
    with mock.patch.multiple(Core, missing_bytes=0, is_between_turns=False):
        plain.say(samples)
    assert len(plain.decisions) == 2
    assert holding.decisions == plain.decisions
    assert len(holding.pieces) < len(plain.pieces) / 2
    assert holding.client.hurry.called, "the detector is woken at once as the pause ends"


@pytest.mark.parametrize("encoding", ["pcm16", "pcmu", "pcma"])
@pytest.mark.parametrize(("peak", "piece_ms"), [(0, 260), (0.001, 260), (0.004, 64), (-0.004, 64)])
def test_only_a_silent_line_reaches_the_core_in_long_pieces(encoding, peak, piece_ms):
    line = Line(audio_format := AudioFormat(encoding, 8000))
    line.say(np.resize([peak, 0, -abs(peak) / 4], 2 * 8000))
    last_ms = len(line.pieces[-1]) / audio_format.sample_bytes / 8
    assert last_ms == pytest.approx(piece_ms, abs=20)


@pytest.mark.parametrize(
    ("config", "detection", "is_examined"),
    [(CONFIG, "silence", True), (CONFIG, "manual", False), (LEADING, "silence", False)],
)
def test_silence_is_looked_for_only_where_a_detector_decides_turns(config, detection, is_examined):
    line = Line(AudioFormat(), config=config)
    line.actor.post(events.Configure({"turn_detection": detection}))
    with mock.patch.object(AudioFormat, "is_silent") as is_silent:
        line.actor.post(events.AppendAudio(bytes(960)))
    assert is_silent.called == is_examined


@pytest.mark.parametrize("silence_ms", [1000, 1017, 1034, 1051])
def test_in_a_crowd_a_turn_begins_a_sweep_late_at_most_and_ends_at_the_same_message(silence_ms):
    quiet = tones.silence(silence_ms)
    crowded, alone = Line(AudioFormat()), Line(AudioFormat())
    crowded.actor.is_crowded = True
    for line in crowded, alone:
        line.say(np.concatenate([quiet, tones.speak("red"), quiet]))
    assert crowded.due
    assert not alone.due
    (_, began), ended = crowded.decisions
    assert began - alone.decisions[0][1] in (0, 1)
    assert ended == alone.decisions[1]


def crowded_line():
    line = Line(AudioFormat())
    line.say(tones.silence(400))
    line.actor.is_crowded, line.sweep = True, lambda: None
    line.inputs.clear()
    return line


@pytest.mark.parametrize("by_command", [False, True])
def test_what_is_deferred_reaches_the_core_at_a_sweep_or_before_a_command(by_command):
    line = crowded_line()
    line.say(tones.silence(80))
    assert not line.inputs
    if by_command:
        line.actor.post(events.ClearInput())
    else:
        Line.sweep(line)
    kinds = [events.AppendAudio, *[events.ClearInput] * by_command]
    assert [*map(type, line.inputs)] == kinds


def test_a_flood_is_not_deferred():
    line = crowded_line()
    line.say(tones.speak(tones.COUNTING)[:24000])
    assert line.pieces


def test_in_a_crowd_a_reply_keeps_the_pace_of_the_input_when_the_sweeps_are_late():
    line, clock = crowded_line(), mock.Mock(return_value=time.monotonic())
    with mock.patch("time.monotonic", clock):
        line.actor.post(events.Respond(say="red"))
        line.client.connect.call_args.args[1](
            line.last_job, payloads.Speech(bytes(96000), 24000, [])
        )
        for played_ms in range(20, 1000, 20):
            clock.return_value += 0.02
            line.say(tones.silence(20))
            assert len(b"".join(line.heard)) / 48 > played_ms + CONFIG.playback.lead_ms - 120


@pytest.mark.parametrize("by_command", [False, True])
def test_held_audio_reaches_the_core_before_a_command_or_when_no_more_comes(by_command):
    line = Line(AudioFormat())
    while len(b"".join(line.pieces)) == 960 * line.sent:
        line.say(tones.silence(20, 24000))
    if by_command:
        line.actor.post(events.ClearInput())
        assert isinstance(line.inputs[-1], events.ClearInput)
    else:
        with mock.patch("time.monotonic", return_value=line.actor.wake_at):
            line.actor.wake()
    assert len(b"".join(line.pieces)) == 960 * line.sent


def test_a_full_buffer_is_blamed_on_the_first_message_that_it_drops():
    line = Line(AudioFormat("pcm16", 16000))
    line.actor.post(events.Configure({"turn_detection": "manual"}))
    line.actor.post(events.AppendAudio(bytes(int(CONFIG.turns.max_buffer_s * 32000) + 2)))
    with mock.patch.object(Core, "missing_bytes", 3 * 640):
        for name in "first", "second", "third":
            line.actor.post(events.AppendAudio(bytes(640), id=name))
    [refusal] = line.refusals
    assert (refusal.code, refusal.command_id) == ("input_audio_buffer_full", "first")


def test_slack_sends_the_same_reply_in_fewer_pieces():
    def pieces(slack_s):
        line, clock = Line(AudioFormat()), mock.Mock(return_value=time.monotonic())
        line.actor.slack_s = slack_s
        with mock.patch("time.monotonic", clock):
            line.actor.post(events.Respond(say="red"))
            for outcome in payloads.Speech(bytes(range(250)) * 384, 24000, []), End():
                line.client.connect.call_args.args[1](line.last_job, outcome)
            while line.actor.wake_at < math.inf:
                clock.return_value = line.actor.wake_at
                line.actor.wake()
        return line.heard

    prompt, late = pieces(0), pieces(0.04)
    assert b"".join(late) == b"".join(prompt) == bytes(range(250)) * 384
    assert len(late) < 0.7 * len(prompt)
