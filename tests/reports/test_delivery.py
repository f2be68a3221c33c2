"""How reports get to their receiver."""

import asyncio
import json
import os
import signal

import httpx
import pytest
from structlog.testing import capture_logs
from websockets.asyncio.client import connect

import duplex
from duplex.config.errors import ConfigError
from duplex.reports import outbox, sender, signature
from duplex.reports.delivery import reporting
from duplex.reports.observer import call_reporters
from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.core import Close, Open
from duplex.session.turns.dialogue import Dialogue
from tests.recording.recorded import recording_of, replay
from tests.support.receiver import receiving
from tests.support.serving import SCRIPTED, hosting, serving, until


@pytest.fixture
async def receiver(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.delenv(signature.SECRET_VARIABLE, raising=False)
    monkeypatch.setattr(sender, "_FIRST_RETRY_S", 0.02)
    async with receiving() as receiver:
        yield receiver


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "duplex/outbox"


def configured(url, **more):
    return duplex.load_config(SCRIPTED[1], {"agents.clinic.report_url": url, **more})


def call(reports, session_id="abc"):
    [observe] = call_reporters(configured("http://127.0.0.1"), reports.drafts)
    observer = observe(session_id, 0)
    observer.note(Open(agent=Assignment(name="clinic", instructions="")), 0, [])
    observer.note(Close("caller_hung_up"), 1, [])
    observer.close()


def figure(reports, name, **labels):
    samples = (sample for family in reports.collect() for sample in family.samples)
    return next(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def test_the_signature_is_that_of_the_specifications_own_example(monkeypatch, tmp_path):
    monkeypatch.setenv("MINE", "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw")
    monkeypatch.setattr(signature.time, "time", lambda: 1614265330)
    key = signature.signing_key("clinic", "MINE", tmp_path)
    headers = signature.signed_headers(key, "msg_p5jXN8AQM9LWM0D4loKWxJek", b'{"test": 2432232314}')
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


async def test_a_url_alone_gives_a_signed_report_and_private_files(receiver, folder):
    receiver.status = 307
    async with reporting(configured(receiver.url)) as reports:
        call(reports)
        first, second = await receiver.next(), await receiver.next()
        modes = {path.stat().st_mode & 0o777 for path in (folder, *folder.rglob("*"))}
        assert (modes, figure(reports, "duplex_reports_pending")) == ({0o700, 0o600}, 1)
        receiver.status = 200
        await until(lambda: figure(reports, "duplex_reports_pending") == 0)
        assert figure(reports, "duplex_reports_total", result="delivered") == 1
        assert figure(reports, "duplex_report_failures_total") >= 2
    assert (second.path, second.body) == ("/calls", first.body)
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert second.is_signed_with((folder / "secret").read_text())
    assert not list(folder.glob("*/*"))


async def test_the_secret_comes_from_the_environment(receiver, folder, monkeypatch):
    monkeypatch.setenv(signature.SECRET_VARIABLE, "plain words")
    async with reporting(configured(receiver.url)) as reports:
        call(reports)
    assert (await receiver.next()).is_signed_with("plain words")
    assert not (folder / "secret").exists()
    with pytest.raises(ConfigError, match="report_secret_env: set the variable UNSET"):
        await reporting(
            configured(receiver.url, **{"agents.clinic.report_secret_env": "UNSET"})
        ).__aenter__()


@pytest.mark.parametrize("url", ["http://127.0.0.1:port/", "http://127.0.0.1:99999/", "http://:1/"])
async def test_an_address_that_can_never_work_stops_the_start(url, folder):
    with pytest.raises(ConfigError, match=r"agents\.clinic\.report_url"):
        await reporting(configured(url, **{"server.outbox": str(folder)})).__aenter__()


async def test_servers_that_share_an_outbox_send_each_report_once_and_only_their_own(receiver):
    receiver.status = 503
    async with reporting(config := configured(receiver.url)) as reports:
        for number in range(20):
            call(reports, f"s{number}")
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as client:
        await client.post(receiver.url)  # it comes after any try that the stop cut short
    receiver.status, receiver.deliveries = 200, asyncio.Queue()
    with capture_logs() as log:
        async with reporting(configured(f"{receiver.url}/other")):
            pass
    assert "reports wait for another report_url" in [line["event"] for line in log]
    async with reporting(config) as one, reporting(config) as other:
        sent = [await receiver.next() for _ in range(20)]
        await until(lambda: not any(figure(r, "duplex_reports_pending") for r in (one, other)))
    assert receiver.deliveries.empty()
    assert len({each.report["session_id"] for each in sent if each.path == "/calls"}) == 20


async def test_nothing_leaves_the_outbox_silently(receiver, folder, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_REPORTS", 2)
    receiver.status = 500
    with capture_logs() as log:
        async with reporting(configured(receiver.url)) as reports:
            for name in "abc":
                call(reports, name)
            await until(lambda: figure(reports, "duplex_reports_total", result="lost") == 1)
            os.utime(next(folder.glob("*/*-b.json")), (0, 0))
            await until(lambda: figure(reports, "duplex_reports_total", result="abandoned") == 1)
    assert sorted(path.name[15:] for path in folder.glob("*/*")) == ["b.failed", "c.json"]
    errors = [line["event"] for line in log if line["log_level"] == "error"]
    assert errors == ["report lost", "report abandoned"]


async def test_a_report_that_the_disk_refuses_is_still_sent(receiver, folder):
    async with reporting(configured(receiver.url)) as reports:
        [own] = folder.glob("clinic-*")
        own.rmdir()
        own.touch()
        call(reports)
        assert (await receiver.next()).report["session_id"] == "abc"


async def test_every_way_of_ending_gives_its_reason(receiver, tmp_path, monkeypatch):
    monkeypatch.delattr(Dialogue, "retrieve")
    more = {"server.record": str(tmp_path / "r"), "agents.clinic.hang_up": True}
    reports = []

    async def ending(act):
        async with connect(f"ws://{address}/v1/realtime?model=clinic", proxy=None) as socket:
            await socket.recv()
            await act(socket)
            await socket.wait_closed()
        reports.append((await receiver.next()).report)
        return reports[-1]["ended"]

    async def cut(socket):
        socket.transport.abort()

    async def part(socket):
        content = [{"type": "input_text", "text": "time please"}]
        item = {"type": "message", "role": "user", "content": content}
        await socket.send(json.dumps({"type": "conversation.item.create", "item": item}))
        await socket.send(json.dumps({"type": "response.create"}))

    crash = json.dumps({"type": "conversation.item.retrieve", "item_id": "any"})
    async with hosting(duplex.create_app(configured(receiver.url, **more))) as address:
        assert await ending(lambda socket: socket.close()) == "caller_hung_up"
        assert await ending(lambda socket: socket.close(None)) == "caller_hung_up"
        assert await ending(cut) == "connection_lost"
        assert await ending(lambda socket: socket.send(crash)) == "server_error"
        assert await ending(part) == "agent_hung_up"
        path = await recording_of(reports[-1]["session_id"], tmp_path / "r")
        assert "hang_up [hidden]" in await asyncio.to_thread(replay, path, "--against", address)
        again = (await receiver.next()).report
        assert (again["agent"], again["ended"]) == ("clinic", "agent_hung_up")
        async with httpx.AsyncClient(trust_env=False) as client:
            assert "duplex_reports_pending{" in (await client.get(f"http://{address}/metrics")).text
    # This limit has a server of its own, since on a busy machine it would end the other calls too.
    more |= {"server.max_idle_s": 0.5}
    async with hosting(duplex.create_app(configured(receiver.url, **more))) as address:
        assert await ending(lambda socket: socket.wait_closed()) == "idle"
    for report in reports:
        path = await recording_of(report["session_id"], tmp_path / "r")
        assert json.loads(replay(path, "--json")) == report


async def test_reports_outlast_a_kill_and_a_shutdown_reports_the_calls_that_it_cuts(
    receiver, folder
):
    schema = 'report_schema={type="object", required=["colour"]}'
    options = *SCRIPTED, "--set", f"agents.clinic.report_url={receiver.url}"
    options += "--set", f"agents.clinic.{schema}"

    async def talk(call):
        await call.send(events.AddItem("user", "blue"))
        while not isinstance(await anext(call), events.ItemAdded):
            pass

    receiver.status = 503
    with serving(*options) as server:
        async with duplex.connect(server.address, model="clinic") as first:
            await talk(first)
        refused = await receiver.next()
        server.process.kill()
    receiver.status, receiver.deliveries = 200, asyncio.Queue()
    with serving(*options) as server:
        again = await receiver.next()
        assert (again.body, again.report["fields"]) == (refused.body, {"colour": "red"})
        assert again.is_signed_with((folder / "secret").read_text())
        async with duplex.connect(server.address, model="clinic") as second:
            await talk(second)
            server.process.send_signal(signal.SIGINT)
            report = (await receiver.next()).report
            await asyncio.to_thread(server.process.wait, 20)
    assert (report["ended"], report["fields"]) == ("server_shutdown", {"colour": "red"})
