"""One stage is checked by a trial, and by a second without graphs if it captures any."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from duplex.check import machine
from duplex.check.child import ChildError, Children
from duplex.check.findings import Finding, Measured, Status, milliseconds
from duplex.check.trials.comparison import difference
from duplex.check.trials.trial import Alone, Loaded, Neighboured, Ran, Trial
from duplex.config.kinds import find_kind
from duplex.config.schema import Config
from duplex.pipeline.host.pipeline import opening_prompt
from duplex.stage.checking import Sample
from duplex.stage.contract import BatchStageConfig
from duplex.stage.eager import EAGER_VARIABLE

LOAD, JOBS, BATCH, GRAPHS = CHECKS = "load", "jobs", "batch", "graphs"


def most_rows(stage: Measured, config: Config) -> int:
    """An endpoint gets one job, as each may cost money."""
    if find_kind(stage.config.kind).remote:
        return 1
    if isinstance(stage.config, BatchStageConfig):
        return min(stage.config.batch_size, max(2, config.server.max_sessions))
    return max(2, config.server.max_sessions)


class StageCheck:
    """A `StageCheck` fills in its `Measured`, and keeps what the stage gave for the next one."""

    def __init__(
        self, stage: Measured, config: Config, children: Children, inputs: Sequence[Sample]
    ) -> None:
        self._stage, self._children = stage, children
        most = most_rows(stage, config)
        counts = sorted({most, *(1 << power for power in range(most.bit_length()))})
        opening, stall_s = opening_prompt(config.session), config.pipeline.stall_timeout_s
        self._trial = Trial(stage.config, opening, counts, stall_s, inputs, compares=most > 1)
        self._runs: list[Ran] = []
        self._alone: Alone | None = None
        self._neighboured: Neighboured | None = None

    @property
    def outputs(self) -> Sequence[Sample]:
        return self._runs[-1].outputs if self._runs else ()

    async def run(self) -> AsyncIterator[Finding]:
        """Yield a finding for each check, up to the first that the others cannot do without."""
        check = LOAD
        try:
            async for result in self._children.run(self._trial, **{EAGER_VARIABLE: "0"}):
                match result:
                    case Loaded(took_s, taken):
                        detail = f"in {took_s:.1f} s, and takes {machine.sizes(taken)}"
                        yield self._finding(LOAD, Status.PASSED, detail)
                        check = JOBS
                    case Ran():
                        self._runs.append(result)
                    case Alone():
                        self._alone = result
                    case Neighboured():
                        self._neighboured = result
        except ChildError as error:
            rows = f"after a run of {self._runs[-1].timing.rows} rows, " if self._runs else ""
            yield self._finding(check, Status.FAILED, f"{rows}{error}", error.log)
            return
        if not self._runs:
            why = "it has no `sample`, and the stage before it gave nothing for it"
            yield self._finding(JOBS, Status.SKIPPED, why)
            return
        self._stage.timings = [run.timing for run in self._runs]
        self._stage.taken_bytes = [run.taken_bytes for run in self._runs]
        steps = (f"{milliseconds(each.mean_step_s)} at {each.rows}" for each in self._stage.timings)
        yield self._finding(JOBS, Status.PASSED, f"a step, by rows: {', '.join(steps)}")
        yield self._finding(BATCH, *self._compare_batch())
        yield await self._compare_graphs()

    def _compare_batch(self) -> tuple[Status, str]:
        config, batch = self._stage.config, self._runs[-1]
        if not self._alone:
            is_remote = find_kind(config.kind).remote
            return Status.SKIPPED, "it is an endpoint" if is_remote else "its batch_size is 1"
        status, detail = difference(self._alone.answers, batch.answers).verdict(config.tolerance())
        repeated = difference(self._runs[0].answers, self._alone.answers)
        if status == Status.FAILED and repeated.verdict(config.tolerance())[0] == Status.FAILED:
            return Status.SKIPPED, (
                "a lone row does not repeat itself: the stage ignores its job's seed, or keeps "
                "something of earlier jobs"
            )
        detail = f"{batch.timing.rows} rows against each alone: {detail}"
        if status != Status.PASSED or not self._neighboured:
            return status, detail
        change, could_be_rounding = self._neighboured
        if change.is_none:
            return status, f"{detail}; beside other rows, exactly the same"
        if could_be_rounding:
            return status, f"{detail}; beside other rows, not exactly the same, as rounding allows"
        return Status.FAILED, f"a row depends on the others in its batch: {change.verdict(0)[1]}"

    async def _compare_graphs(self) -> Finding:
        config = self._stage.config
        if not config.captures_graphs():
            return self._finding(GRAPHS, Status.SKIPPED, "it captures none with this config")
        captured = {run.timing.rows: run for run in (self._runs[0], self._runs[-1])}
        trial = replace(self._trial, counts=[*captured], compares=False)
        try:
            results = self._children.run(trial, **{EAGER_VARIABLE: "1"})
            eager = [each async for each in results if isinstance(each, Ran)]
        except ChildError as error:
            return self._finding(GRAPHS, Status.FAILED, f"with eager steps, {error}", error.log)
        expected = [answer for run in eager for answer in run.answers]
        found = [answer for run in captured.values() for answer in run.answers]
        status, detail = difference(expected, found).verdict(config.tolerance())
        step = f"{milliseconds(eager[-1].timing.mean_step_s)} at {eager[-1].timing.rows}"
        return self._finding(GRAPHS, status, f"against eager steps, of {step}: {detail}")

    def _finding(self, check: str, status: Status, detail: str, log: str = "") -> Finding:
        return Finding(self._stage.name, check, status, detail, log)
