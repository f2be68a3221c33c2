"""From instructions, a voice and messages to the sequence that the Thinker reads. No tensors."""

import re
from collections.abc import Sequence
from itertools import chain

from duplex.pipeline.payloads import CLIP_RATE_HZ, LISTEN_RATE_HZ, Message, Voice
from duplex.pipeline.stage import StageError
from stages.minicpmo.thinker.entries import Entry, heard
from stages.minicpmo.vocabulary import Vocabulary

Passage = tuple[Entry, ...]

# The wordings that the model was trained with.
_CALL_INSTRUCTIONS = "Streaming Omni Conversation."
_BEFORE_VOICE = "Clone the voice in the provided audio prompt."
_AFTER_VOICE = "As an assistant, you will speak using this voice style."
_NO_THINKING = "<think>\n\n</think>\n\n"


class Script:
    def __init__(self, vocabulary: Vocabulary, default_clip: bytes) -> None:
        self._encode = vocabulary.encode
        self._marks = vocabulary.marks
        self._default_clip = default_clip
        added = vocabulary.tokenizer.get_added_tokens_decoder().values()
        tags = [re.escape(each.content[1:]) for each in added if not each.special]
        self._inside_tags = re.compile(f"(?<=<)(?={'|'.join(tags) or '(?!)'})")

    def call_preamble(self, instructions: str, voice: Voice) -> Passage:
        text, sample = f"system\n{instructions or _CALL_INSTRUCTIONS}", self._sample(voice)
        opening = self._text(f"{text}\n" if sample else text)
        return self._marks.im_start, *opening, *sample, self._marks.im_end

    def reply_preamble(self, instructions: str, voice: Voice | None) -> Passage:
        if voice and (sample := self._sample(voice)):
            after = self._text(f"\n{_AFTER_VOICE}\n{instructions}".rstrip())
            return self._closed(*self._text(f"system\n{_BEFORE_VOICE}\n"), *sample, *after)
        return self._closed(*self._text(f"system\n{instructions}")) if instructions else ()

    def reply_opening(self, *, is_spoken: bool) -> Passage:
        opening = self._marks.im_start, *self._encode(f"assistant\n{_NO_THINKING}")
        return (*opening, self._marks.tts_bos) if is_spoken else opening

    def turn(self, message: Message, *, is_spoken: bool) -> Passage:
        """A past reply stands as it was written, so that its KV serves again."""
        return self._framed(message, *self._content(message), is_spoken=is_spoken)

    def latest_turns(
        self, messages: Sequence[Message], room: int, first: Passage, *, is_spoken: bool
    ) -> list[Passage]:
        """As many as fit, but for tool calls and results.

        Dropping a turn spoils the KV of all that follow. So half go at once, and the `first` that
        was kept last time stays the first for as long as it can.
        """
        turns: list[Passage] = []
        askers: list[bool] = []
        used = 0
        for message in reversed(messages):
            if message.role == "tool" or not (message.text or message.pcm):
                continue
            turn = self.turn(message, is_spoken=is_spoken)
            if used + len(turn) > room:
                break
            used += len(turn)
            turns.insert(0, turn)
            askers.insert(0, message.role == "user")
        else:
            return turns
        if not turns:
            return [self._shortened(message, room, is_spoken=is_spoken)]
        if first in turns:
            return turns[turns.index(first) :]
        while len(turns) > 1 and (used > room // 2 or not askers[0]):
            used -= len(turns.pop(0))
            del askers[0]
        return turns

    def _shortened(self, message: Message, room: int, *, is_spoken: bool) -> Passage:
        """It loses its oldest speech and words. Refused, it would be joined to all that follow."""
        left = room - len(self._framed(message, [], [], is_spoken=is_spoken))
        if left < 2:
            raise StageError("the Thinker's context_tokens leaves no room for a message")
        speech, words = self._content(message)
        speech = speech[-max(left // 2, left - len(words)) :]
        words = words[len(speech) - left :]
        return self._framed(message, speech, words, is_spoken=is_spoken)

    def _content(self, message: Message) -> tuple[Sequence[Entry], list[int]]:
        return heard(message.pcm, LISTEN_RATE_HZ), self._text(message.text)

    def _framed(
        self, message: Message, speech: Sequence[Entry], words: list[int], *, is_spoken: bool
    ) -> Passage:
        marks = self._marks
        if message.role == "assistant":
            _, *opening = self.reply_opening(is_spoken=is_spoken)
            return self._closed(*opening, *words, *[marks.tts_eos] * is_spoken)
        opening = [*self._encode(f"{message.role}\n")]
        if message.pcm:
            opening += [marks.audio_start, *speech, marks.audio_end]
            opening += self._encode("\n" if message.text else "")
        return self._closed(*opening, *words)

    def _text(self, text: str) -> list[int]:
        """Tags such as <think> are not special to the tokenizer. Cut in two, they stay text."""
        return [*chain.from_iterable(map(self._encode, self._inside_tags.split(text)))]

    def _sample(self, voice: Voice) -> Passage:
        clip = voice.clip or self._default_clip
        if not clip:
            return ()
        return self._marks.audio_start, *heard(clip, CLIP_RATE_HZ), self._marks.audio_end

    def _closed(self, *entries: Entry) -> Passage:
        return self._marks.im_start, *entries, self._marks.im_end, *self._encode("\n")
