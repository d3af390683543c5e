"""Records chosen hidden states of a module copy's forward. Only those are kept."""

import functools

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec.errors import UnsupportedModelError


class Taps:
    """States are numbered as in transformers' `hidden_states`.

    0 enters the first layer, i leaves layer i - 1, and the last has been through the final norm. -1 leaves
    the last layer, before that norm.
    """

    def __init__(self, numbers: tuple[int, ...]) -> None:
        self._numbers, self._width = numbers, 0
        self._seen: dict[int, Tensor] = {}

    def attach(self, copy: PreTrainedModel) -> None:
        config = copy.config.get_text_config(decoder=True)
        layers = _layers(decoder := copy.get_decoder(), config.num_hidden_layers)
        self._width = config.hidden_size
        for number in set(self._numbers):
            module = decoder if number == len(layers) else layers[number - 1 if number > 0 else number]
            module._forward_hooks = module._forward_hooks.copy()  # a copy shares the caller's
            module.register_forward_hook(functools.partial(_record, self._seen, number))

    def take(self, tokens: int, device: torch.device) -> Tensor:
        """The last forward's states side by side, as `[tokens, len(numbers) * D]`."""
        seen, shape = self._seen, (tokens, self._width)
        for number in self._numbers:
            if number not in seen or seen[number].flatten(0, -2).shape != shape:
                raise UnsupportedModelError(f"its hidden state {number} is not one vector for each token")
        states = torch.cat([seen[number].reshape(shape).to(device) for number in self._numbers], dim=1)
        seen.clear()
        return states


def _layers(decoder: nn.Module, depth: int) -> nn.ModuleList:
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return module
    raise UnsupportedModelError(f"it has no list of {depth} layers whose hidden states could be read")


def _record(
    seen: dict[int, Tensor],
    number: int,
    module: nn.Module,
    args: tuple[Tensor, ...],
    output: Tensor | tuple[Tensor, ...],
) -> None:
    if number:
        seen[number] = output if isinstance(output, Tensor) else output[0]
    elif args:
        seen[number] = args[0]
