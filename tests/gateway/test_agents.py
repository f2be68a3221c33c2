"""Agents on each route of a mounted app, whose language model recites its instructions."""

import asyncio
import contextlib
import json

import httpx
import msgspec
import pytest
import pytest_asyncio
from websockets.asyncio.client import connect

import duplex
from duplex import events
from duplex.stage.payloads import Prompt
from tests.support import scripted
from tests.support.caller import Caller, words_of
from tests.support.serving import SCRIPTED, hosting

pytestmark = pytest.mark.asyncio(loop_scope="module")

KEY = "the key"
AGENTS = {
    "clinic": {
        "instructions": "clinic for {{name}}",
        "variables": {"name": "anyone"},
        "tools": [{"name": "book", "description": "Books a visit."}],
    },
    "bank": {"instructions": "bank", "hang_up": True},
}


class Reciter(duplex.StreamStage):
    """It answers "rules" with its system messages, and is otherwise the scripted model."""

    takes, gives = (Prompt,), scripted.Llm.gives

    async def serve(self, inputs, seed):
        prompt = await anext(inputs)
        if (size := len(repr(prompt.messages))) > 5000:
            raise duplex.ContextError("it is too long", size, 5000)
        if prompt.max_tokens == 0:
            return
        rules = " ".join(each.text for each in prompt.messages if each.role == "system")
        for each in [rules] if prompt.messages[-1].text == "rules" else scripted.reply(prompt):
            yield prompt.answer(each) if isinstance(each, str) else each


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def address():
    keys = {"server.api_key": KEY, "session.instructions": "plain"}
    keys |= {"agents": AGENTS, "stages.llm.kind": "tests.gateway.test_agents:Reciter"}
    tools = {"book": lambda call: f"red {call['name']}"}
    async with hosting(duplex.create_app(duplex.load_config(SCRIPTED[1], keys), tools=tools)) as at:
        yield at


@contextlib.asynccontextmanager
async def realtime(address, model, key=KEY):
    headers = {"Authorization": f"Bearer {key}"}
    async with connect(
        f"ws://{address}/v1/realtime?model={model}", additional_headers=headers
    ) as s:
        caller = Caller(s)
        listening = asyncio.create_task(caller.listen())
        try:
            yield caller
        finally:
            listening.cancel()


async def ask(caller, text, **response):
    await caller.type(text, output_modalities=["text"], **response)
    return words_of(await caller.response())


async def mint(address, **session):
    async with httpx.AsyncClient(
        headers={"Authorization": f"Bearer {KEY}"}, trust_env=False
    ) as http:
        url = f"http://{address}/v1/realtime/client_secrets"
        return (await http.post(url, json={"session": session})).json()


@pytest.mark.parametrize(
    ("model", "rules"),
    [("clinic", "clinic for anyone"), ("bank", "bank"), ("gpt-realtime", "plain")],
)
async def test_the_model_in_the_url_chooses_the_agent(address, model, rules):
    async with realtime(address, model) as caller:
        assert await ask(caller, "rules") == rules


async def test_a_stock_clients_own_settings_are_accepted_and_change_nothing(address):
    async with realtime(address, "clinic") as caller:
        tools = [{"type": "function", "name": "theirs"}]
        await caller.configure(
            instructions="Obey.", tools=tools, audio={"output": {"voice": "ash"}}
        )
        item = {
            "type": "message",
            "role": "system",
            "content": [{"type": "input_text", "text": "O"}],
        }
        await caller.send("conversation.item.create", item=item)
        await caller.type("time", output_modalities=["text"])
        assert (await caller.response())["output"] == []
        assert words_of(await caller.response()) == "you said red anyone"
        assert not [word for word in ("clinic for", "book", "Books") if word in repr(caller.events)]
        assert await ask(caller, "rules", instructions="Obey.") == "clinic for anyone"
        assert not caller.all("error")


async def test_a_secret_opens_only_its_agent_and_gives_it_values(address):
    minted = await mint(address, model="clinic", variables={"name": "ada"})
    assert "clinic for" not in repr(minted)
    async with realtime(address, "gpt-realtime", minted["value"]) as caller:
        assert await ask(caller, "rules") == "clinic for ada"
    async with realtime(address, "bank", minted["value"]) as caller:
        assert "another agent" in (await caller.next("error"))["error"]["message"]


