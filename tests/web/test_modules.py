"""The page's modules that have no I/O, run in the browser."""

import msgspec
import pytest
import pytest_asyncio

from tests.web.browsing import visiting

pytestmark = pytest.mark.asyncio(loop_scope="session")

EDGES = [2**bits + step for bits in (0, 5, 7, 8, 15, 16, 31, 32, 52) for step in (-1, 0, 1)]
LENGTHS = (0, 15, 16, 31, 32, 255, 256, 65535, 65536)
VALUES = [
    *(None, True, False, 0.5, -1e300, "\ufeffnaïve 語 🎙", {"__proto__": {"a": [1, None]}}),
    *EDGES,
    *(-edge for edge in EDGES),
    *("x" * length for length in LENGTHS),
    *(b"\xff" * length for length in LENGTHS),
    *([1] * length for length in (0, 15, 16, 65536)),
    *({f"k{key}": 1 for key in range(length)} for length in (0, 15, 16, 256)),
]


@pytest_asyncio.fixture(scope="module", loop_scope="session")
async def visit(browser, server):
    """These tests leave the page as it was, so they share one."""
    async with visiting(browser, server.address) as visit:
        yield visit


async def test_the_codec_reads_what_msgspec_writes_and_the_reverse(visit):
    written = await visit.page.evaluate(
        """async (hex) => {
            const { decode, encode } = await import("./wire/msgpack.js");
            const bytes = Uint8Array.from(hex.match(/../g), (pair) => parseInt(pair, 16));
            const again = encode(decode(bytes));
            return Array.from(again, (byte) => byte.toString(16).padStart(2, "0")).join("");
        }""",
        msgspec.msgpack.encode(VALUES).hex(),
    )
    assert msgspec.msgpack.decode(bytes.fromhex(written)) == VALUES


async def test_the_codec_refuses_what_is_not_exactly_one_value(visit):
    errors = await visit.page.evaluate(
        """async (inputs) => {
            const { decode } = await import("./wire/msgpack.js");
            return inputs.map((input) => {
                try { return decode(Uint8Array.from(input)); } catch (error) { return error.name; }
            });
        }""",
        [[], [0xC1], [0xA3, 0x61], [1, 2], [0xDD, 0xFF, 0xFF, 0xFF, 0xFF]],
    )
    assert errors == ["RangeError"] * 5


async def run_jitter_buffer(visit, steps):
    """At 100 Hz, where a sample is 10 ms. `play` renders two samples."""
    return await visit.page.evaluate(
        f"""async () => {{
            const {{ JitterBuffer }} = await import("./audio/jitter-buffer.js");
            const buffer = new JitterBuffer(100);
            const push = (id, ...samples) => buffer.push(id, Int16Array.from(samples));
            const heard = [];
            const play = (times = 1) => {{
                while (times--) {{
                    const output = new Float32Array(2);
                    buffer.render(output);
                    heard.push(...output.map((sample) => sample * 32768));
                }}
            }};
            {steps}
            return [heard, buffer.playhead];
        }}"""
    )


async def test_a_pause_is_silent_at_once_and_loses_nothing(visit):
    assert await run_jitter_buffer(
        visit,
        """push("a", 1, 2, 3); push("a", 4, 5, 6); play();
        buffer.isPaused = true; play();
        buffer.isPaused = false; play(2);""",
    ) == [[1, 2, 0, 0, 3, 4, 5, 6], {"responseId": "a", "playedMs": 60}]


async def test_clearing_drops_the_queue_and_ends_a_pause(visit):
    assert await run_jitter_buffer(
        visit,
        """push("a", 1, 2, 3, 4, 5, 6); play();
        buffer.isPaused = true; buffer.clear(); play();
        push("b", 7, 8, 9, 10, 11, 12); play();""",
    ) == [[1, 2, 0, 0, 7, 8], {"responseId": "b", "playedMs": 20}]


async def test_a_scrap_of_audio_waits_for_more_but_not_for_ever(visit):
    heard, _ = await run_jitter_buffer(visit, 'push("a", 1); play(3);')
    assert heard == [0, 0, 0, 0, 1, 0]
