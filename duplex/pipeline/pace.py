"""How a session tells the stages when a job is wanted."""

import msgspec

UNLIMITED_MS = 2**31

# The values of `Pace.yields_s`. A reply that is playing has 0, and a new answer the config's.
INTERRUPTION_S = 0.2  # a caller may be talking over the agent
URGENT_S = 1.0  # a job that yields to more than this is one that nobody is waiting for
GUESS_S = 1.1  # it is likely to be wanted, so it goes before replies that have plenty in hand
BULK_S = 1.2  # far more work than a spoken turn, which stands aside for those of other callers
WHEN_IDLE_S = 86_400


class Pace(msgspec.Struct, frozen=True):
    """Jobs run in the order of `max(deadline, now + yields_s)`, and then of `deadline`."""

    deadline: float
    """When its listener runs out of audio, or began to wait."""
    yields_s: float = 0
    credit_ms: int = UNLIMITED_MS
    """How much more audio the session has room for. With none, the job is skipped."""
