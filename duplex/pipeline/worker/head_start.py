"""In a crowded process, a reply gets a head start, so that it is late instead of broken.

A reply's next piece may have to wait for a piece of every other caller's. Its head start is
therefore the work that its own first sound took, once for each caller who is being served. It
begins to play only with that much audio made, and from then on it falls due that much sooner. A
lone caller needs no head start, and on a fast machine the first piece of audio covers it.
"""

from collections import defaultdict
from collections.abc import Sequence

from duplex.pipeline.worker.batch_actor import BatchActor
from duplex.pipeline.worker.stage_actor import RunningJob

_MAX_HEAD_START_S = 2.0
# With the reserve, this stays under the default `run_ahead_ms`, so that new answers get a turn.
_MAX_MARGIN_S = 1.5


def give_head_starts(actors: Sequence[BatchActor]) -> None:
    """Set each spoken reply's margin, and send the audio of those that have their head start."""
    voiced = [(actor, job) for actor in actors for job in actor.jobs() if job.speech_s]
    if not voiced:
        return
    callers = {session for actor in actors for session in actor.callers()}
    in_each_stage: dict[int, list[RunningJob]] = defaultdict(list)
    for actor in actors:
        for job in actor.jobs():
            in_each_stage[job.stamp.job].append(job)
    for actor, job in voiced:
        parts = in_each_stage[job.stamp.job]
        job.first_sound_s = job.first_sound_s or sum(part.work_s for part in parts)
        others = len(callers) - (job.session in callers)
        head_start_s = min((others + 1) * job.first_sound_s, _MAX_HEAD_START_S) if others else 0
        for part in parts:
            part.margin_s = min(head_start_s, _MAX_MARGIN_S)
        if job.speech_s >= head_start_s:
            actor.let_go(job)
