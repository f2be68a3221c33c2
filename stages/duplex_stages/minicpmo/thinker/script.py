"""Instructions, a voice and messages are laid out as the sequence that the Thinker reads."""

import re
from collections.abc import Sequence
from itertools import chain

from duplex.stage.payloads import CLIP_RATE_HZ, LISTEN_RATE_HZ, AudioPart, Message, Part, Voice
from duplex_stages.minicpmo.thinker.entries import Entry, MediaEntry, SlicedPicture, heard
from duplex_stages.minicpmo.vision.slicing import TILE_EMBEDDINGS
from duplex_stages.minicpmo.vocabulary import MiniCPMVocabulary

Passage = tuple[Entry, ...]

# The wordings that the model was trained with.
_CALL_INSTRUCTIONS = "Streaming Omni Conversation."
_BEFORE_VOICE = "Clone the voice in the provided audio prompt."
_AFTER_VOICE = "As an assistant, you will speak using this voice style."
_NO_THINKING = "<think>\n\n</think>\n\n"


class Script:
    """A `Script` writes each part of a prompt in the layout that the model was trained on."""

    def __init__(self, vocabulary: MiniCPMVocabulary, default_clip: bytes, max_slices: int) -> None:
        self._encode = vocabulary.encode
        self._marks = vocabulary.marks
        self._default_clip, self._max_slices = default_clip, max_slices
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
        if message.role == "assistant":
            _, *reply = self.reply_opening(is_spoken=is_spoken)
            ending = [self._marks.tts_eos] * is_spoken
            return self._closed(*reply, *self._text(message.text), *ending)
        newline = self._encode("\n")
        lines = ((*newline, *self._part(part)) for part in message.parts)
        return self._closed(*self._encode(message.role), *chain(*lines))

    def turns(self, messages: Sequence[Message], *, is_spoken: bool) -> list[Passage]:
        """The model knows no tools, so calls and their results are left out."""
        said = (each for each in messages if each.role != "tool" and each.parts)
        return [self.turn(message, is_spoken=is_spoken) for message in said]

    def picture(self, picture: SlicedPicture, *, row_break: str = "") -> Passage:
        """The overview comes first. In a message, a newline stands between rows of slices."""
        marks, grid = self._marks, picture.grid

        def tile(index: int) -> list[MediaEntry]:
            first = index * TILE_EMBEDDINGS
            return [MediaEntry(picture, first + at) for at in range(TILE_EMBEDDINGS)]

        entries: list[Entry] = [marks.image_start, *tile(0), marks.image_end]
        for cell in range(grid.tiles - 1):
            if cell and cell % grid.columns == 0:
                entries += self._encode(row_break)
            entries += [marks.slice_start, *tile(1 + cell), marks.slice_end]
        return tuple(entries)

    def _part(self, part: Part) -> Sequence[Entry]:
        if isinstance(part, str):
            return self._text(part)
        if isinstance(part, AudioPart):
            return self._audio(part.data, LISTEN_RATE_HZ)
        return self.picture(SlicedPicture.of(part, self._max_slices), row_break="\n")

    def _audio(self, pcm: bytes, rate_hz: int) -> Passage:
        return self._marks.audio_start, *heard(pcm, rate_hz), self._marks.audio_end

    def _text(self, text: str) -> list[int]:
        """Tags such as <think> are not special to the tokenizer. Cut in two, they stay text."""
        return [*chain.from_iterable(map(self._encode, self._inside_tags.split(text)))]

    def _sample(self, voice: Voice) -> Passage:
        clip = voice.clip or self._default_clip
        return self._audio(clip, CLIP_RATE_HZ) if clip else ()

    def _closed(self, *entries: Entry) -> Passage:
        return self._marks.im_start, *entries, self._marks.im_end, *self._encode("\n")
