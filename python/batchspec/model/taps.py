"""Collects chosen hidden states from a private module copy. Only those are kept, and no hook is set."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.errors import UnsupportedModelError


def decoder_layers(model: Any) -> nn.ModuleList:
    """The stack of layers of a model's text decoder."""
    depth = model.config.get_text_config(decoder=True).num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UnsupportedModelError(f"it has no list of {depth} layers whose hidden states could be read")


class Taps:
    """Rewires `copy` so that each forward leaves some of its hidden states here.

    States are numbered as in transformers' `hidden_states`: 0 enters the first layer, i leaves layer i - 1,
    and the last has been through the final norm.
    """

    def __init__(self, copy: Any, states: tuple[int, ...]) -> None:
        self._states = states
        self._seen: dict[int, Tensor] = {}
        layers = decoder_layers(copy)
        for state in set(states):
            module = copy.get_decoder() if state == len(layers) else layers[max(state - 1, 0)]
            module.forward = functools.partial(self._record, state, module.forward)

    def take(self) -> Tensor:
        """The last forward's states side by side, as `[rows, tokens, len(states) * D]`."""
        found = [self._seen[state] for state in self._states]
        self._seen.clear()
        return torch.cat([part.to(found[-1].device) for part in found], dim=-1)

    def _record(self, state: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if state == 0:
            self._seen[state] = args[0] if args else kwargs["hidden_states"]
        else:
            self._seen[state] = output if isinstance(output, Tensor) else output[0]
        return output
