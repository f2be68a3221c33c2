"""MiniCPM-o as three batching stages, beside the same weights fused, one request at a time.

python -m benchmarks.minicpmo                             # an 18th of the layers, on the CPU
python -m benchmarks.minicpmo --device cuda --share 1     # all of them: 20 GB of files

The weights are random and have the published widths. The vocabulary shrinks with the layers, and
HiFT, which has none to lose, is whole. All callers end a spoken question at the same moment, and
each gets a reply of the same length. The fused side runs the same model code in one loop with all
the threads, and streams too: it voices each chunk as soon as it can. Neither side waits for
playback. Each has first answered one caller, so it has read the instructions and the voice.
"""

import argparse
import asyncio
import gc
import statistics
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import uvloop

from duplex.audio.formats import to_pcm16
from duplex.config.kinds import find_kind
from duplex.config.loading import load_config, parse_override
from duplex.pipeline.chunks import End, Failed
from duplex.pipeline.host.pipeline import run_pipeline
from duplex.pipeline.priority import Priority, Urgency
from duplex.stage.payloads import LISTEN_RATE_HZ, Message, Prompt, Speech, Usage, Voice
from tests.stages.minicpmo.checkpoints import write_random
from tests.stages.minicpmo.talking import HandJob
from tests.stages.minicpmo.token2wav_files import published, write_token2wav

STAGES = "thinker", "talker", "code2wav"
TARGET = "at 8 callers, first audio 80% sooner and twice the throughput"
QUESTION_S, CODES_PER_TOKEN = 2, 7


@dataclass
class Reply:
    asked_at: float
    first_token_s: float | None = None
    last_token_s: float = 0
    first_audio_s: float | None = None
    ended_s: float = 0
    tokens: int = 0
    audio_s: float = 0

    def note(self, payload):
        self.ended_s = since_s = time.monotonic() - self.asked_at
        match payload:
            case Usage():  # the Thinker sends one with its first token, and more up to its last
                self.first_token_s = self.first_token_s or since_s
                self.last_token_s, self.tokens = since_s, payload.output_tokens
            case Speech(pcm) if pcm:
                self.first_audio_s = self.first_audio_s or since_s
                self.audio_s += len(pcm) / 2 / payload.rate_hz


def write_model(folder, share, hift_width):
    def layers(count):
        return max(1, round(count * share))

    vocabulary = max(320, round(151748 * share))
    write_random(
        folder,
        dtype=torch.bfloat16,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=layers(36),
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        vocab_size=vocabulary,
        audio_config={
            "d_model": 1024,
            "encoder_layers": layers(24),
            "encoder_attention_heads": 16,
            "encoder_ffn_dim": 4096,
        },
        tts_config={
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_hidden_layers": layers(20),
            "num_attention_heads": 12,
            "num_key_value_heads": 12,
            "llm_dim": 4096,
            "num_text_tokens": vocabulary,
        },
    )
    write_token2wav(folder, published(layers(16), layers(6), layers(4), hift_width))


def configure(arguments, folder, callers):
    on_cpu = arguments.device == "cpu"
    keys = {"model": str(folder), "device": arguments.device, "threads": 2, "batch_size": callers}
    if on_cpu:  # with a core each, Code2Wav would be left to finish on one
        keys["process"] = "models"
    changes = {f"stages.{stage}.{key}": value for stage in STAGES for key, value in keys.items()}
    dtype = "float32" if on_cpu else "bfloat16"
    changes |= {
        "pipeline.stall_timeout_s": 600,
        "server.max_sessions": callers,
        "stages.thinker.dtype": dtype,
        "stages.thinker.context_tokens": 1024,
        "stages.talker.dtype": dtype,
        "stages.talker.context_tokens": 1024,
        # Random weights never end their speech, so these limits make it as long as real speech.
        "stages.talker.max_codes_per_token": CODES_PER_TOKEN,
        "stages.talker.catch_up_codes": 0,
    }
    return load_config("minicpmo-turns", changes | dict(map(parse_override, arguments.set)))


def question(config, seed, tokens):
    sound = np.random.default_rng(seed).normal(0, 0.1, QUESTION_S * LISTEN_RATE_HZ)
    said = Message("user", "", pcm=to_pcm16(sound.astype(np.float32)))
    return Prompt([Message("system", config.session.instructions), said], Voice(), tokens)


