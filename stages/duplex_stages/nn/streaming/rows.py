"""Streams share a model as rows. Each has a slot, and may sit out any step.

A streaming model keeps all it remembers in tensors made by `Rows.state`, and is one function of a
`Batch`, which `Ticker` runs. That function must not wait for the device or branch on its data.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from duplex.stage.contract import StageError
from duplex_stages.nn.graphs import bucket, can_capture, length_bucket
from duplex_stages.sleep.parts import Sleeper


class Run(NamedTuple):
    """A `Run` is a range of neighbouring slots, whose rings can be read without a copy."""

    first: int
    rows: int
    length: int  # none of them has filled more of its ring than this, the step's positions included

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + self.rows)


class Batch(NamedTuple):
    """A `Batch` holds the rows of one step, in the order of their slots."""

    runs: tuple[Run, ...]
    slots: Tensor  # [rows]
    active: Tensor | None  # [rows], bool; None if the batch has no idle rows
    positions: Tensor  # [rows]: how many each row has had before this step, so 0 on its first
    new: int  # positions that each row takes in this step

    def read(self, state: Tensor) -> Tensor:
        """[slots, ...] -> [rows, ...]. Maybe a view: never change it, or keep it past `write`."""
        return state[self.runs[0].slots] if len(self.runs) == 1 else state[self.slots]

    def write(self, state: Tensor, values: Tensor) -> None:
        """Store [rows, ...] in [slots, ...]. Idle rows keep theirs, bit for bit."""
        if self.active is not None:
            active = self.active.view(-1, *[1] * (state.dim() - 1))
            values = torch.where(active, values, self.read(state))
        if len(self.runs) == 1:
            self.read(state).copy_(values)
        else:
            state.index_copy_(0, self.slots, values)


class Rows(Sleeper):
    """`Rows` tracks which slots are taken, which step next, and how far each has come.

    The counters are kept twice: on the device for the step, and on the host to choose its shape.
    A CPU pays for every row, so its batch is exactly the active ones. A GPU pays for every shape,
    so its batch is `padded`: the first 2^n slots, with the idle ones masked.
    """

    def __init__(
        self, slots: int, device: torch.device, capacity: int, *, padded: bool | None = None
    ) -> None:
        """`capacity` is the number of positions in a row's ring."""
        self.slots, self.device, self.capacity = slots, device, capacity
        self.padded = can_capture(device) if padded is None else padded
        self.counts = [0] * slots  # the positions that each slot has had
        self.chosen: list[int] = []  # the active slots, in order
        self._free = set(range(slots))
        self._clearers: list[Callable[[int], object]] = []
        self._states: list[Tensor] = []
        self._numbers = torch.arange(slots, device=device)
        self.active = self.state(dtype=torch.bool)  # never replaced, as captured graphs read it
        self._positions = self.state(dtype=torch.int64)

    def state(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """A new tensor [slots, *shape], in which a row is zero whenever its stream begins."""
        state = torch.zeros(self.slots, *shape, dtype=dtype, device=self.device)
        self.on_reset(lambda slot: state[slot].zero_())
        self._states.append(state)
        return state

    def save(self, slot: int) -> tuple[int, list[Tensor]]:
        """A copy of a row's count and of its part of every `state`. A ring saves itself."""
        return self.counts[slot], [state[slot].clone() for state in self._states]

    @torch.inference_mode()
    def restore(self, slot: int, saved: tuple[int, list[Tensor]]) -> None:
        """Have a slot go on from where a row was saved."""
        self.counts[slot], copies = saved
        for state, copy in zip(self._states, copies, strict=True):
            if state is not self.active:
                state[slot] = copy

    def on_reset(self, clear: Callable[[int], object]) -> None:
        self._clearers.append(clear)

    def join(self) -> int:
        """Take a clean slot: the lowest, which keeps padded batches small."""
        if not self._free:
            raise StageError(f"all {self.slots} rows are taken: raise the stage's batch_size")
        self._free.remove(slot := min(self._free))
        return slot

    def leave(self, slot: int) -> None:
        self.reset(slot)
        self._free.add(slot)

    def sleep(self) -> None:
        """State that is all zeros takes no memory in sleep, and padding has left its marks."""
        for slot in self._free:
            self.reset(slot)

    @torch.inference_mode()
    def reset(self, slot: int) -> None:
        """Begin the slot's stream again, with nothing left of the last. It is then idle."""
        for clear in self._clearers:
            clear(slot)
        self.counts[slot] = 0
        self.chosen = [other for other in self.chosen if other != slot]

    @torch.inference_mode()
    def activate(self, which: Sequence[int] | Tensor) -> None:
        """Choose the rows of the next steps, by slot or by a mask, which has to be read back."""
        if isinstance(which, Tensor):
            wanted, given = ((t.dtype, tuple(t.shape), t.device) for t in (self.active, which))
            if given != wanted:
                raise ValueError(f"the mask of active rows must be {wanted}, not {given}")
            which = which.nonzero().flatten().tolist()
        chosen = sorted(which)
        if chosen != self.chosen:
            mask = [slot in chosen for slot in range(self.slots)]
            if sum(mask) != len(chosen):
                raise ValueError(f"{chosen} are not different slots below {self.slots}")
            self.active.copy_(torch.tensor(mask))
            self.chosen = chosen

    def plan(self, new: int) -> tuple[Run, ...]:
        """The shape of a step in which the active rows take `new` positions each."""
        lengths = [min(self.counts[slot] + new, self.capacity) for slot in self.chosen]
        if self.padded:
            return (self._bucket(self.chosen[-1] + 1, max(lengths)),)
        runs: list[Run] = []
        for slot, length in zip(self.chosen, lengths, strict=True):
            run = Run(slot, 1, length)
            is_next = runs and runs[-1].slots.stop == slot
            if is_next and length_bucket(runs[-1].length) == length_bucket(length):
                last = runs.pop()
                run = Run(last.first, last.rows + 1, max(last.length, length))
            runs.append(run)
        return tuple(runs)

    def buckets(self) -> list[Run]:
        """Every shape that a padded step can have, largest first."""
        sizes = {self._bucket(rows + 1, 1).rows for rows in range(self.slots)}
        lengths = {self._bucket(1, length + 1).length for length in range(self.capacity)}
        return sorted((Run(0, rows, length) for rows in sizes for length in lengths), reverse=True)

    def batch(self, runs: tuple[Run, ...], new: int) -> Batch:
        """The batch of a plan. Nothing is copied to the device, so a graph can hold this."""
        slots = torch.cat([self._numbers[run.slots] for run in runs])
        active = self.active[slots] if self.padded else None
        return Batch(runs, slots, active, self._positions[slots], new)

    def alone(self, slot: int, new: int) -> Batch:
        """The batch of a step outside the ticks, such as a prompt's. The row may be idle."""
        run = Run(slot, 1, min(self.counts[slot] + new, self.capacity))
        return Batch((run,), self._numbers[run.slots], None, self._positions[run.slots], new)

    @torch.inference_mode()
    def advance(self, new: int, slot: int | None = None) -> None:
        """Count a step of the active rows, or of `slot` alone."""
        if slot is None:
            self._positions.add_(self.active, alpha=new)
        else:
            self._positions[slot].add_(new)
        for each in self.chosen if slot is None else [slot]:
            self.counts[each] += new

    def _bucket(self, rows: int, length: int) -> Run:
        return Run(0, min(bucket(rows), self.slots), min(length_bucket(length), self.capacity))
