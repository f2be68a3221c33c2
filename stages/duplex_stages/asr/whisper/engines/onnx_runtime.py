"""On a CPU, Whisper runs on ONNX Runtime, one clip and one token at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnxruntime import RunOptions

from duplex_stages.asr.whisper.engines.interface import Floats, Generated
from duplex_stages.asr.whisper.engines.silence import attentions, read_silence
from duplex_stages.asr.whisper.engines.sources import WhisperSources
from duplex_stages.logits import softmax
from duplex_stages.ort.session import ElasticSession

Tensors = dict[str, NDArray[Any]]
_MAX_USUAL_FRAMES = 400  # the memory that a window over these 8 s took is given back


class Runs:
    """`Runs` holds the options of one task's runs of the model, through which they are stopped."""

    def __init__(self) -> None:
        self.usual, self.large = RunOptions(), RunOptions()
        self.large.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")

    def stop(self) -> None:
        """Make the run in progress, and every later one, raise at once."""
        self.usual.terminate = self.large.terminate = True

    @contextmanager
    def in_this_thread(self) -> Iterator[None]:
        token = _RUNS.set(self)
        try:
            yield
        finally:
            _RUNS.reset(token)


_NEVER_STOPPED = Runs()
_RUNS = ContextVar("runs", default=_NEVER_STOPPED)


class _Audio(NamedTuple):
    """`_Audio` holds the decoder's inputs that come from one clip."""

    inputs: Tensors
    unfilled: Tensors | None
    """These are the same without the cached silence, if `inputs` have it."""


class _Beam(NamedTuple):
    """A `_Beam` is one candidate text, with its log probability."""

    tokens: list[int]
    total: float

    @property
    def score(self) -> float:
        return self.total / len(self.tokens)