def answer_fused(stages, prompt, seed, reply):
    """Step the stage nearest the listener that has work."""
    begin = partial(HandJob, seed=seed << 20, session=seed)  # the seed that the switchboard gives
    jobs = [begin(stages[0], prompt)]
    while not (len(jobs) == len(stages) and jobs[-1].done):
        at = max(at for at, job in enumerate(jobs) if not job.done and stages[at].is_ready(job))
        stages[at].step([job := jobs[at]])
        assert not job.error, job.error
        for payload in job.given:
            if isinstance(payload, Usage | Speech):
                reply.note(payload)
            elif at + 1 < len(jobs):
                jobs[at + 1].inbox.append(payload)
            else:
                jobs.append(begin(stages[at + 1], payload))
        job.given.clear()
        if len(jobs) == at + 2 and at + 2 < len(stages) and jobs[-1].given:
            jobs.append(begin(stages[at + 2], jobs[-1].given.pop()))
        if job.done and at + 1 < len(jobs):
            jobs[at + 1].input_ended = True
    for stage, job in zip(stages, jobs, strict=True):
        stage.close(job)
        stage.leave(seed)


def run_fused(config, rounds):
    stages = [find_kind(config.stages[name].kind)(config.stages[name]) for name in STAGES]
    for prompts in rounds:
        replies = [Reply(time.monotonic()) for _ in prompts]
        for (seed, prompt), reply in zip(prompts.items(), replies, strict=True):
            answer_fused(stages, prompt, seed, reply)
        yield replies


async def run_split(config, rounds):
    async def answer(board, seed, prompt):
        """Paced as a session does it: the reply that is about to run dry goes first."""
        reply, ended = Reply(time.monotonic()), asyncio.get_running_loop().create_future()
        dry_at = 0

        def deliver(_, outcome):
            nonlocal dry_at
            reply.note(outcome)
            match outcome:
                case Speech(pcm, rate_hz):
                    dry_at = max(dry_at, time.monotonic()) + len(pcm) / 2 / rate_hz
                    board.steer(line, 0, Urgency(dry_at))
                case End() | Failed():
                    ended.set_result(outcome)

        line = board.connect(seed, deliver)
        urgency = Urgency(reply.asked_at, Priority.INTERACTIVE)
        board.start(line, 0, prompt, urgency, turn=0, epoch=0)
        assert isinstance(outcome := await ended, End), outcome
        board.disconnect(line)
        return reply

    async with run_pipeline(config) as pipeline:
        ask = partial(answer, pipeline.client)
        return [await asyncio.gather(*map(ask, prompts, prompts.values())) for prompts in rounds]


def figures(replies):
    """Means over the callers."""
    mean = statistics.mean
    return {
        "first audio, s": mean(each.first_audio_s for each in replies),
        "audio s per s": sum(r.audio_s for r in replies) / max(r.ended_s for r in replies),
        "first token, s": mean(each.first_token_s for each in replies),
        "last token, s": mean(each.last_token_s for each in replies),
        "ms per token": mean(
            1000 * (each.last_token_s - each.first_token_s) / max(1, each.tokens - 1)
            for each in replies
        ),
        "reply, s": mean(each.audio_s for each in replies),
    }


def measure(arguments, folder):
    results = {}
    for side in arguments.sides:
        config = configure(arguments, folder, 1 if side == "fused" else max(arguments.callers))
        rounds = [{0: question(config, 0, 8)}]
        for count in arguments.callers:
            seeds = range(100 * len(rounds), 100 * len(rounds) + count)
            rounds.append({seed: question(config, seed, arguments.tokens) for seed in seeds})
        if side == "fused":
            _, *answered = run_fused(config, rounds)
            gc.collect()
            torch.cuda.empty_cache()
        else:
            _, *answered = uvloop.run(run_split(config, rounds))
        for count, replies in zip(arguments.callers, answered, strict=True):
            results[count, side] = figures(replies)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--share", type=float, default=1 / 18, help="of the published layers")
    parser.add_argument("--hift-width", type=int, default=512, help="128 shrinks it like the rest")
    parser.add_argument("--tokens", type=int, default=30, help="in a reply")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 8])
    parser.add_argument(
        "--sides", nargs="+", choices=["split", "fused"], default=["split", "fused"]
    )
    parser.add_argument("--model", type=Path, help="keep the random model in this folder")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model or Path(scratch)
        if not (folder / "config.json").exists():
            write_model(folder, arguments.share, arguments.hift_width)
        results = measure(arguments, folder)
    print(f"target: {TARGET}")
    print("callers  side ", *(f"{name:>15}" for name in next(iter(results.values()))))
    for (count, side), row in sorted(results.items()):
        print(f"{count:>7}  {side}", *(f"{value:>15.2f}" for value in row.values()))
        if side == "split" and (fused := results.get((count, "fused"))):
            sooner = 1 - row["first audio, s"] / fused["first audio, s"]
            gain = row["audio s per s"] / fused["audio s per s"]
            print(f"{'':>9}first audio {sooner:.0%} sooner, {gain:.2f} times the throughput")


if __name__ == "__main__":
    main()
