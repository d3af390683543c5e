"""From a planned batch to logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from batchspec.cache.base import Batch
from batchspec.cache.queue import Input, Later
from batchspec.runtime.graphs import Eager, Step

# From what a batch unpacks into, and whether it is steady, to `[num_logits, V]` logits and hidden states.
Forward = Callable[[Any, bool], tuple[Tensor, ...]]


class Output(NamedTuple):
    """It is valid for work that is queued before the runner's next forward."""

    logits: Later[Tensor]  # [rows, positions, V], as the batch's `scored`
    hidden: Later[tuple[Tensor, ...]]  # each [T, D], in which the batch's spans lie


@dataclass
class Runner:
    name: str
    compute: Forward
    graphs: Eager

    def forward(self, batch: Batch, draft: Input) -> Output:
        step, (rows, width) = self.step(batch), batch.scored
        results = self.graphs.put(
            lambda plan, ids: self.graphs.launch(step, plan, ids.flatten()), step.plan, draft
        )
        logits = results.then(lambda found: found[0][: rows * width].view(rows, width, found[0].shape[1]))
        return Output(logits, results.then(lambda found: found[1:]))

    def step(self, batch: Batch) -> Step:
        """The forward as a step whose one input is the flat draft."""

        def function(plan: Tensor, draft: Tensor) -> tuple[Tensor, ...]:
            return self.compute(batch.unpack(plan, draft), batch.steady)

        # Under a name of their own, so that a prompt's failed capture leaves the others' graphs alone.
        name = f"{self.name}'s prefill" if batch.shape and not batch.steady else self.name
        return Step(name, batch.shape, function, batch.plan, batch.addresses)
