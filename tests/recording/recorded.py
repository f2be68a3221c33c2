"""Recordings of calls in virtual time, written by the real recorder."""

import asyncio
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
from mcap.writer import MCAP0_MAGIC, Writer
from typer.testing import CliRunner

from duplex import load_config
from duplex.cli import app
from duplex.recording.reader import read_recording
from duplex.recording.writer import recorders
from duplex.session import events
from duplex.session.core import Core
from tests.session.rig import Rig
from tests.support.serving import SCRIPTED, until


def record(folder, script, **options):
    """Record what `script` does with a `Rig`. Return the file and the rig."""
    folder = Path(tempfile.mkdtemp(dir=folder))
    overrides = {key: value for key, value in options.items() if "." in key}
    handle = Core.handle

    async def run():
        source = options.get("config", SCRIPTED[1])
        config = load_config(source, overrides | {"server.record": str(folder)})
        async with recorders(config) as [observe]:
            observer = observe("test", 7)

            def observed(core, given, now):
                effects = handle(core, given, now)
                observer.note(given, now, effects)
                return effects

            with mock.patch.object(Core, "handle", observed):
                script(rig := Rig(**options))
            return rig

    rig = asyncio.run(run())
    [path] = folder.iterdir()
    return path, rig


async def recording_of(session_id, folder):
    """Wait for a call's whole recording. A running server finishes it just after the call ends."""

    def whole():
        paths = folder.glob(f"*{session_id}.mcap")
        return [
            path for path in paths if path.read_bytes()[len(MCAP0_MAGIC) :].endswith(MCAP0_MAGIC)
        ]

    [path] = await until(whole)
    return path


def barge_in(rig):
    """A "mhmm" pauses the counting, and "stop" ends it."""
    rig.play(200, "count")
    rig.play_until(events.AudioDelta)
    rig.play(600, "mhmm", 1200, "stop")
    rig.play_until(events.ResponseStarted)
    rig.play_until(events.ResponseEnded)
    rig.play(200)


def type_in(rig, text):
    """Send a message as the page does."""
    for command in (events.CancelResponse(), events.AddItem("user", text), events.Respond()):
        rig.send(command)


def rewrite(source, target, change, *, profile="duplex", number="1"):
    """A copy, in which `change` has had its way with the session and the list of steps."""
    recording = read_recording(source)
    session, steps = msgspec.to_builtins(
        (recording.session, recording.steps), builtin_types=[bytes]
    )
    change(session, steps)
    writer = Writer(str(target))
    writer.start(profile)
    writer.add_metadata("duplex", {"format": number, "version": session["version"]})
    for topic, messages in (("session", [session]), ("steps", steps), ("novel", [1])):
        channel = writer.register_channel(topic, "msgpack", 0)
        for sequence, message in enumerate(messages, 1):
            writer.add_message(channel, 0, msgspec.msgpack.encode(message), 0, sequence)
    writer.finish()
    return target


def effects_of(steps, kind):
    return [effect for step in steps for effect in step["effects"] if effect["type"] == kind]


def replay(*arguments, status=0):
    result = CliRunner().invoke(
        app, ["replay", *map(str, arguments)], catch_exceptions=False, env={"COLUMNS": "160"}
    )
    assert result.exit_code == status, result.output
    return result.output
