"""Many calls share one language model, each as a row that reads a prompt and then talks."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from cachetools import LRUCache
from torch import Tensor

from duplex_stages.codecs.mimi.format import CODEBOOKS
from duplex_stages.nn.sampling import DRAW_BITS, sample_each
from duplex_stages.nn.streaming.rows import Batch, Rows
from duplex_stages.nn.streaming.ticker import Ticker
from duplex_stages.personaplex.lm.config import MoshiSampling
from duplex_stages.personaplex.lm.model import LanguageModel
from duplex_stages.personaplex.lm.prompt import PersonaPrompt
from duplex_stages.personaplex.payloads import AGENT_STREAMS, DELAYS, PADDING, SILENCE, SINE
from duplex_stages.sleep.parts import Sleeper

_FREE = -1
_QUIET = (PADDING, *SILENCE)
_UNFORCED = (_FREE,) * AGENT_STREAMS
# A prompt's last pass begins the first free frame, and completes the last forced one.
_HANDOVER = (_FREE, _FREE, *SILENCE[1:])
# A row's input to a step: the caller's codes, forced tokens, draws, and whether it is reading.
_INPUT_WIDTHS = CODEBOOKS, AGENT_STREAMS, AGENT_STREAMS, 1


@dataclass(eq=False)
class Agent:
    """An `Agent` is the model's side of one call."""

    slot: int
    prompt: PersonaPrompt | None
    draws: random.Random
    hushed_frames: int = 0  # for this many more ticks it is made to keep quiet
    prompt_kv: Tensor | None = None
    prompt_shift: int = 0


