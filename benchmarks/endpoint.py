"""The time that we add around a language model's endpoint, which here answers at once.

It runs from the transcript being known to the whole request having arrived, and from the first
token being sent to its text reaching the synthesiser. Each stage has its own process, as with
`--llm-url`, and all read one clock. The endpoint closes idle connections, as most do.
"""

import argparse
import asyncio
import contextlib
import json
import time

import numpy as np
import uvloop

from benchmarks import instant
from duplex import payloads
from tests.stages.endpoint.mock import chunk, listening, serving_beside
from tests.support.caller import RATE_HZ, calling, words_of
from tests.support.serving import ROOT

SENTENCE = "Always tell the caller what the clinic can do for them on that day, and be brief. "
FIELDS = {name: {"type": "string", "description": SENTENCE} for name in ("day", "name", "reason")}
TOOLS = [
    {"type": "function", "name": f"tool{n}", "parameters": {"type": "object", "properties": FIELDS}}
    for n in range(8)
]
SESSIONS = {
    "a short prompt": {},
    "1,500 words, 8 tools": {"instructions": SENTENCE * 88, "tools": TOOLS},
}


class Asr(instant.Asr):
    def answer(self, job, utterance):
        job.emit(payloads.Transcript(f"{SENTENCE}{time.monotonic()}"))


class Tts(instant.Tts):
    def answer(self, job, say):
        word = payloads.Word(f"{say.text} {time.monotonic()}", 0, 160)
        job.emit(payloads.Speech(instant.WORD_PCM[:320], instant.RATE_HZ, [word]))


async def measure(address, arrivals, session, turns):
    """Return the milliseconds before and after the endpoint, for each turn."""
    added = []
    async with calling(address, microphone=False, turn_detection=None) as caller:
        await caller.configure(**session)
        for _ in range(turns):
            await caller.append(instant.WORD_PCM[: RATE_HZ // 2])
            await asyncio.sleep(0.1)
            await caller.send("input_audio_buffer.commit")
            await caller.send("response.create")
            sent_at, voiced_at = map(float, words_of(await caller.response()).split()[-2:])
            arrived_at, body = arrivals[-1]
            known_at = float(body["messages"][-1]["content"].split()[-1])
            added.append((arrived_at - known_at, voiced_at - sent_at))
    return 1000 * np.array(added)


async def run(turns):
    arrivals = []

    def chat(body):
        arrivals.append((time.monotonic(), body))
        events = chunk(f"{SENTENCE}{time.monotonic()}", "stop") + b"data: [DONE]\n\n"
        return [b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(events), events)]

    async with contextlib.AsyncExitStack() as stack:
        endpoint = await stack.enter_async_context(listening(chat, idle_s=5))
        options = ["--config", str(ROOT / "benchmarks/instant.toml")]
        options += ["--llm-url", endpoint.url, "--llm", "m"]
        for name in ("Asr", "Tts"):
            options += ["--set", f"stages.{name.lower()}.kind=benchmarks.endpoint:{name}"]
        server = await stack.enter_async_context(serving_beside(*options))
        for name, session in SESSIONS.items():
            added = await measure(server.address, arrivals, session, turns)
            (before, after), total = np.median(added, axis=0), added.sum(axis=1)
            size = len(json.dumps(arrivals[-1][1]))
            print(
                f"{name}: {before:.1f} ms before and {after:.1f} after; in all, median "
                f"{np.median(total):.1f}, worst {total.max():.1f}, and {total[-1]:.1f} in turn "
                f"{turns}, whose request has {size:,} bytes"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=25)
    uvloop.run(run(parser.parse_args().turns))
