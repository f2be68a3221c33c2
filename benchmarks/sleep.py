"""The memory that sleep gives back at each level, and the time to wake. Linux only.

Four calls are held at once before each sleep, and one after each waking. Memory is what all of
the server's processes have resident, less the pages of files and rings, which the system can take
or share.
"""

import argparse
import asyncio
import time

import uvloop

from duplex.load.questions import read_questions
from tests.support.caller import RATE_HZ
from tests.support.drowsy import Switch
from tests.support.native_caller import calling_natively
from tests.support.serving import serving

CALLS = 4
REPLY_TOKENS = 12  # a call lasts as long as its reply
TIDY_S = 1.5  # a gateway gives back memory a second after its last call


def megabytes(server):
    memories = [process.memory_info() for process in server.processes]
    return sum(each.rss - each.shared for each in memories) / 1e6


async def call(server, question):
    """Return what was heard and answered. A model that leads need only make a sound."""
    async with calling_natively(server.address, max_tokens=REPLY_TOKENS) as caller:
        leads = (await caller.next("opened"))["model_leads"]
        caller.microphone.say(question.samples)
        await caller.next("audio_delta")
        if leads:
            return "it made a sound"
        answer = (await caller.next("response_ended"))["text"]
        return f"{caller.all('transcribed')[0]['text']!r} -> {answer[:60]!r}"


async def timed(request):
    began = time.monotonic()
    reply = (await request).raise_for_status()
    return time.monotonic() - began, {ack["level"] for ack in reply.json()["acks"]}


async def measure(config):
    questions = read_questions(RATE_HZ)[:CALLS]
    question = questions[0]
    with serving("--config", config, "--set", "server.min_headroom=0") as server:
        switch = Switch(server.address)
        print(f"{config}: {megabytes(server):.0f} MB before any call")
        for level in 1, 2:
            await asyncio.gather(*(call(server, each) for each in questions))
            await asyncio.sleep(TIDY_S)
            awake_mb = megabytes(server)
            sleep_s, levels = await timed(switch.sleep(level=level))
            assert levels == {level}
            asleep_mb = megabytes(server)
            wake_s, _ = await timed(switch.wake())
            print(
                f"  level {level}: {awake_mb:.0f} MB awake, {asleep_mb:.0f} MB asleep, "
                f"{sleep_s:.2f} s to sleep, {wake_s:.2f} s to wake; {await call(server, question)}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=["cpu", "personaplex-dummy"])
    for config in parser.parse_args().configs:
        uvloop.run(measure(config))


if __name__ == "__main__":
    main()
