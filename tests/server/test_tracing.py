import sys
from unittest import mock

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import duplex
from duplex.config.errors import ConfigError
from duplex.server.tracing import exporting
from duplex.session import events
from duplex.session.assignment import Assignment
from duplex.session.core import Close, Core
from duplex.stage.payloads import Tool, ToolRequest, ToolResult
from tests.session.rig import Rig
from tests.support.pictures import image_part
from tests.support.receiver import receiving
from tests.support.serving import SCRIPTED


async def test_a_call_is_a_trace_of_turns_stages_and_tools_with_no_words():
    handle = Core.handle

    def observed(core, given, now):
        trace.note(given, now, effects := handle(core, given, now))
        return effects

    async with receiving() as collector:
        async with exporting(collector.url) as observe:
            trace = observe("test", 0)
            with mock.patch.object(Core, "handle", observed):
                rig = Rig(agent=Assignment(name="a", instructions="Hush", tools=(Tool("clock"),)))
                rig.delays_s[ToolRequest], rig.tool_result = 1.0, ToolResult("noon", failed=True)
                frame = events.AddItem("user", images=(events.ImageFile.of(image_part()),))
                rig.send(frame)  # it begins no turn
                rig.play(200, "what time")
                rig.play_until(events.AudioDelta)
                rig.play(300, "stop")
                rig.play(4000)
                rig.send(Close("caller_hung_up"))
            trace.close()
        bodies = [(await collector.next()).body for _ in range(collector.deliveries.qsize())]
    [*resources] = ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans
    spans = {span.span_id: span for each in resources for span in each.scope_spans[0].spans}
    tree = {(spans[s.parent_span_id].name, s.name) for s in spans.values() if s.parent_span_id}
    stages = {("turn", name) for name in ("asr", "llm", "tool clock")}
    assert tree >= {("call", "turn"), ("llm", "synthesis"), *stages}
    assert [span.name for span in spans.values()].count("turn") == 2
    for span in spans.values():
        parent = spans.get(span.parent_span_id, span)
        assert parent.start_time_unix_nano <= span.start_time_unix_nano <= span.end_time_unix_nano
        assert span.start_time_unix_nano <= parent.end_time_unix_nano
    [tool] = [span for span in spans.values() if span.name == "tool clock"]
    assert tool.end_time_unix_nano - tool.start_time_unix_nano == pytest.approx(1e9, rel=0.01)
    assert tool.status.code == tool.status.STATUS_CODE_ERROR
    assert not any(word in body for body in bodies for word in (b"what", b"noon", b"Hush"))


async def test_tracing_without_its_extra_stops_the_start_and_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "duplex.server.tracing")
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    config = duplex.load_config(SCRIPTED[1], {"server.trace_url": "http://127.0.0.1/unused"})
    app = duplex.create_app(config)
    with pytest.raises(ConfigError, match=r"pip install -e .\.\[otel\]"):
        await app.router.lifespan_context(app).__aenter__()
