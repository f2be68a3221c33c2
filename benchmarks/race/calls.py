"""Every server in the race gets the same questions, instructions and limits."""

from functools import cache

from duplex.audio.files import read_audio
from duplex.audio.formats import Samples
from duplex.load.questions import Question, read_questions
from duplex.load.scenario import REALTIME_RATE_HZ, Scenario
from tests.support import people

WINDOW_MS = 500
# Replies are asked to be long and are then cut.
INSTRUCTIONS = "You are a helpful voice assistant. Explain each answer fully."
MAX_TOKENS = 24
# A small model copies the length of its first reply for the whole call, and one word that is heard
# differently can decide that. So against the peer, every reply of either side runs to the limit.
LIKE_THE_PEER = (
    f"--set=stages.llm.min_tokens={MAX_TOKENS}",
    "--set=stages.llm.sampling.repetition_penalty=1",
)


@cache
def questions() -> tuple[list[Question], str]:
    """Return real callers' turns of about 2 s if they are at hand, and say what was chosen."""
    real = [
        Question(row["transcript"], _speech(row), REALTIME_RATE_HZ)
        for row in people.rows("turns")
        if 1.6 <= float(row["end"]) <= 4 and not row["pauses"]
    ]
    chosen = real or read_questions(REALTIME_RATE_HZ)
    mean_s = sum(end - start for start, end in map(Question.audible_s, chosen)) / len(chosen)
    kind = "turns of real callers" if real else "bundled questions, which are synthesised"
    return chosen, f"{len(chosen)} {kind}, with a mean length of {mean_s:.1f} s"


def _speech(row: dict) -> Samples:
    """Cut off the line's noise, as delays count from the last sound."""
    return read_audio(row["path"], REALTIME_RATE_HZ)[: round(float(row["end"]) * REALTIME_RATE_HZ)]


def scenario(callers: int, seconds: float, **changes: object) -> Scenario:
    """Callers hear each reply out, so that every server does the same work in a turn."""
    usual = {
        "instructions": INSTRUCTIONS,
        "max_tokens": MAX_TOKENS,
        "silence_ms": WINDOW_MS,
        "transcripts": True,
        "interrupt_rate": 0,
    }
    return Scenario(callers=callers, seconds=seconds, **usual | changes)


def long_instructions(words: int) -> str:
    """Add a timetable to the usual instructions, until they have about that many words."""
    places = "the airport", "the waterfront", "the university", "the hospital", "the old market"
    text, route = INSTRUCTIONS, 0
    while len(text.split()) < words:
        route += 1
        start, end = places[route % 5], places[(route + 1 + route // 5 % 4) % 5]
        text += (
            f" Bus {route} leaves from {start} every {10 + route % 4 * 5} minutes and goes to"
            f" {end}. It runs all week, has room for a wheelchair, and takes cash or a card."
        )
    return text
