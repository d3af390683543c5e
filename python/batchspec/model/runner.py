"""From a planned batch to logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from batchspec.cache.base import Batch
from batchspec.model.graphs import Eager, Step

# From what a batch unpacks into, and whether it is padded, to `[num_logits, V]` logits and hidden states.
Forward = Callable[[Any, bool], tuple[Tensor, ...]]


class Output(NamedTuple):
    """It is valid until the runner's next forward."""

    logits: Tensor  # [rows, positions, V], as the batch's `scored`
    hidden: tuple[Tensor, ...] = ()  # each [T, D], in which the batch's spans lie


@dataclass
class Runner:
    name: str
    compute: Forward
    graphs: Eager

    def forward(self, batch: Batch, draft: Tensor) -> Output:
        logits, *hidden = self.graphs.run(self.step(batch), draft.flatten())
        rows, width = batch.scored
        return Output(logits[: rows * width].view(rows, width, logits.shape[1]), tuple(hidden))

    def step(self, batch: Batch) -> Step:
        """The forward as a step whose one input is the flat draft."""

        def function(plan: Tensor, draft: Tensor) -> tuple[Tensor, ...]:
            return self.compute(batch.unpack(plan, draft), batch.shape is not None)

        return Step(self.name, batch.shape, function, batch.plan, batch.addresses)
