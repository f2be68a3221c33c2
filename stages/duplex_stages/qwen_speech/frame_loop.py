"""The frame loop advances many utterances together, each by one frame or a piece of its prompt.

After its prompt, each position of an utterance is the sum of two tracks:

    text:   t1    t2       t3       ...  EOS  PAD  PAD ...
    codes:  bos   frame 1  frame 2  ...

The code track may begin with more given rows than `bos`, such as the frames of a voice's clip. PAD
never comes before EOS, so an utterance whose next token has not been written sits the step out.
"""

import random
from collections import deque
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from duplex.stage.contract import InputError
from duplex_stages.nn.paged.batcher import Batcher
from duplex_stages.nn.paged.slots import Row
from duplex_stages.nn.sampling import DRAW_BITS
from duplex_stages.qwen_speech.config import CodeSampling, TalkerSampling
from duplex_stages.qwen_speech.talker import NOT_FINITE, Controls, Talker

Ending = Literal["complete", "length", "not finite"]
MAX_NEW_POSITIONS = 256  # of one row in a step, so that a long prompt delays no one's frames much


class TalkerRow:
    """A `TalkerRow` is one utterance. Its owner feeds it text, and may set its limits."""

    def __init__(
        self, kv: Row, prompt: Tensor, codes: Tensor, controls: Controls, seed: int | str
    ) -> None:
        self.kv = kv
        self.frames = 0  # how many have been drawn
        self.min_frames = 0
        self.max_frames = 2**31
        self.ending: Ending | None = None
        """Why it is over. "length" means `max_frames`, or the end of the context."""
        self._controls, self._random = controls, random.Random(seed)
        self._prompt = deque(prompt.unbind())
        self._codes = deque(codes.unbind())
        self._text: deque[Tensor] = deque()
        self._pad: Tensor | None = None

    def feed(self, text: Tensor) -> None:
        """Queue rows of text: [tokens, width]."""
        self._text += text.unbind()

    def end_text(self, pad: Tensor) -> None:
        """Follow the text, whose EOS has been fed, with this row [width] for ever.

        The speech cannot end before all the text has been read, as it would lose words.
        """
        self._pad = pad

    @property
    def is_ready(self) -> bool:
        return not self.ending and bool(self._prompt or self._text or self._pad is not None)

    def _next_positions(self) -> Tensor:
        taken = [self._prompt.popleft() for _ in range(min(len(self._prompt), MAX_NEW_POSITIONS))]
        while self._codes and len(taken) < MAX_NEW_POSITIONS:
            if (text := self._text.popleft() if self._text else self._pad) is None:
                break
            taken.append(self._codes.popleft() + text)
        return torch.stack(taken)

    def _next_controls(self) -> Controls:
        controls, has_read_all = self._controls, self._pad is not None and not self._text
        controls.may_end[0] = has_read_all and self.frames >= self.min_frames
        controls.draws[:] = [self._random.getrandbits(DRAW_BITS) for _ in controls.draws]
        return controls


class FrameLoop:
    """A `FrameLoop` has a whole context of KV for each of its Talker's rows."""

    def __init__(self, talker: Talker, context: int, kept_positions: int = 0) -> None:
        """There are `kept_positions` more, for the owner to hold in forks of a row's `kv`."""
        self.talker, self.context = talker, context
        self.batcher = Batcher(talker.backbone, talker.rows * context + kept_positions)
        self.batcher.capture_graphs(talker.rows, context)
        self._rows: set[TalkerRow] = set()
        blank = talker.embed([0])
        row = self.join(blank, blank, TalkerSampling(), CodeSampling(), seed=0)  # to warm up
        row.feed(talker.embed([0, 0]))
        while row.is_ready:
            self.step([row])
        self.leave(row)

    @property
    def has_room(self) -> bool:
        return len(self._rows) < self.talker.rows

    def join(
        self,
        prompt: Tensor,
        codes: Tensor,
        sampling: TalkerSampling,
        predictor_sampling: CodeSampling,
        seed: int | str,
        kept: Row | None = None,
    ) -> TalkerRow:
        """Begin an utterance with `prompt` and the given rows of its code track, both [n, width].

        `kept` holds the KV of what comes before the prompt, and from now on belongs to the row.
        Raises `InputError` if all this leaves no room to speak.
        """
        assert self.has_room
        kv = self.batcher.pool.new_row() if kept is None else kept
        if (size := len(kv) + len(prompt) + len(codes)) >= self.context:
            kv.truncate(0)
            raise InputError(
                f"the Talker's prompt takes {size} positions, but its context_tokens is "
                f"{self.context}"
            )
        controls = Controls(self.talker, sampling, predictor_sampling)
        self._rows.add(row := TalkerRow(kv, prompt, codes, controls, seed))
        return row

    def leave(self, row: TalkerRow) -> None:
        row.kv.truncate(0)
        self._rows.remove(row)

    @torch.inference_mode()
    def step(self, rows: Sequence[TalkerRow]) -> dict[TalkerRow, list[int]]:
        """Advance rows that are ready. Return the frame of each that drew one, and set endings."""
        states = self.batcher.step(
            [row.kv for row in rows], [row._next_positions() for row in rows]
        )
        drawing = {row: each[-1] for row, each in zip(rows, states, strict=True) if not row._codes}
        if not drawing:
            return {}
        controls = np.stack([row._next_controls().line for row in drawing])
        drawn = self.talker.draw(torch.stack([*drawing.values()]), controls)
        embedded, frames = self.talker.embed_frames(drawn), {}
        for row, codes, embedding in zip(drawing, drawn.tolist(), embedded, strict=True):
            if codes[0] in (self.talker.end_code, NOT_FINITE):
                row.ending = "not finite" if codes[0] == NOT_FINITE else "complete"
                continue
            frames[row] = codes
            row.frames += 1
            row._codes.append(embedding)
            row._controls.drawn[codes[0]] = 1
            if row.frames >= row.max_frames or len(row.kv) == self.context:
                row.ending = "length"
        return frames
