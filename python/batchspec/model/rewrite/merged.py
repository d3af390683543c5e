"""Makes the projections that read one input a single product, in the copy of a draft.

The product may round differently, so a target never gets it. It needs a copy of the weights.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.model.weights.copy import weight_of

_GROUPS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
MOST_BYTES = 1 << 30  # a draft with more is bound by reading its weights, and not by launches


def merge_projections(blocks: list[nn.Module]) -> None:
    found = ([block._modules.get(name) for name in names] for block in blocks for names in _GROUPS)
    groups: list[Any] = [layers for layers in found if _can_merge(layers)]
    if sum(layer.weight.nbytes for layers in groups for layer in layers) <= MOST_BYTES:
        for layers in groups:
            merged = _Merged(layers)
            for index, layer in enumerate(layers):
                layer.forward = functools.partial(merged.part, index)


def _can_merge(layers: list[Any]) -> bool:
    if not all(
        type(x) is nn.Linear and weight_of(x) is not None and "forward" not in vars(x) for x in layers
    ):
        return False
    return len({(x.weight.shape[1], x.weight.dtype, x.weight.device, x.bias is None) for x in layers}) == 1


class _Merged:
    """The first layer to see an input computes the outputs of all, and each other collects its own."""

    @torch.no_grad()
    def __init__(self, layers: list[Any]) -> None:
        self._weight = torch.cat([layer.weight for layer in layers])
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
        self._sizes = [len(layer.weight) for layer in layers]
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: the input, and its output

    def part(self, index: int, x: Tensor) -> Tensor:
        if index not in self._waiting or self._waiting[index][0] is not x:
            outputs = nn.functional.linear(x, self._weight, self._bias).split(self._sizes, -1)
            self._waiting = {n: (x, output) for n, output in enumerate(outputs)}
        return self._waiting.pop(index)[1]
