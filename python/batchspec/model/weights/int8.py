"""Linear layers whose weights are rounded to int8, with a scale for each output."""

import torch
from torch import Tensor

from specdec_kernels.arena import Arena
from specdec_kernels.ops.packing import quantize
from specdec_kernels.ops.quantized import QuantizedLinear


class Int8Linear:
    def __init__(self, matrix: Tensor, bias: Tensor | None, backend: str, arena: Arena) -> None:
        self._backend = backend
        self.load(matrix, bias, arena)

    def load(self, matrix: Tensor, bias: Tensor | None, arena: Arena) -> None:
        self.weight = quantize(matrix, 8, group=0, bias=bias, arena=arena, backend=self._backend)
        self._linear = QuantizedLinear(self.weight, self._backend)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))
        return self._linear(x)