class Agents(Sleeper):
    """`Agents` owns the KV of all calls, and advances them by one frame in each tick."""

    @torch.inference_mode()
    def __init__(
        self,
        model: LanguageModel,
        rows: Rows,
        cache_frames: int = 0,
        *,
        pin_prompt: bool = False,
        kv_in_8_bits: bool = False,
    ) -> None:
        self._model, self._rows, self._pin_prompt = model, rows, pin_prompt
        self._prompt_kvs = LRUCache[Hashable, Tensor](cache_frames, lambda kv: kv.shape[2])
        self._ring = model.temporal.new_ring(rows, in_8_bits=kv_in_8_bits)
        # The agent's tokens that the last pass chose, then the caller's frame that it heard.
        self._last = rows.state(len(DELAYS), dtype=torch.int64)
        self._prompted = rows.state(model.shape.width, dtype=model.placement.dtype)
        self._temperatures = rows.state(2)  # for text, then for audio
        self._top_ks = rows.state(2, dtype=torch.int64)
        self._tick = Ticker(rows, self._step, torch.zeros(sum(_INPUT_WIDTHS), dtype=torch.int64))

    @torch.inference_mode()
    def join(self, prompt: PersonaPrompt | None, sampling: MoshiSampling, seed: int) -> Agent:
        agent = Agent(self._rows.join(), prompt, random.Random(seed))
        temperatures = sampling.text_temperature, sampling.audio_temperature
        self._temperatures[agent.slot] = torch.tensor(temperatures)
        self._top_ks[agent.slot] = torch.tensor((sampling.text_top_k, sampling.audio_top_k))
        if prompt and (saved := self._prompt_kvs.get(prompt.key)) is not None:
            self._ring.restore(agent.slot, saved)
            self._rows.advance(len(prompt) - 1, agent.slot)
            self._pin(agent, saved)
        return agent

    def leave(self, agent: Agent) -> None:
        agent.prompt_kv = None
        self._rows.leave(agent.slot)

    def sleep(self) -> None:
        self._prompt_kvs.clear()

    def unread(self, agent: Agent) -> int:
        """The passes of its prompt still to run. The last one samples, so only a tick runs it."""
        return max(0, len(agent.prompt or ()) - self._rows.counts[agent.slot])

    @torch.inference_mode()
    def read(self, agent: Agent, frames: int) -> None:
        """Run up to `frames` passes of the prompt as one, and wait until that is done."""
        if frames := min(frames, self.unread(agent) - 1):
            batch = self._rows.alone(agent.slot, frames)
            self._model.temporal(self._prompt_inputs(agent, frames), self._ring, batch)
            self._rows.advance(frames, agent.slot)
            self._cache_if_read(agent)
            if self._rows.device.type == "cuda":
                torch.cuda.synchronize(self._rows.device)

    @torch.inference_mode()
    def tick(
        self, agents: Sequence[Agent], heard: Sequence[Sequence[int] | None]
    ) -> list[Sequence[int]]:
        """One pass for each agent, giving its next frame: a text token and eight codes.

        One that is still in its prompt hears None, and reads a pass of that instead.
        """
        quiet = [
            self.unread(agent) or agent.hushed_frames or not self._rows.counts[agent.slot]
            for agent in agents
        ]
        inputs = [
            self._step_input(agent, codes) for agent, codes in zip(agents, heard, strict=True)
        ]
        frames = self._tick([agent.slot for agent in agents], torch.tensor(inputs)).tolist()
        for agent in agents:
            self._cache_if_read(agent)
        return [_QUIET if mute else frame for mute, frame in zip(quiet, frames, strict=True)]

    def _step_input(self, agent: Agent, heard: Sequence[int] | None) -> list[int]:
        unread, forced = self.unread(agent), _UNFORCED
        assert (heard is None) == (unread > 0)
        if unread:
            self._prompted[agent.slot] = self._prompt_inputs(agent, 1)[0]
            forced = _HANDOVER
        elif agent.hushed_frames:
            agent.hushed_frames -= 1
            forced = _QUIET
        self._keep_prompt_near(agent)
        # How the prompt was cut up must not change the draws.
        draws = [agent.draws.getrandbits(DRAW_BITS) if unread <= 1 else 0 for _ in forced]
        return [*(heard or SINE), *forced, *draws, unread > 0]

    def _step(self, batch: Batch, inputs: Tensor) -> Tensor:
        heard, forced, draws, in_prompt = inputs.split(_INPUT_WIDTHS, dim=1)
        temporal, last = self._model.temporal, batch.read(self._last)
        temperatures, top_ks = batch.read(self._temperatures), batch.read(self._top_ks)

        def choose(stream: int, logits: Tensor) -> Tensor:
            kind = min(stream, 1)
            tokens = sample_each(logits, temperatures[:, kind], top_ks[:, kind], draws[:, stream])
            return torch.where(forced[:, stream] == _FREE, tokens, forced[:, stream])

        now = torch.cat([last[:, :AGENT_STREAMS], heard], dim=1)
        x = temporal.embed(now, last, batch.positions)
        x = torch.where(in_prompt > 0, batch.read(self._prompted), x)
        chosen = self._model.predict(temporal(x, self._ring, batch), choose)
        batch.write(self._last, torch.cat([chosen, heard], dim=1))
        # The delayed codes complete the frame whose text and first code the last pass chose.
        return torch.cat([now[:, :2], chosen[:, 2:]], dim=1)

    def _prompt_inputs(self, agent: Agent, frames: int) -> Tensor:
        assert agent.prompt
        at = self._rows.counts[agent.slot]
        return agent.prompt.inputs(self._model.temporal, range(at, at + frames), self._prompted)

    def _cache_if_read(self, agent: Agent) -> None:
        if agent.prompt and self.unread(agent) == 1:
            saved = self._ring.save(agent.slot)
            if saved.shape[2] <= self._prompt_kvs.maxsize:
                self._prompt_kvs.setdefault(agent.prompt.key, saved)
            self._pin(agent, saved)

    def _pin(self, agent: Agent, saved: Tensor) -> None:
        if self._pin_prompt:
            agent.prompt_kv = saved
            self._ring.pinned[agent.slot] = saved.shape[2]

    def _keep_prompt_near(self, agent: Agent) -> None:
        """The model has never looked further back than its context, so a pinned prompt follows.

        It is turned afresh from the saved keys, or rounding would build up.
        """
        context = self._rows.capacity
        beyond = self._rows.counts[agent.slot] + 1 - context
        if agent.prompt_kv is not None and beyond > agent.prompt_shift:
            agent.prompt_shift = beyond + context // 64
            self._ring.restore(agent.slot, agent.prompt_kv, agent.prompt_shift)
