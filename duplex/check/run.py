"""A check goes through the stages one at a time, and then through the whole pipeline."""

import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from duplex.check import capacity, conversation, machine
from duplex.check.child import ChildError, Children
from duplex.check.findings import PIPELINE, Finding, Measured, Status
from duplex.check.trials import stage_check
from duplex.check.trials.trial import randomised
from duplex.config.replicas import replicate
from duplex.config.routes import downstream, route
from duplex.config.schema import Config
from duplex.stage.checking import Sample
from duplex.stage.cores import usable_cores

TIME, MEMORY = "time", "memory"


class Check:
    """A `Check` keeps its results as they come, so that an interrupted one can be reported too."""

    def __init__(
        self,
        config: Config,
        on_finding: Callable[[Finding], None],
        on_progress: Callable[[str], None],
        *,
        random: bool,
    ) -> None:
        self.config, self.random = config, random
        self.findings: list[Finding] = []
        self.doing = "starting"
        self.log: Sequence[str] = ()
        """The end of the log of what it is `doing`."""
        self._on_finding, self._on_progress = on_finding, on_progress
        self._routes, replicas = route(config), replicate(config.stages)
        # A stage comes after those that feed it.
        order = sorted(replicas, key=lambda name: -len(downstream(self._routes, name)))
        self._stages = {
            name: [Measured(*each, len(replicas[name])) for each in replicas[name].items()]
            for name in order
        }
        self._inputs: dict[str, Sequence[Sample]] = {}

    @property
    def measured(self) -> list[Measured]:
        return [each for replicas in self._stages.values() for each in replicas]

    @property
    def has_failed(self) -> bool:
        return any(each.status == Status.FAILED for each in self.findings)

    async def run(self) -> None:
        free = machine.free_bytes()
        with tempfile.TemporaryDirectory(prefix="duplex-check-") as scratch:
            # What is converted from random weights is of no use later.
            offline = {"HF_HUB_OFFLINE": "1", "HF_ASSETS_CACHE": f"{scratch}/assets"}
            children = Children(offline if self.random else {}, self._on_progress)
            self.log = children.log
            for stage in self.measured if self.random else ():
                await self._randomise(stage, children, Path(tempfile.mkdtemp(dir=scratch)), free)
            for name, replicas in self._stages.items():
                for stage in replicas:
                    if not self._has_finding(stage.name):
                        await self._check_stage(name, stage, children)
            await self._check_pipeline(children, Path(scratch, "outbox"), free)

    async def _randomise(
        self, stage: Measured, children: Children, folder: Path, free: dict[str, int]
    ) -> None:
        """Give the stage random weights, or else a finding that says why it will not be loaded."""
        found = partial(Finding, stage.name, stage_check.LOAD)
        self._begin(f"preparing random weights for {stage.name}")
        try:
            made = [each async for each in children.run(partial(randomised, stage.config, folder))]
        except ChildError as error:
            self._add(found(Status.FAILED, f"cannot make random weights: {error}", error.log))
        else:
            if not made:
                why = "it cannot run without its weights: check it without --random"
                self._add(found(Status.SKIPPED, why))
            elif lack := capacity.shortage(made, free):
                self._add(found(Status.FAILED, f"at full size it {lack}"))
            else:
                [stage.config] = made
                return
        self._skip_rest(stage.name, stage_check.CHECKS, "the stage was not loaded")

    async def _check_stage(self, name: str, stage: Measured, children: Children) -> None:
        self._begin(f"checking {stage.name}")
        check = stage_check.StageCheck(stage, self.config, children, self._inputs.get(name, ()))
        await self._add_all(check.run())
        self._skip_rest(stage.name, stage_check.CHECKS, "the stage has run no job")
        routes = self._routes[name]
        for receiver in set(routes.values()):
            kinds = {kind for kind in routes if routes[kind] == receiver}
            jobs = [
                job._replace(payloads=taken)
                for job in check.outputs
                if (taken := [each for each in job.payloads if type(each).__name__ in kinds])
            ]
            self._inputs[receiver] = self._inputs.get(receiver) or jobs

    async def _check_pipeline(self, children: Children, outbox: Path, free: dict[str, int]) -> None:
        stages, found = self.measured, partial(Finding, PIPELINE)
        if untried := ", ".join(each.name for each in stages if not each.timings):
            checks = (TIME, MEMORY, *conversation.CHECKS)
            self._skip_rest(PIPELINE, checks, f"no job has run on {untried}")
            return
        self._add(found(TIME, *capacity.in_time(stages, self.config, usable_cores())))
        self._add(memory := found(MEMORY, *capacity.in_memory(stages, free)))
        lack = capacity.shortage([each.config for each in stages], free) if self.random else None
        if lack:
            self._add(found(conversation.START, Status.FAILED, f"at full size it {lack}"))
        elif memory.status != Status.FAILED:
            self._begin("checking the whole server")
            await self._add_all(conversation.converse(self._as_checked(), children, outbox))
        self._skip_rest(PIPELINE, conversation.CHECKS, "no answer was heard")

    def _as_checked(self) -> Config:
        """The config with the stages that were loaded, which may have random weights."""
        stages = {}
        for name, replicas in self._stages.items():
            tables = [msgspec.to_builtins(each.config) for each in replicas]
            for table in tables:
                del table["kind"], table["replicas"]
            copies = tuple(tables) if self.config.stages[name].replicas else ()
            stages[name] = replace(replicas[0].config, replicas=copies)
        return replace(self.config, stages=stages)

    def _begin(self, doing: str) -> None:
        self.doing = doing
        self._on_progress(doing)

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self._on_finding(finding)

    async def _add_all(self, findings: AsyncIterator[Finding]) -> None:
        async for finding in findings:
            self._add(finding)

    def _has_finding(self, subject: str) -> bool:
        return any(each.subject == subject for each in self.findings)

    def _skip_rest(self, subject: str, checks: Iterable[str], why: str) -> None:
        made = {each.check for each in self.findings if each.subject == subject}
        for check in checks:
            if check not in made:
                self._add(Finding(subject, check, Status.SKIPPED, why))
