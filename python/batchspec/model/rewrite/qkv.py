"""Launches an attention layer's query, key and value products as one, on the weights where they are."""

import functools
from collections.abc import Callable

from torch import Tensor, nn

from batchspec.model.rewrite.fused_norm import Kernels
from specdec_kernels.backends import select
from specdec_kernels.ops import fusions


def fuse_qkv(blocks: list[nn.Module], backend: str) -> None:
    """For the blocks that `fuse` returned. Projections that were merged or replaced stay as they are."""
    for block in blocks:
        found = (block._modules.get(name) for name in ("q_proj", "k_proj", "v_proj"))
        layers = [layer for layer in found if type(layer) is nn.Linear and "forward" not in vars(layer)]
        if len(layers) < 3:
            continue
        device = layers[0].weight.device
        is_faster = select(backend, "fusions", device).is_qkv_faster
        projections = _Projections(layers, Kernels(backend, device.type), is_faster)
        if projections.suit(1):
            for layer in layers:
                layer.forward = functools.partial(projections.output_of, layer)  # type: ignore[method-assign]


class _Projections:
    """The first of the layers to see an input computes the outputs of all, and the others collect theirs."""

    def __init__(
        self, layers: list[nn.Linear], kernels: Kernels, is_faster: Callable[[int, list[Tensor]], bool]
    ) -> None:
        self._layers, self._kernels, self._is_faster = layers, kernels, is_faster
        self._weights: list[Tensor] = [layer.weight for layer in layers]
        self._biases: list[Tensor | None] = [layer.bias for layer in layers]
        self._uncollected: dict[nn.Linear, tuple[Tensor, Tensor]] = {}  # an input, and the layer's output

    def suit(self, rows: int, *inputs: Tensor) -> bool:
        """Whether the kernel takes the layers and these inputs, and is the faster for so many rows."""
        tensors = *inputs, *self._weights, *(bias for bias in self._biases if bias is not None)
        takes = self._kernels.take(*tensors) and fusions.qkv_fits(self._weights, self._biases)
        return takes and self._is_faster(rows, self._weights)

    def output_of(self, layer: nn.Linear, x: Tensor) -> Tensor:
        seen, output = self._uncollected.pop(layer, (None, x))
        if seen is x:
            return output
        if not self.suit(x.numel() // layer.in_features, x):
            return nn.Linear.forward(layer, x)
        outputs = fusions.qkv_linear(x, self._weights, self._biases, self._kernels.backend)
        self._uncollected = {each: (x, output) for each, output in zip(self._layers, outputs, strict=True)}
        return self._uncollected.pop(layer)[1]
