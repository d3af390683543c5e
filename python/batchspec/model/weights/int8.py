"""Linear layers whose weights are rounded to int8, with a scale for each output."""

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.int8 import int8_linear, quantize
from specdec_kernels.ops.linear import DTYPES


class Int8Linear:
    def __init__(self, matrix: Tensor, bias: Tensor | None, backend: str) -> None:
        self._backend, self._kernels = backend, select(backend, "int8", matrix.device)
        self.load(matrix, bias)

    def load(self, matrix: Tensor, bias: Tensor | None) -> None:
        self.weight = quantize(matrix, bias, self._backend)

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
            return int8_linear(x, weight, self._backend)
        # The op's checks take as long as a small layer's product.
        result: Tensor = self._kernels.linear(x.contiguous(), weight)
        return result
