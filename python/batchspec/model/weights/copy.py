"""A private, quantised copy of a model's linear layers, which follows the model's weights."""

from collections.abc import Hashable

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from batchspec.model.changes import Snapshot
from batchspec.model.weights.int8 import Int8Linear
from batchspec.model.weights.protocol import QuantizedLayer
from specdec_kernels.arena import Arena
from specdec_kernels.ops.linear import DTYPES

FORMATS: dict[str, type[QuantizedLayer]] = {"int8": Int8Linear}


class QuantizedCopy:
    def __init__(self, format: str, backend: str) -> None:
        self._kind, self._backend = FORMATS["int8" if format == "auto" else format], backend
        self._layers: dict[str, QuantizedLayer] = {}
        self._made_from: dict[str, Hashable] = {}

    def follow(self, model: nn.Module, snapshot: Snapshot) -> dict[str, QuantizedLayer]:
        """The layers by name, of which those that are new or have changed are quantised now."""
        layers, arena = {}, Arena()
        for name, module in model.named_modules():
            matrix = weight_of(module)
            # Pruning takes a bias out of the parameters, and computes it before each forward.
            if matrix is None or not (matrix.is_cpu and matrix.numel() and "bias" in module._parameters):
                continue
            weight, bias = module._parameters["weight"], module._parameters["bias"]
            made_from = snapshot.contents[id(weight)], snapshot.contents.get(id(bias))
            if name not in self._layers:
                self._layers[name] = self._kind(matrix, bias, self._backend, arena)
            elif self._made_from[name] != made_from:
                self._layers[name].load(matrix, bias, arena)
            layers[name], self._made_from[name] = self._layers[name], made_from
        self._layers = dict(layers)
        return layers


def weight_of(module: nn.Module) -> Tensor | None:
    """The `[N, K]` weight of a layer that is nothing but a matrix product; None for any other module."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or weight.is_meta:
        return None
    return weight.t() if type(module) is Conv1D else weight
