"""The page where it is not at the root of a plain HTTP server."""

import contextlib

import pytest
from playwright.async_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import duplex
from duplex.pipeline.host.pipeline import run_pipeline
from tests.support.certificates import self_signed
from tests.support.serving import SCRIPTED, hosting, serving
from tests.web.browsing import visiting

pytestmark = pytest.mark.asyncio(loop_scope="session")


@contextlib.asynccontextmanager
async def mounted(browser):
    voice = duplex.create_app(duplex.load_config(SCRIPTED[1]))
    async with (
        hosting(Starlette(routes=[Mount("/voice", voice)])) as address,
        visiting(browser, f"{address}/voice") as visit,
    ):
        yield voice, visit


async def test_the_page_works_over_tls(browser, tmp_path):
    cert, key = self_signed(tmp_path)
    with serving(*SCRIPTED, "--tls-cert", cert, "--tls-key", key) as server:
        tls = {"scheme": "https", "ignore_https_errors": True}
        async with visiting(browser, server.address, **tls) as visit:
            await visit.start_talking()
            await visit.type("hello")
            await expect(visit.replies).to_have_text(["you said hello"])


async def test_the_page_says_if_a_mounted_app_has_no_lifespan(browser):
    async with mounted(browser) as (_, visit):
        await visit.type("hello")
        await expect(visit.notice).to_contain_text("must run its lifespan")


async def test_under_a_prefix_the_page_waits_for_a_server_that_is_starting(browser, monkeypatch):
    @contextlib.asynccontextmanager
    async def once_the_page_waits(*arguments):
        await visit.type("hello")
        await expect(visit.notice).to_contain_text("The server is still starting")
        async with run_pipeline(*arguments) as pipeline:
            yield pipeline

    monkeypatch.setattr("duplex.gateway.hub.run_pipeline", once_the_page_waits)
    async with mounted(browser) as (voice, visit), voice.router.lifespan_context(voice):
        await expect(visit.replies).to_have_text(["you said hello"])
        await expect(visit.notice).to_be_hidden()
        await visit.button("End call").click()
