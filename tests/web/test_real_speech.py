"""The page against the real models, with a speech file as the microphone."""

import numpy as np
import soundfile
from playwright.async_api import expect

from tests import tones
from tests.serving import serving
from tests.speech import synthesise
from tests.web.browsing import chromium, find_chromium, until, visiting

RATE_HZ = 16000


async def test_speaking_over_a_reply_stops_it_and_strikes_out_the_unheard_words(tmp_path):
    find_chromium()
    # The file loops, so the request comes again and again until it falls on a reply.
    speech = synthesise("Tell me a long story about a dragon.", RATE_HZ)
    recording = np.concatenate([tones.silence(1000, RATE_HZ), speech, tones.silence(3000, RATE_HZ)])
    soundfile.write(path := tmp_path / "microphone.wav", recording, RATE_HZ, "PCM_16")

    with serving("--set", "server.seed=1", "--set", "playback.lead_ms=1000") as server:
        async with (
            chromium(f"--use-file-for-fake-audio-capture={path}") as browser,
            visiting(browser, server.address, microphone="device") as visit,
        ):
            await visit.page.get_by_label("Instructions").fill("You tell long stories.")
            await visit.start_talking()
            await expect(visit.turns.first).to_contain_text("story", ignore_case=True)
            await visit.page.get_by_label("Voice", exact=True).select_option(index=1)
            await expect(visit.page.locator("del").first).to_be_visible()
            await visit.button("Mute").click()
            await until(lambda: any(ack["epoch"] for ack in visit.sent("played")))
            await visit.button("End call").click()

            entry = visit.page.locator(".entry", has=visit.page.locator("del")).first
            await expect(entry).to_contain_text("Interrupted")
            await expect(entry.get_by_role("figure")).to_contain_text("Recognition")
            shown = (await entry.locator(".words").text_content()).split()
            struck = (await entry.locator("del").text_content()).split()

    cut_id = next(ack["response_id"] for ack in visit.sent("played") if ack["epoch"])

    def of_the_cut(kind):
        return [event for event in visit.received(kind) if event["response_id"] == cut_id]

    item_id = of_the_cut("response_started")[0]["item_id"]
    truncations = [event for event in visit.received("truncated") if event["item_id"] == item_id]
    kept = [*of_the_cut("response_ended"), *truncations][-1]["text"].split()
    assert shown == kept + struck == [delta["text"].strip() for delta in of_the_cut("text_delta")]
    assert visit.received("paused")
    [voice, *_] = visit.received("welcome")[0]["voices"]
    assert visit.received("configured")[-1]["settings"]["voice"] == voice
