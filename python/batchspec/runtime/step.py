"""A piece of a round's device work, and the plain way to run it."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec_kernels.transfer import upload


class Step(NamedTuple):
    """Device work that a graph can replay.

    `function(plan, *inputs)` returns a tuple of tensors. It reads no value on the host, and running it twice
    is as good as once. Whatever it takes from outside its arguments must follow from `key`, or be the memory
    that `addresses` stands for. An input may come with arbitrary rows added.
    """

    name: str  # its outputs are valid until the next step of this name
    key: Hashable  # None for a step that is never replayed
    function: Callable[..., tuple[Tensor, ...]]
    plan: np.ndarray  # int64: all that the host tells it
    addresses: Hashable = None

    def then(self, tail: "Step") -> "Step":
        """One step in which `tail` gets this one's first output, and then the same inputs."""
        size = len(self.plan)

        def function(plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            return tail.function(plan[size:], self.function(plan[:size], *inputs)[0], *inputs)

        key = None if self.key is None or tail.key is None else (self.key, tail.key)
        return Step(self.name, key, function, np.concatenate([self.plan, tail.plan]), self.addresses)


@dataclass(eq=False)
class Executor:
    """Runs steps eagerly. On a GPU that launches their work, and does not wait for it."""

    device: torch.device

    def rows(self, count: int) -> int:
        """The rows that a step sees of an input with this many, unless that is 1-D."""
        return count

    def run(self, step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        return step.function(*(upload(t, self.device) for t in (torch.from_numpy(step.plan), *inputs)))
