"""Makes a forward return chosen hidden states too. Only those are kept, and only module copies are hooked."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.errors import UnsupportedModelError


def tapped(forward: Any, taps: tuple[int, ...]) -> Any:
    return _Tapped(forward, taps) if taps else forward


class _Tapped:
    """A layout's forward with one more result: the `[T, len(taps) * D]` states side by side.

    States are numbered as in transformers' `hidden_states`: 0 enters the first layer, i leaves layer i - 1,
    and the last has been through the final norm.
    """

    def __init__(self, forward: Any, taps: tuple[int, ...]) -> None:
        self.module, self._forward, self._taps = forward.module, forward, taps
        self._config = self.module.config.get_text_config(decoder=True)
        self._seen: dict[int, Tensor] = {}
        for copy in filter(None, (self.module, getattr(forward, "steady_module", None))):
            layers = _layers(decoder := copy.get_decoder(), self._config.num_hidden_layers)
            for tap in set(taps):
                module = decoder if tap == len(layers) else layers[max(tap - 1, 0)]
                module._forward_hooks = module._forward_hooks.copy()  # a copy shares the caller's
                module.register_forward_hook(functools.partial(_record, self._seen, tap))

    def __call__(self, inputs: Any, steady: bool = False) -> tuple[Tensor, ...]:
        results, seen = self._forward(inputs, steady), self._seen
        shape = inputs.ids.numel(), self._config.hidden_size
        for tap in self._taps:
            if tap not in seen or seen[tap].flatten(0, -2).shape != shape:
                raise UnsupportedModelError(f"its hidden state {tap} is not one vector for each token")
        states = torch.cat([seen[tap].reshape(shape).to(results[0].device) for tap in self._taps], dim=1)
        seen.clear()
        return *results, states


def _layers(decoder: nn.Module, depth: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UnsupportedModelError(f"it has no list of {depth} layers whose hidden states could be read")


def _record(seen: dict[int, Tensor], tap: int, module: nn.Module, args: Any, output: Any) -> None:
    if tap:
        seen[tap] = output if isinstance(output, Tensor) else output[0]
    elif args:
        seen[tap] = args[0]
