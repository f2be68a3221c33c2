"""A ticker runs a streaming model's step for the rows that have input, on CUDA as a graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from duplex_stages.nn.graphs import Graphs, can_capture
from duplex_stages.nn.streaming.rows import Batch, Rows, Run


class Ticker:
    """A `Ticker` runs the step once to warm it up, so make it when the model has all its state."""

    @torch.inference_mode()
    def __init__(
        self, rows: Rows, step: Callable[[Batch, Tensor], Tensor], blank: Tensor, new: int = 1
    ) -> None:
        """`step` maps [rows, ...] to [rows, ...], and moves each row on by `new` positions.

        `blank` is a valid input for one row. Idle rows of a padded batch are given it, and
        whatever comes out for them is dropped.
        """
        self._rows, self._step, self._new = rows, step, new
        self._blank = blank.to(rows.device)
        self._inputs = self._blank.expand(rows.slots, *blank.shape).clone()
        rows.activate([])
        self._run: Callable[[Run], Tensor] = self._run_padded
        if can_capture(rows.device):
            self._run = Graphs(self._run_padded, rows.buckets())
        slot = rows.join()
        self([slot], self._blank[None])
        rows.leave(slot)

    @torch.inference_mode()
    def __call__(self, slots: Sequence[int], inputs: Tensor) -> Tensor:
        """inputs [len(slots), ...], on any device -> outputs in the same order, on the model's."""
        rows = self._rows
        rows.activate(slots)
        runs = rows.plan(self._new)
        inputs = inputs.to(rows.device)
        if rows.padded:
            at = torch.tensor(slots, device=rows.device)
            self._inputs.copy_(self._blank).index_copy_(0, at, inputs)
            outputs = self._run(runs[0])[at]
        elif list(slots) == rows.chosen:
            outputs = self._step(rows.batch(runs, self._new), inputs)
        else:
            order = torch.tensor(slots).argsort()
            outputs = self._step(rows.batch(runs, self._new), inputs[order])[order.argsort()]
        rows.advance(self._new)
        return outputs

    def _run_padded(self, run: Run) -> Tensor:
        return self._step(self._rows.batch((run,), self._new), self._inputs[run.slots])
