"""The arguments of a soak's two servers, and what their logs may not say."""

from benchmarks.soak.ledger import INFLICTED
from benchmarks.soak.stages import APOLOGY, HOLDING_PHRASE
from tests.support.serving import SCRIPTED, SCRIPTED_LEAD

_BOTH = (
    "--set=server.max_sessions=32",
    "--set=server.min_headroom=0",  # a soak runs beside other work
    "--set=turns.input_timeout_s=30",  # which may hold up the microphones
    "--set=server.resume_grace_s=10",
    "--set=pipeline.hang_timeout_s=3",
)
CASCADE = (
    *SCRIPTED,
    *_BOTH,
    f"--set=session.holding_phrase={HOLDING_PHRASE}",
    f"--set=session.apology={APOLOGY}",
    "--set=stages.asr.kind=benchmarks.soak.stages:Asr",
    "--set=stages.llm.kind=benchmarks.soak.stages:Llm",
    "--set=stages.tts.kind=benchmarks.soak.stages:Tts",
)
LED = (*SCRIPTED_LEAD, *_BOTH)


def check_log(log, tally):
    """The only errors are the deaths that were inflicted."""
    for line in log:
        if line["event"] in ("stage died", "gateway died") and INFLICTED.search(line["cause"]):
            tally.count("restarts")
        elif line["level"] in ("error", "critical"):
            tally.violate("logged error", line)
