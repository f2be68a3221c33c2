"""The writer decodes many replies at once, and keeps each session's KV between turns."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple, Self

from msgspec.structs import replace

from duplex.stage.contract import StageError
from duplex.stage.payloads import Message, Payload, Prompt
from duplex_stages.derived import contents
from duplex_stages.hub import ModelFiles
from duplex_stages.llm.chat.template import Chat
from duplex_stages.llm.chat.tool_calls import CallSplitter
from duplex_stages.llm.local.composer import Composer
from duplex_stages.llm.local.config import DecoderConfig
from duplex_stages.llm.local.draft import Draft
from duplex_stages.llm.local.ending import EndOfTurnScorer
from duplex_stages.llm.local.engine import Engine, load_engine
from duplex_stages.logits import Logits
from duplex_stages.nn.prefix_cache import PrefixCache
from duplex_stages.nn.shape import DecoderShape
from duplex_stages.nn.tensor_files import Arrays
from duplex_stages.prefixes import common_length


def fetch(config: DecoderConfig) -> list[Path]:
    """Open every file that a `Writer` reads, and convert the weights if it needs that."""
    from duplex_stages.nn.int8.conversion import can_convert, converted  # `make gpu` has no ONNX

    files = ModelFiles(config.model)
    shape = DecoderShape.read(files)
    for read in (Chat, Arrays):
        read(files)
    if config.is_int8 and (can_convert(shape) or config.quantization == "int8"):
        return files.used + contents(converted(config.model, repair=True).parent)
    return files.used


class LanguageModel(NamedTuple):
    """A `LanguageModel` is what a `Writer` writes with. Its engine is loaded for a context."""

    shape: DecoderShape
    chat: Chat
    load_engine: Callable[[int], Engine]

    @classmethod
    def read(cls, config: DecoderConfig) -> Self:
        shape = DecoderShape.read(files := ModelFiles(config.model))
        return cls(shape, Chat(files), partial(load_engine, config, shape))


class Writer:
    """A `Writer` owns the decoder and its prefix cache, and advances drafts in one batch."""

    def __init__(self, config: DecoderConfig, model: LanguageModel | None = None) -> None:
        self._config = config
        shape, self._chat, load = model or LanguageModel.read(config)
        longest = shape.max_position_embeddings
        self._context = config.context_tokens or min(longest, config.cache_tokens)
        if self._context > longest:
            raise StageError(f'context_tokens is more than the {longest} of "{config.model}"')
        if self._context < 2 * config.sampling.max_tokens:
            raise StageError(f"sampling.max_tokens is over half of a context of {self._context}")
        self._ending = EndOfTurnScorer(self._chat)
        self._composer = Composer(self._chat, shape.vocab_size, config.min_tokens)
        self.engine = load(self._context)
        self._prefix_cache = PrefixCache(self.engine.pool)

        self._open: list[Draft] = []
        self._run(Prompt([Message("user", "Hello.")], max_tokens=3)).row.truncate(0)

    def keep_ready(self, opening: Prompt) -> None:
        """Read the instructions and tools that calls begin with, and keep their KV for good."""
        if opening.messages or opening.tools:
            turn = Message("user", "")  # some templates write nothing, or no tools, without one
            draft = self._run(replace(opening, messages=[*opening.messages, turn]))
            length = common_length(self._chat.preamble(opening), draft.tokens)
            self._prefix_cache.pin(tuple(draft.tokens[:length]), draft.row)
            draft.row.truncate(0)

    def _run(self, prompt: Prompt) -> Draft:
        draft = self.begin(0, prompt, 0)
        while not draft.ended:
            self.step([draft])
        self._open.remove(draft)
        return draft

    def begin(self, session: int, prompt: Prompt, seed: int) -> Draft:
        """Start a reply on the longest prefix whose KV is at hand."""
        context, limit = self._context, self._config.sampling.max_tokens
        tokens = self._chat.encode_within(prompt, context - limit, self._config.history_tokens)
        last_word = self._ending.last_word(prompt, tokens)
        known = tokens
        if prompt.max_tokens != 0:  # the last token is read again, for the logits that follow it
            known = tokens[: last_word or -1]
        # Reading ahead may be of the instructions alone, and the rest is still wanted after it.
        is_turn = any(message.role != "system" for message in prompt.messages)
        if is_turn and not prompt.aside:
            self._prefix_cache.rewind(session, known)
        row = self._prefix_cache.fork(session, known)
        wanted = limit if prompt.max_tokens is None else prompt.max_tokens
        draft = Draft(
            session,
            prompt,
            tokens,
            row,
            reply_start=len(tokens),
            max_tokens=min(wanted, context - len(tokens)),
            sampling=self._config.sampling,
            generator=random.Random(seed),
            spell=self._chat.detokenizer(),
            splitter=CallSplitter(prompt.tools, in_reasoning=self._chat.opens_thought),
            cached_tokens=len(row),
            speech_end=len(tokens),
            last_word=last_word,
        )
        try:
            self._composer.begin(draft)
        except BaseException:
            row.truncate(0)
            raise
        self._open.append(draft)
        return draft

    def step(self, drafts: Sequence[Draft]) -> list[list[Payload]]:
        """Advance the drafts, the earlier ones first if not all can. Return what each one gives."""
        running = [draft for draft in drafts if not (draft.ended or draft.error)]
        if pieces := self._plan(running):
            last_words, next_tokens = self._read(pieces)
            for draft, logits in last_words.items():
                draft.outbox.append(self._ending.completeness(logits))
                draft.last_word = None
            for draft, rows in next_tokens.items():
                self._write(draft, rows, pieces[draft][1:] if len(rows) > 1 else [])
        for draft in running:
            if not (draft.unread or draft.max_tokens or draft.error):
                draft.ended = "complete"
        return [draft.take_outbox() for draft in drafts]

    def release(self, session: int, draft: Draft) -> None:
        """Keep a draft's KV for the session's next prompt, however the draft ended."""
        self._open.remove(draft)
        # The server itself sends the start of an agent's instructions, to which each call adds.
        if draft.prompt.max_tokens == 0 and not draft.prompt.session:
            head = common_length(self._chat.head(draft.prompt), draft.tokens)
            self._prefix_cache.share(tuple(draft.tokens[:head]), draft.row)
        shared = common_length(self._chat.preamble(draft.prompt), draft.tokens)
        self._prefix_cache.keep(session, draft.tokens, draft.row, shared, aside=draft.prompt.aside)

    def forget(self, session: int) -> None:
        self._prefix_cache.forget(session)

    def _plan(self, drafts: Sequence[Draft]) -> dict[Draft, list[int]]:
        """The tokens that each draft reads in this step: its last and guesses, or some prompt."""
        unread: dict[Draft, list[int]] = {}
        prefill, slots = self._config.prefill_tokens, 0
        for draft in drafts:
            piece = draft.tokens[len(draft.row) :]
            if len(piece) > 1:
                piece = piece[: _piece_length(len(piece), prefill)]
                prefill -= len(piece)
            elif piece:
                piece += draft.guesses(self._config.max_guesses)
            while not (draft.error or self._prefix_cache.make_room(slots + len(piece))):
                slots -= len(unread.pop(self._evict(), ()))
            if piece and not draft.error:
                unread[draft] = piece
                slots += len(piece)
        return unread

    def _read(
        self, pieces: dict[Draft, list[int]]
    ) -> tuple[dict[Draft, Logits], dict[Draft, list[Logits]]]:
        """Return the logits after callers' last words, and after drafts' ends and their guesses."""
        last_words, ends, start = {}, {}, 0
        for draft, piece in pieces.items():
            if draft.last_word is not None and draft.last_word < len(draft.row) + len(piece):
                last_words[draft] = start + draft.last_word - len(draft.row)
            if len(piece) >= draft.unread and draft.max_tokens:
                ends[draft] = range(start + draft.unread - 1, start + len(piece))
            start += len(piece)
        wanted = [*last_words.values(), *chain(*ends.values())]
        logits = iter(self.engine.step([draft.row for draft in pieces], [*pieces.values()], wanted))
        after_words = {draft: next(logits) for draft in last_words}
        return after_words, {draft: [next(logits) for _ in at] for draft, at in ends.items()}

    def _write(self, draft: Draft, rows: Sequence[Logits], guesses: Sequence[int]) -> None:
        """Draw a token as ever. If it was guessed, the logits for the next are at hand already."""
        try:
            for logits, guess in zip_longest(rows, guesses):
                read = len(draft.tokens)
                self._composer.add_token(draft, logits)
                if draft.ended or draft.guide or draft.tokens[read:] != [guess]:
                    break
        except StageError as error:
            draft.error = str(error)
        finally:
            draft.row.truncate(min(len(draft.row), read))

    def _evict(self) -> Draft:
        """Fail the newest draft of the session that holds the most KV, and free what it holds."""
        held = Counter[int]()
        for draft in (drafts := [draft for draft in self._open if not draft.error]):
            held[draft.session] += len(draft.row)
        victim = max(reversed(drafts), key=lambda draft: held[draft.session])
        victim.error = "replies in progress have filled the language model's cache_tokens"
        victim.row.truncate(0)
        return victim


def _piece_length(unread: int, budget: int) -> int:
    """How much of a prompt to read. This may exceed the budget by two, to leave no token alone.

    A lone token is rounded differently, and it depends on the neighbours where the budget ends.
    """
    if budget <= 0:
        return 0
    return unread if unread <= max(2, budget) + 1 else max(2, budget)
