"""A reply comes in many pieces, each with its voice, and a voice's clip can be over a megabyte."""

from duplex.pipeline.chunks import Stamp
from duplex.pipeline.worker.stage_actor import RunningJob
from duplex.stage.payloads import Say, Voice


def test_a_clip_travels_once_in_a_job_and_is_in_every_piece_that_the_stage_takes():
    sent, stamp = [], Stamp(session=1, turn=0, epoch=0, job=1)
    writer, speaker = (
        RunningJob(stamp, 0, lambda _, chunk: sent.append(chunk.body), {"Say": ["tts"]})
        for _ in range(2)
    )
    mine, yours = Voice(clip=bytes(1000), transcript="Hello."), Voice(clip=bytes(2000))
    says = [Say("word", voice) for voice in (mine, mine, mine, yours, yours, Voice("ada"), yours)]
    for say in says:
        writer.emit(say)
    for say in sent:
        speaker.receive(say)
    assert list(speaker.inbox) == says
    assert sum(len(say.voice.clip) for say in sent) < 3100
