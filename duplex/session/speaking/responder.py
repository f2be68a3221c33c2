"""Responses wait in one queue for the agent's voice."""

import math

from duplex.session import events
from duplex.session.context import Context
from duplex.session.events import RefusedError, Respond
from duplex.session.history.conversation import Conversation, Item
from duplex.session.history.prompting import Draft, Prompter, fault_of, voice_for
from duplex.session.languages.choice import session_tag
from duplex.session.listening.loudspeaker import Loudspeaker
from duplex.session.speaking.owed import OwedAnswer, SpokenTurn
from duplex.session.speaking.response import Response, State
from duplex.session.speaking.source import Source
from duplex.session.speaking.speculation import Speculator
from duplex.session.speaking.tools import ToolRunner
from duplex.stage.payloads import Say, Text, Voice

_MAX_RESPONSES = 16


class Responder:
    """The `Responder` begins, advances and cancels a session's responses.

    There is one voice, so they are delivered in the order asked for. Only asides overlap.
    """

    def __init__(self, context: Context, conversation: Conversation, owed: OwedAnswer) -> None:
        self._context = context
        self._conversation = conversation
        self._owed = owed
        self._prompter = Prompter(context, conversation)
        self.speculator = Speculator(context, conversation, self._prompter)
        self.tools = ToolRunner(context, conversation, owed)
        self.speaker = Loudspeaker()
        self.current: Response | None = None
        """This response has the voice, or is about to."""
        self._queue: list[Response] = []
        self._last: Response | None = None  # the last to have had the voice
        self._cancelled: Response | None = None

    @property
    def has_responded(self) -> bool:
        return self._last is not None

    @property
    def is_speaking(self) -> bool:
        """Whether a response has begun to sound, and has more to say than its last syllable."""
        current = self.current
        return bool(current and current.item.sent_ms and not current.is_nearly_over)

    @property
    def is_uninterruptible(self) -> bool:
        return bool(self.current and self.current.request.uninterruptible)

    @property
    def is_steady(self) -> bool:
        """Whether there is no response, or only one, which has the voice and has begun."""
        return all(each is self.current and each.is_begun for each in self._queue)

    @property
    def wake_at(self) -> float:
        return min([each.wake_at for each in self._queue]) if self._queue else math.inf

    def find_item(self, item_id: str, code: str = "item_not_found") -> Item:
        """Clients may also name a response that is out of band, or has no place yet."""
        aside = self._last if self._last and self._last.request.out_of_band else None
        for response in (*self._queue, aside):
            if response and response.item.id == item_id and item_id not in self._conversation:
                return response.item
        return self._conversation.find(item_id, code)

    def is_writing(self, item_id: str) -> bool:
        return any(each.item.id == item_id for each in self._queue)

    def respond(self, request: Respond, *, behind: Item | None) -> Response:
        """Queue a response. It may wait `behind` that item's, which the client could not foresee.

        It may also follow up a response that has called a tool and is still being played. Clients
        keep track of one response at a time, so they are told of it only when that one has ended.
        """
        if self._context.settings.transcribe_only:
            raise RefusedError("invalid_value", "a transcription session gives no responses")
        active = None if request.out_of_band else next(reversed(self._in_band), None)
        follows_up = active is not None and active.has_called
        if active and active.item is not behind and not follows_up:
            raise RefusedError(
                "conversation_already_has_active_response",
                f"response {active.id} is still in progress: wait for it to end, or cancel it",
            )
        if request.out_of_band and len(self._queue) >= _MAX_RESPONSES:
            raise RefusedError("too_many_responses", f"{_MAX_RESPONSES} are already in progress")
        response = self._enqueue(request, self._owed.turn)
        if not follows_up:
            response.start()
        return response

    def relay(self, source: Source) -> None:
        """Deliver what a leading model has begun to say. No other response has the voice."""
        self._last = response = self._enqueue(Respond(speak=True), None)
        response.start()
        response.follow(source)

    def cancel(self, response_id: str | None) -> None:
        named = next((each for each in self._queue if each.id == response_id), None)
        known = [each for each in self._in_band if each.state is not State.QUEUED]
        if (response := named if response_id else next(reversed(known), self.current)) is None:
            raise nothing_to_cancel()
        self._cancel(response, "client_cancelled")

    def clear_output(self) -> None:
        latest = self.current or self._last
        for response in self._queue:
            if response.item.spoken:
                self._cancel(response, "client_cancelled")
        self._context.emit(events.OutputCleared(latest.id if latest else None))

    def interrupt(self) -> list[Response]:
        """The caller has taken the floor. Return the responses that this has ended."""
        ended = [
            each for each in self._queue if not (each.is_aside or each.request.uninterruptible)
        ]
        for response in ended:
            self._cancel(response, "turn_detected")
        return ended

    def cancel_all(self, reason: str) -> None:
        for response in self._queue:
            self._cancel(response, reason)

    def abandon(self, item: Item, played_ms: int | None = None) -> None:
        """Stop the response that makes this item. No ack that is still to come will change it."""
        for response in self._queue:
            if response.item is item:
                self._cancel(response, "client_cancelled", played_ms)
        if self._cancelled and self._cancelled.item is item:
            self._cancelled = None

    def truncate(self, item: Item, played_ms: int) -> None:
        if not (item.role == "assistant" and item.spoken):
            raise RefusedError("invalid_value", f"item {item.id!r} is not a spoken reply")
        played_ms = min(played_ms, item.sent_ms)
        self.abandon(item, played_ms)
        item.keep_heard(played_ms)
        self._context.emit(events.Truncated(item.id, played_ms, item.text or ""))

    def acknowledge(self, ack: events.Played) -> None:
        """Only an ack from a later epoch says where the playing of a cancelled response stopped."""
        cut, self._context.client_acks = self._cancelled, True
        if self.current and self.current.id == ack.response_id:
            self.current.acknowledge(ack.played_ms)
        elif cut and cut.id == ack.response_id and ack.epoch > cut.epoch:
            self.truncate(cut.item, ack.played_ms)

    def advance(self, *, transcribed: bool, listening: bool, contested: bool) -> None:
        """A prompt waits until all turns are `transcribed`, and while we are `listening` to one.

        It waits for the agent's tools too, or the model might call them a second time.
        """
        listening_or_running = listening or self.tools.running
        for response in self._queue:
            aside = response.is_aside
            if aside or response is self.current:
                response.start()
                if response.state is State.WAITING and (
                    response.request.say or (transcribed and (aside or not listening_or_running))
                ):
                    self._begin(response)
                response.advance(contested=contested and not aside, listening=listening)
                while response.calls_to_run:
                    self.tools.run(response, response.calls_to_run.popleft())
                if response.state is State.ENDED:
                    self._remove(response)

    @property
    def _in_band(self) -> list[Response]:
        return [each for each in self._queue if not each.request.out_of_band]

    def _begin(self, response: Response) -> None:
        if self._context.model_leads:
            # A refusal would end the call for clients that ask as a matter of course.
            response.fail("this model hears only audio, and decides for itself when to speak")
            return
        response.take_place()
        ask = self._ask_for(response)
        prompt = ask.prompt if isinstance(ask, Draft) else None
        if not response.is_aside:
            self._last = response
        if response.is_answer:  # its prompt has every turn and every result so far
            self._conversation.note_seen()
            self._owed.waive()
            self.tools.follow_up, self.tools.is_stuck = None, False
        turn = self._owed.take_turn() if response.is_answer else None
        if turn and turn.transcription.error:
            response.fail(f"the turn could not be transcribed: {turn.transcription.error}")
        elif prompt and (fault := fault_of(prompt)):
            response.fail(fault)
        else:
            if not (prompt and prompt.tools):  # with tools, there may be only calls
                response.announce_message()
            since, aside = response.awaited_since, response.is_aside
            response.follow(self.speculator.generate(ask, since, aside=aside))

    def _ask_for(self, response: Response) -> Draft | Say | Text:
        """Return what to ask of the models."""
        context, request, settings = self._context, response.request, response.settings
        clone = Voice() if request.voice else context.clone
        if request.say:
            if request.say == context.config.session.greeting:
                language = session_tag(context.config.session)  # whatever the caller speaks
            else:
                language = session_tag(settings, context.spoken_language)
            voice = voice_for(settings, clone, language)
            return Say(request.say, voice) if voice else Text(request.say)
        own_instructions = context.instructions(settings) != context.instructions(context.settings)
        aside = request.out_of_band or own_instructions or response.given is not None
        return self._prompter.draft(
            settings, clone, items=response.given, aside=aside, out_of_band=request.out_of_band
        )

    def _cancel(self, response: Response, reason: str, played_ms: int | None = None) -> None:
        """A follow-up that the client has not been told of ends with the response before it."""
        if response.state is State.ENDED:
            return
        if response.item.sent_ms:
            self._cancelled = response
        self._remove(response)
        response.cancel(reason, played_ms)
        if reason == "client_cancelled" and not response.is_aside:
            self.tools.note_cancel()
        for follow_up in self._queue if response.has_called else ():
            if follow_up.state is State.QUEUED:
                self._cancel(follow_up, reason)

    def _enqueue(self, request: Respond, turn: SpokenTurn | None) -> Response:
        response = Response(self._context, self._conversation, self.speaker, request, turn)
        self._set_queue([*self._queue, response])
        return response

    def _remove(self, response: Response) -> None:
        self._set_queue([each for each in self._queue if each is not response])

    def _set_queue(self, queue: list[Response]) -> None:
        """The list is replaced, never changed, so that a loop over it may end responses."""
        self._queue = queue
        self.current = next((each for each in queue if not each.is_aside), None)


def nothing_to_cancel() -> RefusedError:
    return RefusedError("response_cancel_not_active", "no such response is in progress")
