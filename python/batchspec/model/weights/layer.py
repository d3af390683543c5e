"""The product with a quantised weight, in place of a linear layer's own in our copy of a model."""

import torch
from torch import Tensor

from specdec_kernels.ops.quantized import QuantizedLinear
from specdec_kernels.quantized_weights import QuantizedWeight


class QuantizedLayer:
    def __init__(self, weight: QuantizedWeight, backend: str) -> None:
        self._backend = backend
        self.load(weight)

    @property
    def bits(self) -> int:
        return self.weight.format.bits

    def load(self, weight: QuantizedWeight) -> None:
        """Takes another weight, as after training. The object stays, so that compiled code can."""
        self.weight, self._linear = weight, QuantizedLinear(weight, self._backend)

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_autocast_enabled("cpu"):
            x = x.to(torch.get_autocast_dtype("cpu"))
        return self._linear(x)
