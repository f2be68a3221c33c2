"""A steady session skips some of its parts, and nothing that it does is different for that."""

from unittest import mock

from hypothesis import settings

from duplex.session import events
from duplex.session.core import Core
from duplex.session.turns.dialogue import Dialogue
from duplex.stage.payloads import Prompt
from tests.session import rig
from tests.session.test_any_order import AnyOrder


class CheckedCore(Core):
    """It gives each input also to a core that is never steady, and demands the same effects."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._plain = Core(*arguments)
        self._plain._steady.review = lambda: None

    def handle(self, given, now):
        effects = super().handle(given, now)
        assert effects == self._plain.handle(given, now)
        return effects


class CheckedAnyOrder(AnyOrder):
    def __init__(self):
        super().__init__()
        self._patch = mock.patch.object(rig, "Core", CheckedCore)
        self._patch.start()

    def teardown(self):
        self._patch.stop()


TestAnyOrder = CheckedAnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=10, stateful_step_count=25)


def test_a_holding_phrase_that_falls_due_in_a_steady_session_is_said_as_in_any_other():
    with mock.patch.object(rig, "Core", CheckedCore):
        call = rig.Rig()
    call.configure(holding_phrase="one", holding_after_ms=1000)
    call.delays_s[Prompt] = 3
    call.play("red", 6000)
    assert {each.filler for each in call.all(events.AudioDelta)} == {True, False}


def test_few_inputs_of_an_ordinary_turn_and_its_reply_advance_the_dialogue():
    with (
        mock.patch.object(Core, "handle", autospec=True, side_effect=Core.handle) as inputs,
        mock.patch.object(Dialogue, "advance", autospec=True, side_effect=Dialogue.advance) as all_,
    ):
        call = rig.Rig()
        call.play("count", 6000)
    assert call.all(events.AudioDelta)
    assert all_.call_count < inputs.call_count / 5
