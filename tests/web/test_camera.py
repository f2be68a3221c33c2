"""The page with Chromium's made-up camera, which is green, and a scripted model that sees."""

import pytest
from playwright.async_api import expect

from tests.support.serving import SCRIPTED, serving
from tests.web.browsing import until, visiting

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.fixture(scope="module")
def seeing_server(browser):
    with serving(*SCRIPTED, "--set=stages.llm.kind=tests.support.scripted:SeeingLlm") as server:
        yield server


def frames(visit):
    return [each for each in visit.received("item_added") if each["item"]["images"]]


async def test_the_camera_is_shown_to_the_model_until_the_call_ends(browser, seeing_server):
    async with visiting(browser, seeing_server.address, microphone="device") as visit:
        camera, preview = visit.button("Camera"), visit.page.locator("#preview")
        await expect(camera).to_be_hidden()
        await visit.type("one")
        await camera.click()
        await expect(visit.notice).to_contain_text("The camera is blocked")
        await visit.page.context.grant_permissions(["camera"])
        await camera.click()
        await expect(preview).to_be_visible()
        await expect(visit.notice).to_be_hidden()
        await until(lambda: len(frames(visit)) > 2)
        await visit.type("two")
        await expect(visit.replies.last).to_have_text("green green green two")
        await expect(visit.turns).to_have_text(["one", "two"])
        track = await preview.evaluate_handle("(video) => video.srcObject.getTracks()[0]")
        await visit.button("End call").click()
        await expect(preview).to_be_hidden()
        await expect(camera).to_be_hidden()
        assert await track.evaluate("(track) => track.readyState") == "ended"


async def test_there_is_no_camera_button_where_the_model_cannot_see(visit):
    await visit.type("one")
    await expect(visit.replies).to_have_text(["you said one"])
    await expect(visit.button("Camera")).to_be_hidden()
