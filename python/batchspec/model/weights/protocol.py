"""What a weight format is."""

from typing import Protocol

from torch import Tensor

from specdec_kernels.arena import Arena


class QuantizedLayer(Protocol):
    """Takes the place of a linear layer's product in our copy of a model."""

    def __init__(self, matrix: Tensor, bias: Tensor | None, backend: str, arena: Arena) -> None:
        """Rounds an `[N, K]` weight into the arena's memory."""

    def load(self, matrix: Tensor, bias: Tensor | None, arena: Arena) -> None:
        """Rounds the weight again after training. The object stays, so that compiled code can."""

    def forward(self, x: Tensor) -> Tensor:
        """From `[..., K]` to `[..., N]`."""
