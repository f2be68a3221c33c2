"""Writing many replies at once, token by token, with each session's KV kept between turns."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from tokenizers.decoders import DecodeStream

from duplex.pipeline.payloads import Message, Prompt
from duplex.pipeline.stage import EndReason, StageError
from stages.cascade.chat import Chat
from stages.cascade.llm import DecoderConfig
from stages.hub import ModelFiles
from stages.nn.batcher import Batcher
from stages.nn.decoder import Decoder
from stages.nn.linear import place
from stages.nn.sampling import penalise_, sample
from stages.nn.slots import Row


@dataclass(eq=False)
class Draft:
    """A reply being written. The row holds the KV of the first `len(row)` tokens."""

    prompt: Prompt
    tokens: list[int]
    row: Row
    reply_start: int
    max_tokens: int
    generator: random.Random
    text: DecodeStream = field(default_factory=lambda: DecodeStream(skip_special_tokens=True))
    ended: EndReason | None = None
    error: str | None = None


class Writer:
    def __init__(self, config: DecoderConfig) -> None:
        torch.set_num_threads(config.threads)
        self._config = config
        placement = place(config.device, config.dtype, config.quantization)
        files = ModelFiles(config.model)
        self._decoder = Decoder.load(files, placement)
        self._chat = Chat(files)
        if config.context_tokens > (longest := self._decoder.shape.max_position_embeddings):
            raise StageError(f'context_tokens is more than the {longest} of "{config.model}"')
        self._batcher = Batcher(self._decoder, config.cache_tokens)
        self._batcher.capture_graphs(config.batch_size, config.context_tokens)
        self._shelf: dict[int, Draft] = {}  # each session's last draft, longest idle first

        warm_up = self.begin(0, Prompt([Message("user", "Hello.")], max_tokens=3), 0)
        while not warm_up.ended:
            self.step([warm_up])
        warm_up.row.truncate(0)

    def begin(self, session: int, prompt: Prompt, seed: int) -> Draft:
        """Start a reply on the longest prefix that the session's last one has in common with it."""
        context, most = self._config.context_tokens, self._config.sampling.max_tokens
        messages = self._chat.fit(prompt.messages, context - most)
        tokens = self._chat.encode(messages, answer=prompt.max_tokens != 0)
        if len(tokens) >= context:
            raise StageError(
                f"with these instructions the prompt takes {len(tokens)} tokens, and the "
                f"language model's context_tokens is {context}"
            )
        row = Row(self._batcher.pool)
        if last := self._shelf.get(session):
            # The last token is read again in any case, for the logits that follow it.
            known = zip(last.tokens[: len(last.row)], tokens[:-1], strict=False)
            differs = (at for at, (old, new) in enumerate(known) if old != new)
            row = last.row.fork(next(differs, min(len(last.row), len(tokens) - 1)))
        wanted = most if prompt.max_tokens is None else prompt.max_tokens
        max_tokens = min(wanted, context - len(tokens))
        return Draft(prompt, tokens, row, len(tokens), max_tokens, random.Random(seed))

    @torch.inference_mode()
    def step(self, drafts: Sequence[Draft]) -> list[str]:
        """Advance the drafts, the earlier ones first if not all can. Return each one's new text."""
        unread = self._plan(drafts)
        texts = dict.fromkeys(drafts, "")
        if unread:
            flat = [token for tokens in unread.values() for token in tokens]
            embeddings = self._decoder.embed(
                torch.tensor(flat, device=self._decoder.placement.device)
            )
            hidden = self._batcher.step(
                [draft.row for draft in unread], embeddings.split([*map(len, unread.values())])
            )
            caught_up = {
                draft: states[-1]
                for draft, states in zip(unread, hidden, strict=True)
                if len(draft.row) == len(draft.tokens)
            }
            for draft in [draft for draft in caught_up if draft.max_tokens == 0]:
                draft.ended = "complete"
                del caught_up[draft]
            if caught_up:
                for draft, token in zip(caught_up, self._choose(caught_up), strict=True):
                    texts[draft] = self._append(draft, token)
        return list(texts.values())

    def shelve(self, session: int, draft: Draft) -> None:
        """Keep a draft's KV for the session's next prompt, however the draft ended."""
        self.forget(session)
        self._shelf[session] = draft

    def forget(self, session: int) -> None:
        if draft := self._shelf.pop(session, None):
            draft.row.truncate(0)

    def _plan(self, drafts: Sequence[Draft]) -> dict[Draft, list[int]]:
        """The tokens that each draft reads in this step: its last, or a share of its prompt."""
        unread: dict[Draft, list[int]] = {}
        prefill, slots = self._config.prefill_tokens, 0
        for draft in drafts:
            count = len(draft.tokens) - len(draft.row)
            if count > 1:
                count = min(count, prefill)
                prefill -= count
            while self._batcher.pool.free < slots + count and self._shelf:
                self.forget(next(iter(self._shelf)))
            if self._batcher.pool.free < slots + count:
                draft.error = "replies in progress have filled the language model's cache_tokens"
            elif count:
                unread[draft] = draft.tokens[len(draft.row) :][:count]
                slots += count
        return unread

    def _choose(self, hidden: dict[Draft, torch.Tensor]) -> list[int]:
        sampling = self._config.sampling
        logits = self._decoder.logits(torch.stack(list(hidden.values())))
        replies = [draft.tokens[draft.reply_start :] for draft in hidden]
        penalise_(logits, replies, sampling.repetition_penalty)
        return sample(
            logits,
            [draft.generator for draft in hidden],
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
        ).tolist()

    def _append(self, draft: Draft, token: int) -> str:
        if token in self._chat.stop_tokens:
            draft.ended = "complete"
            return ""
        draft.tokens.append(token)
        if len(draft.tokens) - draft.reply_start == draft.max_tokens:
            draft.ended = "length"
        return draft.text.step(self._chat.tokenizer, token) or ""
