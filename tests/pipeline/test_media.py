"""Audio and pictures cross a ring once, and a stage always finds their bytes."""

import asyncio
import os

import pytest

from duplex.pipeline.chunks import End
from duplex.pipeline.priority import Urgency
from duplex.stage.payloads import AudioPart, Message, Prompt, Voice
from tests.pipeline.test_stage_actor import bench  # noqa: F401
from tests.support.pictures import image_part

SPOKEN, SHOWN = AudioPart.of(os.urandom(100_000)), image_part()
FIRST = Message.of("user", [SHOWN, "look", SPOKEN])
SECOND = Message.of("user", [AudioPart.of(os.urandom(100_000))])


class Asker:
    """Asks the stage, and counts the bytes that go to it."""

    def __init__(self, bench):  # noqa: F811
        self.bench, self.seen, self.sent_bytes, self.jobs = bench, [], 0, 0
        bench.stage.open = lambda job: self.seen.append(job.inbox.popleft()) or ["x"]
        producer = bench.client._senders["speller"]._producer
        write = producer.write

        def counting(message):
            self.sent_bytes += len(message)
            write(message)

        producer.write = counting

    def start(self, *messages, connection=None, **options):
        self.jobs += 1
        connection, prompt = connection or self.bench.connection, Prompt([*messages], **options)
        self.bench.client.start(connection, self.jobs, prompt, Urgency(0), turn=0, epoch=0)
        self.bench.client.feed(connection, self.jobs, End())
        return prompt

    async def cost(self, *messages, **options):
        """How many parts of 100 kB it takes to give the stage this whole prompt."""
        self.sent_bytes = 0
        prompt = self.start(*messages, **options)
        async with asyncio.timeout(10):
            await self.bench.until(lambda: End() in self.bench.got[self.jobs])
        assert self.seen[-1] == prompt
        assert len(self.bench.got[self.jobs]) == 2
        return self.sent_bytes // 100_000


@pytest.fixture
def asker(bench):  # noqa: F811
    return Asker(bench)


def test_a_message_of_parts_has_its_text_and_its_speech_as_ever():
    message = Message.of("user", ["a", "", "b", SPOKEN, SHOWN, "c", SPOKEN])
    assert message.parts == ("a b", SPOKEN, SHOWN, "c", SPOKEN)
    assert (message.text, message.pcm) == ("a b c", SPOKEN.data * 2)
    assert Message.of("user", ["a", "b"]) == Message("user", "a b")
    assert Message("user", "a", pcm=SPOKEN.data).parts == (SPOKEN, "a")


async def test_only_new_media_are_sent(asker):
    assert await asker.cost(FIRST) == 1
    assert await asker.cost(FIRST, SECOND) == 1
    assert await asker.cost(FIRST, SECOND) == 0


async def test_media_that_have_left_the_history_are_forgotten(asker):
    await asker.cost(FIRST)
    await asker.cost(SECOND)
    assert await asker.cost(FIRST) == 1


async def test_an_aside_or_a_prompt_without_media_displaces_nothing(asker):
    await asker.cost(FIRST)
    await asker.cost(SECOND, aside=True)
    await asker.cost(Message("system", "Be brief."))
    assert await asker.cost(FIRST) == 0


async def test_the_media_of_a_job_that_is_cancelled_unread_serve_the_next(asker):
    asker.start(FIRST)
    asker.bench.client.cancel(asker.bench.connection, asker.jobs)
    assert await asker.cost(FIRST) == 0


async def test_a_stage_that_has_restarted_is_sent_the_media_again(asker):
    await asker.cost(FIRST)
    asker.bench.configure()
    assert await asker.cost(FIRST, SECOND) == 3
    assert await asker.cost(FIRST, SECOND) == 0


async def test_a_voices_clip_is_sent_when_it_is_new_and_after_a_restart(asker):
    said, (mine, yours) = Message("user", "a"), (Voice(clip=os.urandom(100_000)) for _ in range(2))
    voices = mine, mine, None, Voice("ada"), mine, yours, yours
    assert [await asker.cost(said, voice=voice) for voice in voices] == [1, 0, 0, 0, 0, 1, 0]
    asker.bench.configure()
    assert [await asker.cost(said, voice=yours) for _ in range(2)] == [1, 0]


async def test_one_session_cannot_name_the_media_of_another(asker):
    await asker.cost(FIRST)
    other = asker.bench.connect()
    other.media.strip(Prompt([FIRST]))
    assert await asker.cost(FIRST, connection=other) == 1


async def test_media_larger_than_the_ring_arrive(asker):
    large = Message.of("user", [AudioPart.of(os.urandom(5_000_000))])
    assert await asker.cost(large) == 50
    assert await asker.cost(large) == 0