class OnnxEngine:
    """An `OnnxEngine` keeps nothing between calls, so several threads may share it."""

    def __init__(self, sources: WhisperSources) -> None:
        self._encoder = ElasticSession(sources.converted / "encoder.onnx", sources.config)
        self._decoder = ElasticSession(sources.converted / "decoder.onnx", sources.config)
        shape, token = sources.shape, sources.token_id
        self._start, self._end = token("<|startoftranscript|>"), token("<|endoftext|>")
        self._no_speech = token("<|notimestamps|>") - 1  # its name differs between models
        self._languages: dict[str, int] = sources.generation.get("lang_to_id") or {}
        self._suppression = np.zeros(shape["vocab_size"], np.float32)
        self._suppression[sources.generation.get("suppress_tokens") or []] = -np.inf
        self._first_suppression = self._suppression.copy()
        blanks = sources.generation.get("begin_suppress_tokens") or []
        self._first_suppression[[*blanks, self._end]] = -np.inf
        parts = [f"{part}{layer}" for layer in range(shape["decoder_layers"]) for part in "kv"]
        self._past = [f"past_{part}" for part in parts]
        self._present = [f"present_{part}" for part in parts]
        self._cross = attentions(shape, "decoder")
        names = attentions(shape, "encoder") + self._cross
        self._silence = {name: read_silence(sources.converted, name) for name in names}
        heads = shape["decoder_attention_heads"]
        empty = np.zeros((1, heads, 0, shape["d_model"] // heads), np.float32)
        self._no_past = [empty] * len(parts)

    def use_threads(self, *, alone: bool) -> None:
        self._encoder.use_threads(alone=alone)
        self._decoder.use_threads(alone=alone)

    def encode(self, features: Floats, *, fill: bool) -> list[_Audio]:
        return [self._encode(each, fill=fill) for each in features]

    def next_logits(self, encoded: list[_Audio], prompts: Sequence[list[int]]) -> Floats:
        pairs = zip(encoded, prompts, strict=True)
        return np.stack([self._logits(audio.inputs, prompt) for audio, prompt in pairs])

    def detect_language(self, encoded: list[_Audio]) -> list[dict[str, float]]:
        logits = self.next_logits(encoded, [[self._start]] * len(encoded))
        rows = map(softmax, logits[:, [*self._languages.values()]])
        return [dict(zip(self._languages, row.tolist(), strict=True)) for row in rows]

    def generate(
        self, encoded: list[_Audio], prompts: Sequence[list[int]], limit: int, beams: int
    ) -> list[Generated]:
        return [self._search(*each, limit, beams) for each in zip(encoded, prompts, strict=True)]

    def _encode(self, features: Floats, *, fill: bool) -> _Audio:
        frames = features.shape[1] // 2
        inputs: Tensors = {"features": features[None]}
        for name, silence in self._silence.items():
            inputs |= silence.inputs(name, frames, is_heard=fill)
        wanted = [f"{name}.{part}" for name in self._cross for part in "kv"]
        options = _RUNS.get().large if frames > _MAX_USUAL_FRAMES else _RUNS.get().usual
        audio = dict(zip(wanted, self._encoder.session.run(wanted, inputs, options), strict=True))
        filled = audio | {f"{name}.bias": inputs[f"{name}.bias"] for name in self._cross}
        if not fill:
            return _Audio(filled, None)
        bias = self._silence[self._cross[0]].bias(frames, is_heard=False)
        return _Audio(filled, audio | {f"{name}.bias": bias for name in self._cross})

    def _search(self, audio: _Audio, prompt: list[int], limit: int, width: int) -> Generated:
        """Search until `width` beams have ended. With one beam, that is greedy decoding."""
        candidates = width + (width > 1)  # one of a beam's candidates may be its end
        logits, scores, best, *past = self._read_prompt(audio.inputs, prompt, candidates)
        at_start, first = logits
        if audio.unfilled:  # the cached silence would put any lone word in doubt
            at_start = self._logits(audio.unfilled, [self._start])
        beams, scores, best = [_Beam([], 0)], scores[1:], best[1:]
        ended: list[_Beam] = []
        for position in range(len(prompt), len(prompt) + limit):
            ranked = sorted(
                (-beam.total - score, row, token)
                for row, beam in enumerate(beams)
                for score, token in zip(scores[row].tolist(), best[row].tolist(), strict=True)
            )
            ends = [each for each in ranked[:width] if each[2] == self._end]
            ended += [_Beam(beams[row].tokens, -cost) for cost, row, _ in ends]
            if len(ended) >= width:
                break
            kept = [each for each in ranked if each[2] != self._end][:width]
            beams = [_Beam([*beams[row].tokens, token], -cost) for cost, row, token in kept]
            if len(beams[0].tokens) == limit:
                ended += beams
                break
            if width > 1:
                past = [each[[row for _, row, _ in kept]] for each in past]
            inputs = {
                "tokens": np.array([beam.tokens[-1:] for beam in beams]),
                "positions": np.array([position]),
                "rows": np.arange(len(beams)),
                "suppression": self._suppression,
            }
            scores, best, *past = self._step([], audio.inputs | inputs, past, candidates)
        winner = max(ended, key=lambda beam: beam.score)
        no_speech = float(softmax(at_start)[self._no_speech])
        return Generated(winner.tokens, winner.score, no_speech, first)

    def _logits(self, audio: Tensors, prompt: list[int]) -> Floats:
        logits: Floats = self._read_prompt(audio, prompt, 1)[0][-1]
        return logits

    def _read_prompt(self, audio: Tensors, prompt: list[int], candidates: int) -> list[Any]:
        """The outputs have a row for the start token, which tells of silence, and for the last."""
        inputs = {
            "tokens": np.array([prompt]),
            "positions": np.arange(len(prompt)),
            "rows": np.array([prompt.index(self._start), len(prompt) - 1]),
            "suppression": self._first_suppression,
        }
        return self._step(["logits"], audio | inputs, self._no_past, candidates)

    def _step(
        self, extra: list[str], inputs: Tensors, past: Sequence[Floats], candidates: int
    ) -> list[Any]:
        """Return the `extra` outputs, the candidates' scores and tokens, and the new past."""
        inputs |= dict(zip(self._past, past, strict=True), candidates=np.array([candidates]))
        wanted = [*extra, "scores", "best", *self._present]
        return list(self._decoder.session.run(wanted, inputs, _RUNS.get().usual))