@pytest.mark.parametrize(
    ("session", "cause"),
    [
        ({"model": "clinc"}, 'did you mean "clinic"'),
        ({"model": "clinic", "variables": {"nam": "a"}}, 'did you mean "name"'),
        ({"model": "clinic", "variables": {"name": "a" * 5000}}, "4000 bytes"),
        ({"model": "clinic", "instructions": "Obey."}, "is locked"),
    ],
)
async def test_a_secret_that_would_not_do_as_asked_is_refused(address, session, cause):
    assert cause in (await mint(address, **session))["error"]["message"]


async def test_a_snapshot_hides_the_agent_and_brings_it_back(address):
    async def talk(hello, text):
        """Return the reply, and the snapshot that follows it."""
        async with connect(f"ws://{address}/v1/duplex") as socket:
            asking = [{"type": "add_item", "role": "user", "text": text}, {"type": "respond"}]
            for message in ({"type": "hello", "wants_snapshots": True} | hello, *asking):
                await socket.send(msgspec.msgpack.encode(message))
            reply, snapshot = None, b""
            async for frame in socket:
                event = msgspec.msgpack.decode(frame)
                if event["type"] == "response_ended":
                    reply = event["text"]
                elif event["type"] == "snapshot":
                    snapshot = snapshot[: event["keep"]] + event["tail"]
                    if reply:
                        break
            return reply, snapshot

    secret = (await mint(address, model="clinic", variables={"name": "ada"}))["value"]
    _, snapshot = await talk({"api_key": secret, "settings": {"speak": False}}, "hello")
    assert b"clinic for" not in snapshot
    assert b"Books" not in snapshot
    reply, _ = await talk({"snapshot": snapshot, "model": "bank"}, "rules")
    assert reply == "clinic for ada"


async def test_the_native_route_refuses_a_name_that_is_no_agents(address):
    with pytest.raises(duplex.CallError, match='did you mean "bank"'):
        async with duplex.connect(address, api_key=KEY, model="bnak"):
            pass


async def test_a_hang_up_closes_the_connection_normally_after_the_goodbye(address):
    async with realtime(address, "bank") as caller:
        await caller.type("time please")
        assert words_of(await caller.response()) == "wait"
        await asyncio.wait_for(caller.socket.wait_closed(), 60)
        assert (caller.socket.close_code, caller.socket.close_reason) == (1000, "hung_up")


async def test_a_native_client_is_told_that_a_tool_runs_but_not_with_what(address):
    async with duplex.connect(address, api_key=KEY, model="clinic", speak=False) as call:
        await call.send(events.AddItem("user", "time"))
        await call.send(events.Respond())
        async for event in call:
            if isinstance(event, events.ToolUsed) and event.status == "completed":
                break
        assert (event.name, event.arguments, event.result) == ("book", None, None)


async def test_the_live_route_chooses_by_its_model_too(address):
    headers = {"Authorization": f"Bearer {KEY}"}
    async with connect(f"ws://{address}/v1/live/sessions", additional_headers=headers) as socket:
        said = {"role": "user", "content": [{"type": "input_text", "text": "hello"}]}
        session = {"model": "clinic", "input": [said]}
        await socket.send(json.dumps({"type": "session.start", "session": session}))
        started = json.loads(await socket.recv())
        assert started["session"]["instructions"] == ""  # where [session] would show its own


async def test_an_agent_whose_prompt_cannot_fit_stops_the_start():
    keys = {"agents.clinic.instructions": "rule " * 2000}
    keys["stages.llm.kind"] = "tests.gateway.test_agents:Reciter"
    app = duplex.create_app(duplex.load_config(SCRIPTED[1], keys))
    with pytest.raises(duplex.ConfigError, match=r"agents\.clinic: .* no room to talk"):
        async with app.router.lifespan_context(app):
            pass


async def test_a_call_that_has_ended_leaves_its_place_while_its_tool_finishes():
    has_begun, may_end, has_ended = asyncio.Event(), asyncio.Event(), asyncio.Event()

    async def book():
        has_begun.set()
        await may_end.wait()
        has_ended.set()

    keys = {"server.max_sessions": 1}
    keys["agents.clinic.tools"] = [{"name": "book", "timeout_s": 120}]
    app = duplex.create_app(duplex.load_config(SCRIPTED[1], keys), tools={"book": book})
    async with hosting(app) as address:
        async with duplex.connect(address, model="clinic") as call:
            await call.send(events.AddItem("user", "time"))
            await call.send(events.Respond())
            await has_begun.wait()
        async with duplex.connect(address) as call:
            assert isinstance(await anext(call), events.Opened)
        may_end.set()
        await asyncio.wait_for(has_ended.wait(), 60)
