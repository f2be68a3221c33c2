"""The browser example, and so `@openai/agents-realtime` as it is published, calls from Chromium."""

import contextlib
import importlib
import json
import re
import time

import numpy as np
import pytest
from playwright.async_api import expect
from starlette.responses import PlainTextResponse

from tests.support import tones
from tests.support.serving import ROOT, hosting
from tests.support.webrtc import post
from tests.web.browsing import Visit, chromium, until

pytestmark = pytest.mark.slow
PACKAGE = ROOT / ".venv/agents-realtime/package"  # `make test-webrtc` fetches it
INSTALLED = "/node_modules/@openai/agents-realtime/"
SCRIPTS = "tests/web/scripted-microphone.js", "tests/webrtc/listening-in.js"


@contextlib.asynccontextmanager
async def opening():
    async with chromium("--allow-loopback-in-peer-connection") as browser:
        visit = Visit(await browser.new_page(permissions=["microphone"]))
        for script in SCRIPTS:
            await visit.page.add_init_script(path=ROOT / script)
        yield visit
        assert visit.errors == []


@pytest.fixture
async def visit(server, monkeypatch):
    """The page is on another origin than the server, and holds only a client secret."""
    monkeypatch.setenv("DUPLEX_URL", f"http://{server.address}")
    monkeypatch.setenv("DUPLEX_API_KEY", "the-key")
    example = importlib.import_module("examples.browser.app")

    async def install(route):
        await route.fulfill(path=PACKAGE / route.request.url.partition(INSTALLED)[2])

    async with hosting(example.app, port=3000) as address, opening() as visit:
        await visit.page.route(f"**{INSTALLED}**", install)
        await visit.page.goto(f"http://{address}/")
        await visit.button("Call").click()
        await expect(visit.page.get_by_role("status")).to_have_text("connected")
        yield visit


@pytest.fixture
async def blank(server):
    async with hosting(PlainTextResponse(""), port=3000) as address, opening() as visit:
        await visit.page.goto(f"http://{address}/")
        yield visit


async def told(visit, kind, count=1):
    await visit.page.wait_for_function(
        f"overheard.events.filter((event) => event.type === {json.dumps(kind)}).length >= {count}"
    )


async def hears(visit, words):
    """Wait until the page has played these words, and return all that it has played."""
    deadline = time.monotonic() + 40
    while time.monotonic() < deadline:
        samples = np.float32(await visit.page.evaluate("overheard.samples"))
        if len(samples) and words in (heard := tones.hear(samples, 8000)):
            return heard
        await visit.page.wait_for_timeout(200)
    pytest.fail(f"the page played only {heard!r}")


async def test_the_sdk_holds_a_spoken_turn_a_barge_in_and_a_tool_call(server, visit):
    lines = visit.page.get_by_role("listitem")

    await visit.play(tones.speak("hello ada"))
    await expect(lines).to_have_text(["user: hello ada", "assistant: you said hello ada"])
    await hears(visit, "you said hello ada")

    # Alone, this word's tone is so near that of "said" that it can pass for the reply's echo.
    await visit.play(tones.speak("green blue count"))
    await hears(visit, "one two")
    await visit.play(tones.speak("no wait stop"))
    await told(visit, "output_audio_buffer.cleared")
    await expect(lines.last).to_have_text("assistant: you said no wait stop")
    counted = re.search("one .*(?= you said)", await hears(visit, "said no wait stop"))[0].split()
    kept = (await lines.nth(3).text_content()).removeprefix("assistant: ").split()
    assert len(counted) < 20
    assert abs(len(kept) - len(counted)) <= 1

    await visit.play(tones.speak("what time"))
    await expect(lines.last).to_have_text(re.compile(r"assistant: you said \d+:\d\d:\d\d"))

    assert await visit.page.evaluate("overheard.events.filter((event) => event.error)") == []
    stats = await visit.page.evaluate(
        "overheard.connection.getStats().then((stats) => [...stats.values()])"
    )
    assert "remote-inbound-rtp" in [each["type"] for each in stats]  # it has our reports of loss
    await visit.button("Hang up").click()
    await until(lambda: server.health().json()["sessions"] == 0)
    assert [line["reason"] for line in server.log if "packets" in line][-1] == "caller_hung_up"


async def test_the_guides_own_client_is_served_with_video_declined_until_a_hang_up(server, blank):
    code = re.findall(r"```js\n(.*?)```", (ROOT / "docs/guide/webrtc.md").read_text(), re.S)[-1]
    code = code.replace("const speaker", "connection.addTransceiver('video'); const speaker")
    location = await blank.page.evaluate(
        f"async ([url, secret]) => {{ {code}; return reply.headers.get('Location'); }}",
        [f"http://{server.address}/v1/realtime/calls?model=clinic", "the-key"],
    )
    await hears(blank, "hello red")
    await post(server.address, f"{location}/hangup", "the-key")
    await told(blank, "closed")
