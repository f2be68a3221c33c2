import contextlib
from types import SimpleNamespace

import httpx
import pytest_asyncio
from openai import AsyncOpenAI

from duplex import load_config
from duplex.gateway.app import Gateway
from tests.support.serving import SCRIPTED, hosting

STAGES = "tests.gateway.protocols.http.stages"
KEYS = {
    "stages.asr.kind": f"{STAGES}:Asr",
    "stages.tts.kind": f"{STAGES}:Tts",
    "stages.vad.process": "models",
    "stages.vad.lanes": 2,
    "server.api_key": "sesame",
    "server.allowed_origins": ["https://ours.example"],
    "server.drain_s": 0.3,
    "agents.desk": {"voice": "green", "keywords": ["Ada"], "languages": ["en", "es"]},
    "http": {"max_requests": 2, "max_upload_mb": 2, "max_audio_s": 60},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def served():
    """The SDK checks every answer against its own types."""
    gateway = Gateway(load_config(SCRIPTED[1], KEYS))
    async with contextlib.AsyncExitStack() as stack:
        url = f"http://{await stack.enter_async_context(hosting(gateway.app()))}"
        headers = {"authorization": "Bearer sesame"}
        http = httpx.AsyncClient(base_url=url, headers=headers, trust_env=False, timeout=60)
        sdk = AsyncOpenAI(
            api_key="sesame", base_url=f"{url}/v1", max_retries=0, _strict_response_validation=True
        )
        await stack.enter_async_context(http)
        await stack.enter_async_context(sdk)
        yield SimpleNamespace(gateway=gateway, http=http, sdk=sdk)
