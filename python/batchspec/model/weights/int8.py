"""A private int8 copy of a model's linear layers, which follows the model's weights."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn

from batchspec.model.rewrite.clone import clone
from batchspec.model.rewrite.linears import free_forward, weight_of
from specdec_kernels.backends import select
from specdec_kernels.int8_weights import Int8Weight
from specdec_kernels.ops.int8 import checksum, int8_linear, quantize
from specdec_kernels.ops.linear import DTYPES


@dataclass(eq=False)
class Int8Linear:
    weight: Int8Weight  # replaced after training, so that compiled code need not be
    made_from: int
    backend: str
    kernels: ModuleType

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))
        weight = self.weight
        if (
            torch.compiler.is_compiling()
            or x.shape[-1] != weight.depth
            or x.dtype not in DTYPES
            or not x.is_cpu
        ):
            return int8_linear(x, weight, self.backend)
        # The op's checks take as long as a small layer's product.
        result: Tensor = self.kernels.linear(x.contiguous(), weight)
        return result


@dataclass(eq=False)
class Int8Copy:
    backend: str
    layers: dict[str, Int8Linear] = field(default_factory=dict)  # by name

    def follow(self, model: nn.Module) -> None:
        """Quantises the layers that are new or have changed."""
        layers = {}
        for name, module in model.named_modules():
            matrix = weight_of(module)
            # Pruning takes a bias out of the parameters, and computes it before each forward.
            if matrix is not None and matrix.is_cpu and matrix.numel() and "bias" in module._parameters:
                layers[name] = self._layer(name, matrix, module._parameters["bias"])
        self.layers = layers

    def contents(self, tensors: Iterable[Tensor | None]) -> int:
        """It reads every byte: writes through `.data` bump no version, and inference tensors have none."""
        present = (tensor for tensor in tensors if tensor is not None)
        return hash(tuple((checksum(t, self.backend), t.shape, t.stride(), t.dtype) for t in present))

    def clone(self, model: nn.Module) -> nn.Module:
        """A copy of the modules whose linear layers are these. Hooks and adapters stay around them."""
        copy = clone(model)
        for name, module in copy.named_modules():
            if name in self.layers and (slot := free_forward(module)):
                vars(module)[slot] = self.layers[name].forward
        return copy

    def _layer(self, name: str, matrix: Tensor, bias: Tensor | None) -> Int8Linear:
        layer, made_from = self.layers.get(name), self.contents((matrix, bias))
        if layer is None:
            kernels = select(self.backend, "int8", matrix.device)
            return Int8Linear(quantize(matrix, bias, self.backend), made_from, self.backend, kernels)
        if layer.made_from != made_from:
            layer.weight, layer.made_from = quantize(matrix, bias, self.backend), made_from
        return layer
