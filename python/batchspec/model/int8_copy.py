"""A private int8 copy of a model's linear layers, which follows the model's weights."""

from dataclasses import dataclass, field
from types import ModuleType

import torch
from torch import Tensor, nn

from batchspec.model.clone import clone
from batchspec.model.linears import free_forward, weight_of
from specdec_kernels.backends import select
from specdec_kernels.int8_weights import Int8Weight
from specdec_kernels.ops.int8 import checksum, int8_linear, quantize
from specdec_kernels.ops.linear import DTYPES


@dataclass(eq=False)
class Int8Linear:
    weight: Int8Weight  # replaced after training, so that compiled code need not be
    made_from: tuple[int, ...]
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

    def follow(self, model: nn.Module) -> int:
        """Quantises the layers that have changed, and returns a number that changes with any tensor.

        It reads every byte: writes through `.data` bump no version counter, and inference tensors have none.
        """
        sums = {
            id(tensor): hash((checksum(tensor, self.backend), tensor.shape, tensor.stride(), tensor.dtype))
            for tensor in (*model.parameters(), *model.buffers())
            if type(tensor) in (nn.Parameter, Tensor) and tensor.is_cpu and tensor.layout == torch.strided
        }
        layers = {}
        for name, module in model.named_modules():
            if (matrix := weight_of(module)) is None or not matrix.numel():
                continue
            bias = module._parameters.get("bias")
            own = [id(tensor) for tensor in (module.weight, bias) if tensor is not None]
            if bias is module.bias and all(key in sums for key in own):
                layers[name] = self._layer(name, matrix, bias, tuple(sums[key] for key in own))
        self.layers = layers
        return hash(tuple(sums.values()))

    def clone(self, model: nn.Module) -> nn.Module:
        """A copy of the modules whose linear layers are these. Hooks and adapters stay around them."""
        copy = clone(model)
        for name, module in copy.named_modules():
            if name in self.layers and (slot := free_forward(module)):
                vars(module)[slot] = self.layers[name].forward
        return copy

    def _layer(
        self, name: str, matrix: Tensor, bias: Tensor | None, made_from: tuple[int, ...]
    ) -> Int8Linear:
        layer = self.layers.get(name)
        if layer is None or layer.made_from != made_from:
            weight = quantize(matrix, bias, self.backend)
            layer = layer or Int8Linear(
                weight, made_from, self.backend, select(self.backend, "int8", matrix.device)
            )
            layer.weight, layer.made_from = weight, made_from
        return layer
