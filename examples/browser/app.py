"""This back end serves the page, and mints a client secret for each call. See docs/guide/webrtc.md.

A real one would first check who is asking.
"""

import os
from pathlib import Path

import httpx
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

DUPLEX_URL = os.environ.get("DUPLEX_URL", "http://127.0.0.1:8998")
HEADERS = {"api-key": os.environ.get("DUPLEX_API_KEY", "")}


async def ticket(_: Request) -> JSONResponse:
    async with httpx.AsyncClient(base_url=DUPLEX_URL, headers=HEADERS) as client:
        minted = (await client.post("/v1/realtime/client_secrets")).raise_for_status().json()
    return JSONResponse({"apiKey": minted["value"], "url": f"{DUPLEX_URL}/v1/realtime/calls"})


page = StaticFiles(directory=Path(__file__).parent, html=True)
app = Starlette(routes=[Route("/ticket", ticket, methods=["POST"]), Mount("/", page)])
