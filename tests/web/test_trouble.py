"""What the page says when a call cannot go as it should."""

import asyncio
import contextlib

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import duplex
from tests.support import tones
from tests.support.drowsy import serving_drowsily
from tests.support.serving import SCRIPTED, hosting, serving
from tests.web.browsing import REMOTE_NAME, find_chromium, until, visiting
from tests.web.relay import relaying

pytestmark = pytest.mark.asyncio(loop_scope="session")

KEY = "open sesame"


@pytest.fixture(scope="module")
def strict_server():
    """A test needs the page to learn from /health, within the grace, that a server is loading."""
    find_chromium()
    settings = (f'api_key="{KEY}"', "max_sessions=1", "resume_grace_s=2")
    with serving(*SCRIPTED, *(f"--set=server.{setting}" for setting in settings)) as server:
        yield server


@contextlib.asynccontextmanager
async def calling(browser, server, address=None):
    await until(lambda: server.health().json()["sessions"] == 0)
    async with visiting(browser, address or server.address) as visit:
        await visit.page.get_by_label("API key").fill(KEY)
        await visit.start_talking()
        yield visit


async def test_a_denied_microphone_is_explained_and_typing_still_works(browser, server):
    async with visiting(browser, server.address, microphone="denied") as visit:
        await visit.button("Start talking").click()
        await expect(visit.notice).to_contain_text("The microphone is blocked")
        assert visit.sent("hello") == []
        await visit.type("hello")
        await expect(visit.replies).to_have_text(["you said hello"])


async def test_a_call_outlives_an_unplugged_microphone(visit):
    await visit.start_talking()
    await visit.page.evaluate("unplugMicrophone()")
    await expect(visit.notice).to_contain_text("The microphone was disconnected")
    await visit.start_talking()
    await expect(visit.notice).to_be_hidden()
    assert len(visit.sent("hello")) == 1


async def test_a_page_under_an_unlisted_name_is_told_why_it_cannot_call(browser, server):
    async with visiting(browser, server.address.replace("127.0.0.1", REMOTE_NAME)) as visit:
        await visit.type("hello")
        await expect(visit.notice).to_contain_text("server.allowed_origins")


async def test_plain_http_is_explained_and_written_text_stays_text(browser, strict_server):
    markup = "<img src=x> <b>bold</b> &amp;"
    await until(lambda: strict_server.health().json()["sessions"] == 0)
    async with visiting(browser, strict_server.address.replace("127.0.0.1", REMOTE_NAME)) as visit:
        await expect(visit.notice).to_contain_text("Voice needs HTTPS or localhost")
        await visit.page.get_by_label("API key").fill(KEY)
        await visit.type(markup)
        await until(lambda: visit.received("response_ended"))
        await expect(visit.turns).to_have_text([markup])
        await expect(visit.replies).to_have_text([f"you said {markup}"])
        await expect(visit.page.locator(".words :is(img, b)")).to_have_count(0)


async def test_a_failed_reply_is_marked(visit):
    await visit.type("crash")
    await expect(visit.page.locator(".entry.assistant")).to_contain_text("Failed")


async def test_a_missing_or_wrong_key_is_explained_and_the_message_is_kept(browser, strict_server):
    await until(lambda: strict_server.health().json()["sessions"] == 0)
    async with visiting(browser, strict_server.address) as visit:
        key = visit.page.get_by_label("API key")
        await visit.type("hello")
        await expect(visit.notice).to_contain_text("This server needs an API key")
        await expect(key).to_be_focused()
        await key.fill("guess")
        await visit.button("Send").click()
        await expect(visit.notice).to_contain_text("The API key is wrong")
        await key.fill(KEY)
        await key.press("Enter")
        await expect(visit.replies).to_have_text(["you said hello"])


async def test_a_full_server_is_explained(browser, strict_server):
    async with calling(browser, strict_server), visiting(browser, strict_server.address) as second:
        await second.page.get_by_label("API key").fill(KEY)
        await second.button("Start talking").click()
        await expect(second.notice).to_contain_text("The server is full")
        await expect(second.status).to_have_text("Ready")


async def test_a_call_waits_past_its_grace_for_a_loading_server_and_loses_no_text(
    browser, strict_server, monkeypatch
):
    @contextlib.asynccontextmanager
    async def loading_for_ever(*_):
        yield await asyncio.Event().wait()

    monkeypatch.setattr("duplex.gateway.hub.run_pipeline", loading_for_ever)
    voice = duplex.create_app(duplex.load_config(SCRIPTED[1]))
    loading = asyncio.create_task(voice.router.lifespan_context(voice).__aenter__())
    async with (
        hosting(Starlette(routes=[Mount("/", voice)])) as loading_address,
        relaying(strict_server.address) as relay,
        calling(browser, strict_server, relay.address) as visit,
    ):
        await until(lambda: visit.received("snapshot"))
        relay.lead_to(loading_address)
        await expect(visit.notice).to_contain_text("It cannot hear you now")
        await visit.type("blue")
        await expect(visit.page.locator(".entry.user")).to_contain_text("Not sent yet")
        await until(lambda: strict_server.health().json()["sessions"] == 0)
        relay.lead_to(strict_server.address)
        await expect(visit.replies).to_have_text(["you said blue"])
        await expect(visit.page.locator(".entry.user")).to_have_text(["Youblue"])
    loading.cancel()
    await asyncio.wait([loading])


async def test_a_connection_that_stays_down_is_explained_and_gives_text_back(
    browser, strict_server
):
    async with (
        relaying(strict_server.address) as relay,
        calling(browser, strict_server, relay.address) as visit,
    ):
        relay.stall()
        await visit.type("red")
        await visit.type("blue")
        await expect(visit.turns).to_have_text(["red", "blue"])
        relay.cut()
        await expect(visit.notice).to_contain_text("The connection was lost")
        await expect(visit.page.get_by_label("Message")).to_have_value("red blue")
        await expect(visit.turns).to_have_count(0)
        await visit.button("Start talking").click()
        await expect(visit.notice).to_contain_text("The server cannot be reached")


@pytest.mark.slow
async def test_the_page_says_that_the_server_wakes_or_sleeps_and_loses_no_word(browser):
    with serving_drowsily("sleep.idle_s=0.1") as server:
        await server.switch.until("asleep")
        async with visiting(browser, server.address) as visit:
            with server.switch.waking("held"):
                await visit.start_talking()
                await expect(visit.notice).to_contain_text("The server is waking up")
                await expect(visit.status).to_have_text("Waking up")
                await visit.play(tones.speak("red green"))
                await until(lambda: len(visit.received("waking")) > 6)  # past the page's patience
            await expect(visit.replies).to_have_text(["you said red green"])
            await expect(visit.notice).to_be_hidden()
            assert len(visit.sent("hello")) == 1
            await visit.page.reload()
            await server.switch.sleep(level=1)
            await visit.type("hello")
            await expect(visit.notice).to_contain_text("The server is asleep")
