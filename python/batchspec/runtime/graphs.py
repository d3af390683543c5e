"""Runs steps by replaying what was captured of them."""

import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from batchspec.cache.buckets import bucket, power_of_two
from batchspec.errors import UnsupportedModelError
from batchspec.model.modes import noise
from batchspec.runtime.capture import CAPTURES
from batchspec.runtime.step import Executor, Step

_MOST_GRAPHS = 192  # under one name, since buckets and kinds of settings multiply
_SHORTEST = 1024  # of a padded 1-D input


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]


@dataclass(eq=False)
class _Group:
    """The graphs of one name. They share their inputs and outputs, which lie outside their pool."""

    addresses: Hashable
    graphs: dict[Hashable, _Graph] = field(default_factory=dict)
    buffers: dict[Hashable, list[Tensor]] = field(default_factory=dict)
    nbytes: int = 0

    def buffer(self, role: Hashable, shape: Sequence[int], like: Tensor, device: torch.device) -> Tensor:
        held, size = self.buffers.setdefault((role, like.dtype), []), math.prod(shape)
        if not held or len(held[-1]) < size:  # earlier graphs keep the smaller one
            held.append(torch.zeros(power_of_two(size + 1), dtype=like.dtype, device=device))
            self.nbytes += held[-1].nbytes
        return held[-1][:size].view(shape)


@dataclass(eq=False)
class Graphs(Executor):
    """Captures a step when it first sees its key, and checks the graph against the step itself."""

    failures: dict[str, str]  # by name: why those steps run eagerly
    required: bool = False

    def __post_init__(self) -> None:
        self._capture = CAPTURES[self.device.type](self.device)
        self.groups: dict[str, _Group] = {}
        self.num_captures = 0

    @property
    def nbytes(self) -> int:
        return int(self._capture.nbytes) + sum(group.nbytes for group in self.groups.values())

    def rows(self, count: int) -> int:
        return bucket(count)

    def run(self, step: Step, *inputs: Tensor) -> tuple[Tensor, ...]:
        if step.key is None:
            return super().run(step, *inputs)
        if step.name in self.failures:
            return super().run(step, *map(self._with_padding, inputs))
        group = self.groups.get(step.name)
        if not group or group.addresses != step.addresses or len(group.graphs) >= _MOST_GRAPHS:
            group = self.groups[step.name] = _Group(step.addresses)
        given = (torch.from_numpy(step.plan), *inputs)
        shapes = (step.plan.shape, *map(self._padded_shape, inputs))
        key = step.key, shapes, *(tensor.dtype for tensor in inputs)
        if graph := group.graphs.get(key):
            _fill(graph.inputs, given)
            graph.replay()
            return graph.outputs

        self.num_captures += 1
        pairs = enumerate(zip(shapes, given, strict=True))
        buffers = [group.buffer(("in", i), shape, tensor, self.device) for i, (shape, tensor) in pairs]
        _fill(buffers, given)
        expected = step.function(*buffers)  # which also loads and compiles what a capture cannot
        try:
            group.graphs[key] = self._captured(step, group, buffers, expected)
            return group.graphs[key].outputs
        except Exception as error:  # a driver, a model and an allocator each fail in ways of their own
            self._give_up(step, error)
        del group, expected  # memory may be what was lacking
        return step.function(*buffers)  # a bad graph may have written to the cache

    def _padded_shape(self, tensor: Tensor) -> tuple[int, ...]:
        rows, *others = tensor.shape
        return (self.rows(rows), *others) if others else (max(power_of_two(rows), _SHORTEST),)

    def _with_padding(self, tensor: Tensor) -> Tensor:
        if tensor.dim() == 1 or (count := self.rows(len(tensor)) - len(tensor)) == 0:
            return tensor
        return torch.cat([tensor, tensor.new_zeros((count, *tensor.shape[1:]))])

    def _captured(
        self, step: Step, group: _Group, inputs: list[Tensor], expected: Sequence[Tensor]
    ) -> _Graph:
        outputs = tuple(group.buffer(("out", i), t.shape, t, self.device) for i, t in enumerate(expected))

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
        del self.groups[step.name]
        cause = f"{type(error).__name__}: {error}"
        if self.required:
            raise UnsupportedModelError(f"cuda_graphs=True cannot serve the {step.name}: {cause}") from error
        self.failures[step.name] = cause
        warnings.warn(f"the {step.name} runs without CUDA graphs after {cause}", stacklevel=2)


def _fill(buffers: list[Tensor], values: tuple[Tensor, ...]) -> None:
    for buffer, value in zip(buffers, values, strict=True):
        if value.numel():
            on_gpu, rows = buffer.is_cuda, value.shape[0]
            value = value.pin_memory() if on_gpu and value.is_cpu else value  # or the copy would wait
            (buffer if buffer.shape[0] == rows else buffer[:rows]).copy_(value, non_blocking=on_gpu)


def _agree(found: Tensor, expected: Tensor) -> bool:
    """Whether they are equal but for rounding, which varies in kernels that add in any order."""
    if not expected.is_floating_point() or not expected.numel():
        return torch.equal(found, expected)
    spread = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found, expected, rtol=0, atol=noise(expected.dtype) / 4 * spread, equal_nan=True)
