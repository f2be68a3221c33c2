import pytest

import duplex
from duplex.session.turns.dialogue import Dialogue
from tests.support.caller import calling, words_of
from tests.support.serving import SCRIPTED, hosting


async def test_a_session_that_crashes_frees_its_place_and_harms_no_other(monkeypatch):
    monkeypatch.delattr(Dialogue, "retrieve")
    config = duplex.load_config(SCRIPTED[1], {"server.max_sessions": 2})
    async with hosting(duplex.create_app(config)) as address, calling(address) as other:
        async with duplex.connect(address) as call:
            await anext(call)
            await call.send(duplex.events.RetrieveItem("any"))
            with pytest.raises(duplex.CallError, match="1011"):
                await anext(call)
        async with calling(address) as caller:
            await caller.send("conversation.item.retrieve", item_id="any")
            await caller.socket.wait_closed()
            assert caller.socket.close_code == 1011
        async with duplex.connect(address):
            await other.type("red")
            assert words_of(await other.response()) == "you said red"
