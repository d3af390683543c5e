"""Runs the steps of a round, eagerly or by replaying what was captured of them."""

import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.base import padded_size, power_of_two
from batchspec.cache.queue import Input, Later, Queue
from batchspec.errors import UnsupportedModelError
from batchspec.model.probe.survey import noise
from batchspec.runtime.capture import CAPTURES
from specdec_kernels.transfer import upload

_T = TypeVar("_T")
_MOST_GRAPHS = 192  # under one name, since padded sizes and kinds of settings multiply
_SHORTEST = 1024  # of a padded 1-D input


class Step(NamedTuple):
    """Device work that a graph can replay.

    `function(plan, *inputs)` returns a tuple of tensors. It reads no value on the host, and running it twice
    is as good as once. Whatever it takes from outside its arguments must follow from `key`, or be the memory
    that `addresses` stands for. An input may come with arbitrary rows added.
    """

    name: str  # of its owner. The outputs are valid until that owner's next step.
    key: Hashable  # None for a step that is never replayed
    function: Callable[..., tuple[Tensor, ...]]
    plan: np.ndarray  # int64: all that the host tells it
    addresses: object = None

    def then(self, tail: "Step") -> "Step":
        """One step in which `tail` gets this one's first output, and then the same inputs."""
        size = len(self.plan)

        def function(plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
            return tail.function(plan[size:], self.function(plan[:size], *inputs)[0], *inputs)

        key = None if self.key is None or tail.key is None else (self.key, tail.key)
        return self._replace(key=key, function=function, plan=np.concatenate([self.plan, tail.plan]))


@dataclass(eq=False)
class Eager:
    device: torch.device
    queue: Queue = field(default_factory=Queue, kw_only=True)

    def rows(self, count: int) -> int:
        """The rows that a step sees of an input with this many, unless that is 1-D."""
        return count

    def put(self, work: Callable[..., _T], *inputs: Input) -> Later[_T]:
        return self.queue.put(work, *(self.queue.send(value, self.device) for value in inputs))

    def defer(self, step: Step, *inputs: Input) -> Later[Tensor]:
        """Queue a step that has one output."""
        return self.put(lambda *given: self.launch(step, *given)[0], step.plan, *inputs)

    def run(self, step: Step, *inputs: Input) -> tuple[Tensor, ...]:
        return self.put(functools.partial(self.launch, step), step.plan, *inputs).get()

    def launch(self, step: Step, plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """For work that the queue is running, with the step's plan on the device."""
        return step.function(plan, *(upload(tensor, self.device) for tensor in inputs))


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


@dataclass(eq=False)
class _Owner:
    """Graphs that take turns with the same inputs and outputs. Those lie outside the graphs' own pool."""

    addresses: object
    graphs: dict[Hashable, _Graph] = field(default_factory=dict)
    buffers: dict[Hashable, list[Tensor]] = field(default_factory=dict)

    def buffer(self, role: Hashable, shape: tuple[int, ...], like: Tensor, device: torch.device) -> Tensor:
        held, size = self.buffers.setdefault((role, like.dtype), []), int(np.prod(shape))
        if not held or len(held[-1]) < size:  # earlier graphs keep the smaller one
            held.append(torch.zeros(power_of_two(size + 1), dtype=like.dtype, device=device))
        return held[-1][:size].view(shape)


@dataclass(eq=False)
class Graphs(Eager):
    """Captures a step when it first sees its key, and checks the graph against the step itself."""

    failures: dict[str, str]  # why an owner's steps run eagerly
    required: bool = False

    def __post_init__(self) -> None:
        self._capture = CAPTURES[self.device.type](self.device)
        self._owners: dict[str, _Owner] = {}
        self.num_captures = 0

    @property
    def nbytes(self) -> int:
        held = (
            buffer for owner in self._owners.values() for part in owner.buffers.values() for buffer in part
        )
        return int(self._capture.nbytes) + sum(buffer.nbytes for buffer in held)

    def rows(self, count: int) -> int:
        return padded_size(count)

    def launch(self, step: Step, plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        if step.key is None:
            return super().launch(step, plan, *inputs)
        if step.name in self.failures:
            return super().launch(step, plan, *map(self._with_padding, inputs))
        owner = self._owners.get(step.name)
        if not owner or owner.addresses is not step.addresses or len(owner.graphs) >= _MOST_GRAPHS:
            owner = self._owners[step.name] = _Owner(step.addresses)
        given = (plan, *inputs)
        shapes = (step.plan.shape, *map(self._padded_shape, inputs))
        key = step.key, shapes, *(tensor.dtype for tensor in inputs)
        if graph := owner.graphs.get(key):
            _fill(graph.inputs, given)
            graph.replay()
            return graph.outputs

        self.num_captures += 1
        pairs = enumerate(zip(shapes, given, strict=True))
        buffers = [owner.buffer(("in", i), shape, tensor, self.device) for i, (shape, tensor) in pairs]
        _fill(buffers, given)
        expected = step.function(*buffers)  # which also loads and compiles what a capture cannot
        try:
            owner.graphs[key] = self._captured(step, owner, buffers, expected)
            return owner.graphs[key].outputs
        except Exception as error:  # a driver, a model and an allocator each fail in ways of their own
            self._give_up(step, error)
        del owner, expected  # memory may be what was lacking
        return step.function(*buffers)  # a bad graph may have written to the cache

    def _padded_shape(self, tensor: Tensor) -> tuple[int, ...]:
        if tensor.dim() == 1:
            return (max(power_of_two(len(tensor)), _SHORTEST),)
        return self.rows(len(tensor)), *tensor.shape[1:]

    def _with_padding(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 1 or (count := self.rows(len(tensor)) - len(tensor)) == 0:
            return tensor
        return torch.cat([tensor, tensor.new_zeros((count, *tensor.shape[1:]))])

    def _captured(self, step: Step, owner: _Owner, inputs: list[Tensor], expected: Any) -> _Graph:
        outputs = tuple(owner.buffer(("out", i), t.shape, t, self.device) for i, t in enumerate(expected))

        def work() -> None:
            for output, result in zip(outputs, step.function(*inputs), strict=True):
                output.copy_(result)

        replay = self._capture.capture(work)
        for output in outputs:
            output.fill_(-7)  # so that a graph that does nothing cannot pass
        replay()
        if not all(map(_agree, outputs, expected)):
            raise RuntimeError("its graph gives other results than its eager forward")
        return _Graph(replay, inputs, outputs)

    def _give_up(self, step: Step, error: Exception) -> None:
        del self._owners[step.name]
        cause = f"{type(error).__name__}: {error}"
        if self.required:
            raise UnsupportedModelError(f"cuda_graphs=True cannot serve the {step.name}: {cause}") from error
        self.failures[step.name] = cause
        warnings.warn(f"the {step.name} runs without CUDA graphs after {cause}", stacklevel=2)


def _fill(buffers: list[Tensor], values: tuple[Tensor, ...]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        if value.numel():
            pins = value.is_cpu and buffer.is_cuda  # only from pinned memory does the copy not wait
            target = buffer if len(buffer) == len(value) else buffer[: len(value)]
            target.copy_(value.pin_memory() if pins else value, non_blocking=buffer.is_cuda)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Kernels that add in any order, as experts do, round differently from run to run."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    spread = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=noise(expected.dtype) / 4 * spread, equal_nan=True)
