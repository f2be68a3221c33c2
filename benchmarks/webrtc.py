"""This sets WebRTC beside the WebSocket route: first audio, CPU time, and word errors under loss.

Run it under tests/support/loopback-only. The arguments `delay`, `cpu` and `loss` choose parts.
"""

import asyncio
import contextlib
import sys
import time

import numpy as np

from duplex.audio.files import read_audio
from duplex.audio.formats import AUDIBLE, from_pcm16, to_pcm16
from duplex.audio.libopus import FRAME_SAMPLES, RATE_HZ, Encoder
from duplex.audio.resample import resample
from duplex.gateway.transport.webrtc.jitter import CLOCK_HZ, JitterBuffer
from duplex.gateway.transport.webrtc.track import FRAME_S
from duplex_stages.asr.whisper.clips import Clip
from tests.support import people, speech, tones
from tests.support.caller import calling
from tests.support.serving import SCRIPTED, serving
from tests.support.webrtc import calling_by_webrtc

ROUTES = {"WebSocket": calling, "WebRTC": calling_by_webrtc}
TURNS, CALLERS = 16, 6
# Each has the share of packets lost, the mean length of a run of them, and whether FEC is sent.
NETWORKS = {
    "PCM, as on a WebSocket": None,
    "Opus": (0, 1, True),
    "5% lost": (0.05, 1, True),
    "5% lost, from a sender with no FEC": (0.05, 1, False),
    "5% lost, in runs of 3": (0.05, 3, True),
}


async def waits_ms(address, route):
    """Time each turn from the end of its speech until the first sound reaches the client."""
    waits, word = [], tones.speak("red")
    async with ROUTES[route](address) as caller:
        for turn in range(TURNS):
            padding = tones.silence(100 + 7 * turn)  # so that turns end at any point in a frame
            samples = np.concatenate((padding, word))
            ended_at = caller.microphone.say(samples) + len(samples) / RATE_HZ
            if route == "WebSocket":
                heard_at = (await caller.next("response.output_audio.delta"))["at"]
            await caller.response()
            if route == "WebRTC":
                loud = (at for at, frame in caller.frames if np.abs(frame).max() > AUDIBLE)
                heard_at = next(at for at in loud if at > ended_at)
            waits.append(1000 * (heard_at - ended_at))
    return waits


async def delay(server):
    print("| Route | First audio, median | Worst |\n|---|---|---|")
    measured = await asyncio.gather(*(waits_ms(server.address, route) for route in ROUTES))
    for route, waits in zip(ROUTES, measured, strict=True):
        print(f"| {route} | {np.median(waits):.0f} ms | {max(waits):.0f} ms |")


async def cpu(server):
    async def share():
        began, before = time.monotonic(), sum(gateway.cpu_times()[:2])
        await asyncio.sleep(4)
        return (sum(gateway.cpu_times()[:2]) - before) / (time.monotonic() - began) / CALLERS

    gateway = server.processes[0]
    print("| Route | A core's share for a call, listening | Speaking |\n|---|---|---|")
    for route, call in ROUTES.items():
        async with contextlib.AsyncExitStack() as stack:
            callers = [
                await stack.enter_async_context(call(server.address)) for _ in range(CALLERS)
            ]
            listening = await share()
            for caller in callers:
                await caller.type("count")
            print(f"| {route} | {listening:.2%} | {await share():.2%} |")


def carried(samples, loss, run, has_fec, random):
    """Return what the session is given of some speech that a browser would send."""
    encoder, buffer, pcm, is_lost = Encoder(has_fec=has_fec), JitterBuffer(), b"", False
    frames = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES)).reshape(-1, FRAME_SAMPLES)
    for number, frame in enumerate(frames):
        packet, now = encoder.encode(to_pcm16(frame)), number * FRAME_S
        chance = loss if run == 1 else 1 - 1 / run if is_lost else loss / run / (1 - loss)
        if not (is_lost := random.random() < chance):
            pcm += buffer.push(number, round(now * CLOCK_HZ), packet, now)
        pcm += buffer.advance(now)
    return from_pcm16(pcm)


def transcribe(samples):
    clip = Clip(resample(samples, RATE_HZ, 16000), "en")
    return speech.whisper(threads=1).transcribe([clip])[0].text


def loss():
    rows = [row for row in people.rows("words") if row["kind"] in ("wideband", "short", "phone")]
    if not rows:
        sys.exit(f"There are no recordings in {people.FOLDER}: set DUPLEX_PEOPLE.")
    clips = [np.pad(read_audio(row["path"], RATE_HZ), (7200, 2400)) for row in rows]
    said = [row["transcript"] for row in rows]
    print(f"| {len(clips)} clips, {len(' '.join(said).split())} words | Word errors |\n|---|---|")
    for name, network in NETWORKS.items():
        random = np.random.default_rng(0)
        given = [carried(clip, *network, random) if network else clip for clip in clips]
        errors = speech.word_error_rate(said, [*map(transcribe, given)])
        print(f"| {name} | {errors:.1%} |", flush=True)


def main():
    parts = sys.argv[1:] or ["delay", "cpu", "loss"]
    for part in [each for each in (delay, cpu) if each.__name__ in parts]:
        with serving(
            *SCRIPTED, "--set", "server.min_headroom=0", "--set", "server.gateways=1"
        ) as server:
            asyncio.run(part(server))
    if "loss" in parts:
        loss()


if __name__ == "__main__":
    main()
