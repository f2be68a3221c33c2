"""A caller's own account of a call, against which every event is checked."""

import re
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from benchmarks.soak.stages import APOLOGY, HOLDING_PHRASE, answer
from duplex import events
from duplex.audio.formats import from_pcm16
from duplex.stage.payloads import Message
from tests.support import tones

INFLICTED = re.compile(r"(stage|gateway) \S+ (was killed by signal 9|hung for)")
_ROUNDING = 2 / 32768
_STOCK_PHRASES = {HOLDING_PHRASE, APOLOGY}


@dataclass
class Reply:
    item_id: str
    turn: int
    text: str = ""
    pcm: bytearray = field(default_factory=bytearray)
    filler_pcm: bytearray = field(default_factory=bytearray)
    due: str = ""
    status: str | None = None


class Ledger:
    """What holds whoever leads. A reply is checked when it ends, or the call does."""

    def __init__(self, instructions, tally):
        self.instructions = instructions
        self.turns = 0
        self.latest = None
        self._tally = tally
        self._open = {}
        self._epoch = 0

    def note(self, event):
        match event:
            case events.ResponseStarted(response_id, item_id):
                self.latest = self._open[response_id] = Reply(item_id, self.turns)
            case events.AudioDelta() | events.TextDelta() | events.ResponseEnded() if (
                event.response_id not in self._open or event.epoch < self._epoch
            ):
                self._violate("stale audio", f"{type(event).__name__} of {event.response_id}")
            case events.AudioDelta(response_id, audio, filler=True):
                self._open[response_id].filler_pcm += audio
            case events.AudioDelta(response_id, audio):
                self._open[response_id].pcm += audio
            case events.TextDelta(response_id, text):
                self._open[response_id].text += text
            case events.ResponseEnded(response_id):
                self._end(self._open.pop(response_id), event)
            case events.Rejected(code, message) if code != "response_cancel_not_active":
                self._violate("error event", f"{code}: {message}")
        self._epoch = max(self._epoch, event.epoch)

    def close(self):
        for reply in self._open.values():
            self._check(reply)

    def _end(self, reply, ended):
        reply.status = ended.status
        self._tally.count(f"{ended.status} responses")
        if ended.status == "failed" and not INFLICTED.search(ended.reason):
            self._violate("unexplained failure", ended.reason)
        self._check(reply)

    def _check(self, reply):
        raise NotImplementedError

    def _violate(self, kind, detail):
        self._tally.violate(kind, f"call {self.instructions!r}, turn {self.turns}: {detail}")


class CascadeLedger(Ledger):
    def __init__(self, instructions, tally):
        super().__init__(instructions, tally)
        self.unheard = deque()
        """The turns that the caller has begun, and whose words have not come back yet."""
        self._history = {"": Message("system", instructions)}

    def note(self, event):
        super().note(event)
        match event:
            case events.ItemAdded(item, committed=False):
                self._hear(item.id, item.text)
            case events.Transcribed(item_id, text):
                self._hear(item_id, text)
            case events.TranscriptionFailed(item_id, message):
                self._hear(item_id, None)
                if not INFLICTED.search(message):
                    self._violate("unexplained failure", message)
            case events.AudioDelta(response_id) if reply := self._open.get(response_id):
                if reply.pcm and not reply.due:
                    reply.due = answer(self._history.values())

    def check_restored(self, items):
        """A snapshot may lack the latest turn, or have one whose words had not come back."""
        kept = [item.text for item in items if item.role == "user" and item.text]
        said = [each.text for each in self._history.values() if each.role == "user" and each.text]
        if kept != [*said, *self.unheard][: len(kept)] or len(kept) < len(said) - 1:
            self._violate("lost history", f"{said} was restored as {kept}")

    def _hear(self, item_id, text):
        said = self.unheard.popleft() if self.unheard else ""
        if text is not None and text != said:
            self._violate("lost history", f"{said!r} was taken for {text!r}")
        self._history[item_id] = Message("user", text or "")
        self.turns += 1
        # Under a slow recogniser the response begins early, with its holding phrase.
        for reply in self._open.values():
            if not reply.due:
                reply.turn = self.turns

    def _end(self, reply, ended):
        super()._end(reply, ended)
        said, kept = _answer_in(reply.text), _answer_in(ended.text)
        self._history[reply.item_id] = Message("assistant", kept)
        # A response that has failed still ends as failed if the caller then talks over it.
        is_whole = ended.status in ("cancelled", "failed") or kept == said
        if not (is_whole and said.startswith(kept)):
            self._violate("lost history", f"{reply.text!r} is kept as {ended.text!r}")

    def _check(self, reply):
        heard, due = from_pcm16(bytes(reply.pcm)), tones.speak(reply.due or "one")
        said, completed = _answer_in(reply.text), reply.status == "completed"
        filler = tones.hear(from_pcm16(bytes(reply.filler_pcm)))
        self._tally.count("samples checked", len(heard))
        begins_right = reply.due.split()[: len(said.split())] == said.split()
        if not begins_right or (completed and not (said and said == reply.due)):
            self._violate("lost history", f"its history gives {reply.due!r}, not {reply.text!r}")
        elif len(heard) > len(due) or not np.allclose(heard, due[: len(heard)], 0, _ROUNDING):
            self._violate("foreign audio", f"{reply.due!r} sounded as {tones.hear(heard)!r}")
        elif _answer_in(filler):
            self._violate("foreign audio", f"a stock phrase sounded as {filler!r}")
        elif completed and len(heard) < len(due):
            self._violate("lost audio", f"{len(heard)} samples of {len(due)} came")


def _answer_in(text):
    """Leave out the stock phrases, which the model neither writes nor sees."""
    return " ".join(word for word in text.split() if word not in _STOCK_PHRASES)


class LedLedger(Ledger):
    """The model says its instructions and what it hears, which is those same words again."""

    def __init__(self, instructions, tally):
        super().__init__(instructions, tally)
        self.answers = 0
        self._owes_prompt = True

    def _end(self, reply, ended):
        super()._end(reply, ended)
        said = reply.text.split()
        from_prompt = bool(said) and said[0] != "you"
        if said and from_prompt != self._owes_prompt:
            how = "untold" if from_prompt else "without its prompt"
            self._violate("lost history", f"the model started again {how}: {reply.text!r}")
        if said or ended.status == "failed":
            self._owes_prompt = ended.status == "failed"
        self.answers += ended.status == "completed" and "said" in said

    def _check(self, reply):
        heard = tones.hear(from_pcm16(bytes(reply.pcm)))
        self._tally.count("samples checked", len(reply.pcm) // 2)
        is_ours = {*heard.split(), *reply.text.split()} <= {
            "you",
            "said",
            *self.instructions.split(),
        }
        if not is_ours:
            self._violate("foreign audio", f"{reply.text!r} sounded as {heard!r}")
