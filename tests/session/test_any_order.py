"""Whatever the client, the models and the clock do, in any order, the core keeps its promises."""

import itertools
from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.core import Link
from duplex.stage.payloads import Audio, Prompt, Tool, ToolRequest, Utterance
from tests.session.rig import Rig
from tests.support import tones
from tests.support.pictures import image_part

SETTINGS = [
    *({"turn_detection": kind} for kind in ("silence", "semantic", "manual")),
    *({key: flag} for key in ("speak", "interruptible") for flag in (True, False)),
    *({"silence_ms": ms} for ms in (0, 200, 500)),
    *({"pre_roll_ms": ms} for ms in (0, 300)),
    {"idle_timeout_ms": 500},
    {"input_format": {"encoding": "pcmu", "rate_hz": 8000}},
    {"instructions": "Be brief."},
    {"greeting": "hello"},
    {"partial_every_ms": 200},
    {"tools": [{"name": "clock"}]},
    *({"tool_choice": choice} for choice in ("auto", "required")),
]
CLOCK = Tool("clock")
FRAME = events.ImageFile.of(image_part())
AGENTS = [
    None,
    None,
    Assignment(name="locked", instructions="Be kind.", tools=(CLOCK, Tool("calendar"))),
    Assignment(name="open", instructions=None, tools=(Tool("calendar"),), max_tool_steps=1),
    Assignment(name="parting", instructions="", tools=(CLOCK, Tool("hang_up")), hang_up=True),
]


class AnyOrder(RuleBasedStateMachine):
    @initialize(native=st.booleans(), speculate=st.booleans(), agent=st.sampled_from(AGENTS))
    def open(self, native, speculate, agent):
        limits = {"pipeline.stall_timeout_s": 4, "turns.max_turn_s": 2, "server.resume_grace_s": 2}
        limits["turns.speculate"] = speculate
        limits |= {"stages.llm.kind": "tests.support.scripted:SeeingLlm", "turns.max_pictures": 4}
        self.rig = Rig(100, client_can_pause=native, agent=agent, **limits)

    @rule(
        sound=st.sampled_from(
            ["red", "count", "stop", "mhmm", "my name is", "time please", tones.cough()]
        ),
        pause_ms=st.sampled_from([1, 100, 400, 700, 1500]),
    )
    def say(self, sound, pause_ms):
        self.rig.play(sound, pause_ms)

    @rule(seconds=st.sampled_from([0.01, 0.3, 3.5]))
    def send_nothing(self, seconds):
        self.rig.wait(seconds)

    @rule(
        kind=st.sampled_from(
            [events.Commit, events.ClearInput, events.CancelResponse, events.ClearOutput]
        )
    )
    def command(self, kind):
        self.rig.send(kind())

    @rule(
        say=st.sampled_from([None, None, "red green"]),
        uninterruptible=st.booleans(),
        out_of_band=st.booleans(),
    )
    def respond(self, **request):
        self.rig.send(events.Respond(**request))

    @rule(back=st.integers(1, 3))
    def delete(self, back):
        for added in self.rig.all(events.ItemAdded | events.OutputAdded)[-back:][:1]:
            self.rig.send(events.DeleteItem(added.item.id))

    @rule(text=st.sampled_from(["count", "time", "time please"]))
    def write(self, text):
        self.rig.send(events.AddItem("user", text))

    @rule(count=st.sampled_from([1, 5]))
    def show(self, count):
        for _ in range(count):
            self.rig.send(events.AddItem("user", images=(FRAME,)))

    @rule(changes=st.sampled_from(SETTINGS))
    def configure(self, changes):
        self.rig.configure(**changes)

    @rule(
        back=st.integers(1, 2),
        played_ms=st.integers(0, 2000),
        epoch=st.integers(0, 3),
        ack=st.booleans(),
    )
    def report_playback(self, back, played_ms, epoch, ack):
        for started in self.rig.all(events.ResponseStarted)[-back:][:1]:
            played = events.Played(started.response_id, played_ms, epoch=epoch)
            self.rig.send(played if ack else events.Truncate(started.item_id, played_ms))

    @rule(up=st.booleans())
    def link(self, up):
        self.rig.send(Link(up))

    @rule(
        kind=st.sampled_from([Utterance, Prompt, ToolRequest]),
        delay_s=st.sampled_from([0, 0.15, 1, 99]),
    )
    def change_speed(self, kind, delay_s):
        self.rig.delays_s[kind] = delay_s

    @rule(kinds=st.sets(st.sampled_from([Audio, Utterance, Prompt, ToolRequest]), max_size=1))
    def fail(self, kinds):
        self.rig.failing = kinds

    @invariant()
    def output_belongs_to_the_first_open_response_and_the_current_epoch(self):
        queue, asides, released, epoch, owes_clear, paused = [], set(), set(), 0, False, False
        for event, following in itertools.pairwise([*self.rig.events, None]):
            assert owes_clear == isinstance(event, events.Cleared)
            epoch += owes_clear
            assert event.epoch == epoch
            match event:
                case events.ResponseStarted(response_id, spoken=False, out_of_band=True):
                    asides.add(response_id)
                case events.ResponseStarted(response_id):
                    assert queue or not paused
                    queue.append(response_id)
                case events.TextDelta(response_id) if response_id in asides:
                    pass
                case events.AudioDelta(response_id) | events.TextDelta(response_id):
                    assert (response_id, paused) == (queue[0], False)
                    released.add(response_id)
                case events.ResponseEnded(response_id):
                    (asides if response_id in asides else queue).remove(response_id)
                    is_cut = event.status == "cancelled" or (
                        event.status == "failed" and isinstance(following, events.Cleared)
                    )
                    owes_clear = response_id in released and is_cut
                case events.Paused() | events.Resumed():
                    assert paused == isinstance(event, events.Resumed)
                    paused = not paused
                case events.Cleared():
                    owes_clear = paused = False

    def teardown(self):
        """Left alone, everything comes to an end."""
        if not (rig := getattr(self, "rig", None)):
            return
        rig.failing, rig.delays_s[Utterance], rig.delays_s[Prompt] = set(), 0.1, 0.1
        rig.delays_s[ToolRequest] = 0.1
        rig.send(Link(up=True))
        rig.configure(idle_timeout_ms=None)
        rig.wait(120)
        self.output_belongs_to_the_first_open_response_and_the_current_epoch()
        count = Counter(map(type, rig.events))
        assert count[events.ResponseStarted] == count[events.ResponseEnded]
        assert count[events.SpeechStarted] == count[events.SpeechStopped]
        assert len(rig.jobs) <= 1, "only the detector's job is left"
        runs = [each.values["tool_call"] for each in rig.started if isinstance(each, ToolRequest)]
        assert sorted(runs) == sorted(
            each.call_id for each in rig.tool_runs if each.call_id in runs
        )
        assert len(runs) == len(set(runs))
        if count[events.Ended]:
            return  # parting words get no answer

        last_response = max((rig.time_of(e) for e in rig.all(events.ResponseEnded)), default=-1)
        results = {e.item_id: e for e in rig.all(events.Transcribed | events.TranscriptionFailed)}
        wordless = {event.item_id for event in rig.all(events.TimedOut | events.ItemDeleted)}
        for added in rig.all(events.ItemAdded):
            if added.item.spoken and added.item.id not in wordless:
                has_words = getattr(results[added.item.id], "text", "")
                if has_words and added.item.id not in rig.committed_by_hand:
                    assert last_response >= rig.time_of(added)


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=60, stateful_step_count=25)
