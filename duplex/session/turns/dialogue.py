"""The dialogue connects the caller's turns to the agent's responses."""

import math
from collections import deque
from itertools import islice

from duplex.session import events
from duplex.session.context import Context
from duplex.session.events import AddItem, RefusedError, Respond
from duplex.session.history.conversation import ROOT, Conversation, Item
from duplex.session.history.limits import MAX_ITEMS, Quota, check_item, check_request
from duplex.session.history.pictures import Pictures
from duplex.session.languages.stock_phrases import stock_phrase
from duplex.session.listening.input_buffer import InputBuffer
from duplex.session.listening.transcription import Transcription
from duplex.session.speaking.owed import OwedAnswer, SpokenTurn
from duplex.session.speaking.responder import Responder, nothing_to_cancel
from duplex.session.speaking.response import Response
from duplex.session.turns.greeting import Greeting
from duplex.session.turns.reflex import CancelReflex
from duplex.session.turns.transcripts import Transcripts
from duplex.session.turns.unanswered import UnansweredCalls

_MAX_KEPT = 2 * MAX_ITEMS  # turns and replies are never refused, so an endless call must forget


class Dialogue:
    """The `Dialogue` adds turns and items to the conversation, and starts answers that are due."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.conversation = Conversation(context)
        self._owed = OwedAnswer()
        self.responder = Responder(context, self.conversation, self._owed)
        self.greeting = Greeting(context, self.conversation, self.responder)
        self.reflex = CancelReflex(context)
        self._transcripts = Transcripts(context)
        self._untranscribed = self._transcripts.pending
        self._unanswered = UnansweredCalls(context, self.conversation)
        self._tools = self.responder.tools
        self._quota = Quota(self.conversation)
        self.pictures = Pictures(context, self._remove)
        self._held_frames: deque[AddItem] = deque()
        self._dictated: Item | None = None  # the last reply whose text the client gave
        self._unforeseen: Item | None = None  # a reply that the client may ask for another behind
        self._early: Response | None = None  # an answer that did not wait for its turn's words

    @property
    def is_busy(self) -> bool:
        if self.responder.current or self._untranscribed or self._owed.is_due:
            return True
        last = self.conversation.last_said
        return last is not None and last.role == "tool_call"

    @property
    def wake_at(self) -> float:
        soonest = self.responder.wake_at
        for at in self._speak_at, self._hold_at, self._unanswered.gives_up_at:
            if self._context.now < at < soonest:
                soonest = at
        return soonest

    @property
    def is_settled(self) -> bool:
        """Whether every turn has its words, and every tool that the server runs its result."""
        return not (self._untranscribed or self._tools.running)

    @property
    def is_steady(self) -> bool:
        """Whether time alone can do nothing but play the current reply."""
        has_timer = min(self._speak_at, self._unanswered.gives_up_at) < math.inf
        is_pending = has_timer or self._owed.is_due or self._held_frames
        return self.is_settled and self.responder.is_steady and not is_pending

    def last_words(self, role: events.Role, count: int = 1) -> str:
        """Return the text of a side's latest `count` items that have any."""
        items = reversed(self.conversation.items)
        texts = (text for item in items if item.role == role and (text := item.model_text))
        return " ".join(reversed([*islice(texts, count)]))

    def add_frame(self, given: AddItem) -> None:
        """A frame waits for a speculation that has a fresh picture, and follows its reply."""
        config, speculator = self._context.config, self.responder.speculator
        self._held_frames.append(given)
        has_room = len(self._held_frames) <= config.turns.max_new_pictures
        if not (speculator.speculation and self.pictures.has_new and has_room):
            if config.abilities.sees:
                speculator.drop()
            self.release_frames()

    def release_frames(self) -> None:
        while self._held_frames:
            given = self._held_frames.popleft()
            try:
                self.add_item(given)
            except RefusedError as refusal:
                self._context.emit(refusal.event(given.id))

    def add_item(self, given: AddItem) -> None:
        item_id = given.item_id or self.conversation.new_id()
        check_item(given)
        self._quota.check(given.text)
        if item_id == ROOT or item_id in self.conversation or self.responder.is_writing(item_id):
            raise RefusedError("item_create_duplicate_item_id", f"item {item_id!r} already exists")
        if given.audio is None:
            self._add_given(item := Item.written(item_id, given), given)
            self._quota.charge(item, given.text)
            if given.role == "user" and not item.is_frame:
                self._tools.take_as_parting(given.text)
            return
        buffer = self._recording(given.role, given.audio)
        item = Item(item_id, "user", True, None)
        item.set_pictures(given.images)
        self._add_given(item, given)
        self._await_words(item, Transcription(self._context, buffer, range(buffer.end)))

    def retrieve(self, item_id: str) -> None:
        item = self.responder.find_item(item_id, "item_retrieve_invalid_item_id")
        self._context.emit(events.ItemRetrieved(item.view()))

    def delete(self, item_id: str) -> None:
        self._remove(self.responder.find_item(item_id))

    def _remove(self, item: Item) -> None:
        self.responder.abandon(item)
        if transcription := self._transcripts.abandon(item):
            self._owed.note_words(transcription, need_answer=False)
        if item.id in self.conversation:
            self.conversation.remove(item)
        self._quota.refund(item)
        self.pictures.forget(item)
        if not item.is_hidden:
            self._context.emit(events.ItemDeleted(item.id))

    def add_turn(
        self, item_id: str | None, transcription: Transcription, spoken_at: float, *, answer: bool
    ) -> None:
        """Add the caller's speech. If `answer`, respond as soon as it is known to have words."""
        if item_id is None or item_id in self.conversation:
            item_id = self.conversation.new_id()
        self._add(item := Item(item_id, "user", True, None), committed=True)
        self._owed.note_turn(SpokenTurn(spoken_at, self._context.now, transcription), answer=answer)
        self._await_words(item, transcription)

    def add_silence(self, start_ms: int, end_ms: int) -> None:
        item = Item(self.conversation.new_id(), "user", True, self._context.language.silence_note)
        self._context.emit(events.TimedOut(item.id, start_ms, end_ms))
        self._add(item, committed=True)
        if self._context.answers_turns:
            self._owed.fall_due()
        else:
            self._owed.waive()

    def speculate(self, transcription: Transcription, spoken_at: float) -> None:
        speculator = self.responder.speculator
        is_idle = not (self._untranscribed or speculator.speculation or self.responder.current)
        if is_idle and self._is_worth_answering(transcription):
            turn = Item("", "user", True, transcription.text)
            turn.set_speech(transcription.pcm)
            speculator.speculate(turn, spoken_at, self._transcripts.language_after(transcription))

    def cancel(self, response_id: str | None) -> None:
        reply = self.responder.current
        if response_id is None and reply and self.reflex.spares(reply.item):
            raise nothing_to_cancel()
        self.responder.cancel(response_id)

    def truncate(self, item_id: str, played_ms: int) -> None:
        if self.reflex.spares(item := self.responder.find_item(item_id)):
            self._context.emit(events.Truncated(item_id, min(played_ms, item.sent_ms), ""))
        else:
            self.responder.truncate(item, played_ms)

    def respond(self, request: Respond) -> None:
        check_request(request)
        if not request.say or request.out_of_band:
            self._respond(request)
            return
        self._quota.check(request.say)
        earlier, self._dictated = self._dictated, self._respond(request).item
        self._quota.charge(self._dictated, request.say)
        if earlier and earlier.id not in self.conversation:  # it was cancelled before it began
            self._quota.refund(earlier)

    def yield_floor(self) -> None:
        """The caller has begun a turn. A question with no sound of an answer still stands."""
        context, settings, responder = self._context, self._context.settings, self.responder
        self.reflex.note_speech()
        self._tools.note_caller()
        for response in responder.interrupt() if settings.interruptible else ():
            if response.is_answer and not response.has_answered and context.answers_turns:
                self._owed.fall_due()
        # A flooding client's whole turn is here already, so there is no time to gain.
        is_pointless = settings.transcribe_only or context.model_leads or context.is_flooding
        if not (responder.current or is_pointless):
            responder.speculator.prefill(settings)

    def gather(self) -> None:
        """Put the transcripts and the tools' results that have come into the conversation."""
        if self._untranscribed:
            for transcription in self._transcripts.take():
                self._on_transcribed(transcription)
        if self._tools.running:
            self._tools.gather()

    def advance(self, *, floor_is_free: bool, floor_is_taken: bool, contested: bool) -> None:
        """Do whatever has become possible."""
        responder, settings = self.responder, self._context.settings
        self.gather()
        while len(self.conversation.items) > _MAX_KEPT:
            self._remove(self.conversation.items[0])
        transcribed, current = not self._untranscribed, responder.current
        # A prompt that is still to be made will have every turn.
        if settings.transcribe_only or (current and current.is_answer and not current.is_begun):
            self._owed.waive()
        if floor_is_free and self._context.now >= self._hold_at:
            waited_since = self._untranscribed[0].added_at
            self._early = self._respond(Respond())
            self._early.quiet_since = waited_since
        listening = floor_is_taken and settings.interruptible
        self.advance_responses(floor_is_free, transcribed, listening=listening, contested=contested)

    def advance_responses(
        self, floor_is_free: bool, transcribed: bool, *, listening: bool, contested: bool
    ) -> None:
        """Advance those in progress, and start one that is due. A steady session needs no more."""
        responder = self.responder
        responder.advance(transcribed=transcribed, listening=listening, contested=contested)
        if not (floor_is_free and transcribed):
            self._unanswered.note_sound()
            return
        if not responder.current and self._speak_unasked():
            responder.advance(transcribed=True, listening=False, contested=False)
        if not self._owed.is_due:
            responder.speculator.drop()

    def _speak_unasked(self) -> bool:
        """Nobody is speaking. Start whatever response is due, and return whether one was."""
        context, tools = self._context, self._tools
        if not (self._owed.is_due or tools.running):
            tools.end_if_asked()
        if context.now < self._speak_at:
            is_late = self._unanswered.give_up_if_late()
            if not (is_late and context.answers_turns and context.settings.speak):
                return False
            self._unforeseen = self._respond(Respond(tool_choice="none")).item
        elif tools.follow_up and self._owed.is_due:
            response = self._respond(tools.follow_up)
            self._unforeseen = self.reflex.answer = response.item
            if tools.is_stuck:
                tools.is_stuck = False
                response.fail("the model calls tools without end")
        elif self._owed.is_due:
            self.reflex.answer = self._respond(Respond()).item
        else:
            self._unforeseen = self._respond(Respond(say=context.settings.greeting)).item
        return True

    def _respond(self, request: Respond) -> Response:
        response = self.responder.respond(request, behind=self._unforeseen)
        self._unanswered.note_sound()
        if response.is_answer:
            self._owed.settle()
        return response

    @property
    def _hold_at(self) -> float:
        """When a slow recogniser makes us begin the answer early, for its holding phrase."""
        settings, turns = self._context.settings, self._untranscribed
        if not (turns and self._owed.awaits(turns[0].transcription) and settings.speak):
            return math.inf
        context = self._context
        if not stock_phrase(context.config, settings, "holding_phrase", context.language_tag):
            return math.inf
        if self.responder.current or settings.transcribe_only:
            return math.inf
        return turns[0].added_at + settings.holding_after_ms / 1000

    @property
    def _speak_at(self) -> float:
        """When to respond without being asked."""
        if self._owed.is_due:
            return max(self.reflex.answer_at, self._tools.follow_up_at)
        return self.greeting.due_at

    def _recording(self, role: events.Role, audio: bytes) -> InputBuffer:
        audio_format = self._context.settings.input_format
        max_s = self._context.config.turns.max_turn_s
        if role != "user":
            raise RefusedError("invalid_value", "only a user's item can be audio")
        if len(audio) > max_s * audio_format.rate_hz * audio_format.sample_bytes:
            raise RefusedError("invalid_value", f"an item may have {max_s:g} s of audio")
        buffer = InputBuffer(audio_format, is_live=False)
        buffer.append(audio)
        buffer.flush()
        return buffer

    def _add_given(self, item: Item, given: AddItem) -> None:
        if given.images:
            self.pictures.hide_if_blind(item)
        self._add(item, given.after)
        if given.images:
            self.pictures.keep(item, given.id)

    def _add(self, item: Item, after: str | None = None, *, committed: bool = False) -> None:
        previous_id = self.conversation.add(item, after)
        if item.role == "user" and not item.is_frame:
            self._context.begin_turn()
            self._owed.note_turn(None)
            self._tools.note_caller()
        self._context.emit(events.ItemAdded(item.view(), previous_id, committed))

    def _await_words(self, item: Item, transcription: Transcription) -> None:
        self.conversation.keep_speech(item, transcription.pcm)
        self._transcripts.expect(item, transcription)

    def _on_transcribed(self, transcription: Transcription) -> None:
        needs_answer = self._is_worth_answering(transcription) or bool(transcription.error)
        if needs_answer and not transcription.text:  # we cannot tell if the caller objects
            self._tools.put_off_ending()
        needs_answer &= not self._tools.take_as_parting(transcription.text)
        self._owed.note_words(transcription, need_answer=needs_answer)
        if self._early and not (needs_answer or self._untranscribed):
            self._early.fail("no words were heard in the turn")
        if needs_answer or not self._untranscribed:
            self._early = None

    def _is_worth_answering(self, transcription: Transcription) -> bool:
        """A sound in which the recogniser finds no words is not. Without one, any is."""
        return bool(transcription.text) or not self._context.config.abilities.transcribes
