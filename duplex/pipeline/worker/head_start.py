"""In a process that is short of time, a reply gets a head start, so that it is late but whole.

A reply begins to play only once that much of its audio is made, and from then on it falls due that
much sooner. Its next piece may have to wait for a piece of every other caller's, so in a crowd the
head start is the work that its first sound took, once for each caller who is being served. On a
fast machine the first piece of audio covers that. More is added if speech takes over half as long
to make as to play. A lone caller on a machine that keeps up gets no head start at all.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from duplex.pipeline.worker.batch_actor import BatchActor
from duplex.pipeline.worker.stage_actor import RunningJob

_MAX_CROWD_S = 2.0
# With the reserve, this stays under the default `run_ahead_ms`, so that new answers get a turn.
_MAX_MARGIN_S = 1.5
# Up to this real-time factor, a reply gains on its listener although its steps are uneven.
_SAFE_FACTOR = 0.5
_REPLY_S = 10  # how long a reply is taken to be
_MEMORY_S = 8  # of speech
# A reply is kept no longer, however slow the machine, or its silence would fail it as stalled.
_MAX_KEPT_S = 15


class HeadStarts:
    """`HeadStarts` measures how fast a process makes speech, and says when each reply may play."""

    def __init__(self) -> None:
        self._work_s, self._speech_s = 0.0, 1.0  # one slow step at the start is no evidence
        self._counted: dict[RunningJob, tuple[float, float]] = {}

    def give(self, actors: Sequence[BatchActor], now: float) -> None:
        """Set each spoken reply's margin, and send the audio of those that are far enough ahead."""
        counted, self._counted = self._counted, {}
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
            work_s = sum(part.work_s for part in parts)
            self._counted[job] = work_s, job.speech_s
            if before := counted.get(job):
                self._measure(work_s - before[0], job.speech_s - before[1])
            else:
                job.first_sound_s, job.first_sound_at = work_s, now
            head_start_s = _REPLY_S * max(0, self._work_s / self._speech_s - _SAFE_FACTOR)
            if others := len(callers) - (job.session in callers):
                head_start_s += min((others + 1) * job.first_sound_s, _MAX_CROWD_S)
            for part in parts:
                part.margin_s = min(head_start_s, _MAX_MARGIN_S)
            if job.speech_s >= head_start_s or now >= job.first_sound_at + _MAX_KEPT_S:
                actor.let_go(job)

    def _measure(self, work_s: float, speech_s: float) -> None:
        kept = math.exp(-speech_s / _MEMORY_S)
        self._work_s = kept * self._work_s + work_s
        self._speech_s = kept * self._speech_s + speech_s
