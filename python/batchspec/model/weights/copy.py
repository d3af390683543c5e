"""The quantised layers of our copy of a model: its packed ones, and any that we round from its weights."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchspec.model.changes import Snapshot
from batchspec.model.weights.formats import FORMATS, OUTPUT_BITS
from batchspec.model.weights.layer import QuantizedLayer
from batchspec.model.weights.packed import PackedMatrix, PackedTensor, packed_tensors, slices
from specdec_kernels.arena import Arena
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.packing import allocate, quantize, quantize_rows
from specdec_kernels.quantized_weights import GROUP, Format, QuantizedWeight


class QuantizedCopy:
    """Follows a model's weights. Packed layers are shared, unless they have more bits than the format.

    Args:
        format: what floats are rounded to, where "auto" is int8. With None they are left alone.
    """

    def __init__(self, format: str | None, backend: str) -> None:
        self.format, self._backend = format, backend
        self._bits = FORMATS["int8" if format == "auto" else format] if format else None
        self._layers: dict[str, QuantizedLayer] = {}
        self._made_from: dict[str, Hashable] = {}

    def follow(self, model: nn.Module, snapshot: Snapshot) -> dict[str, QuantizedLayer]:
        """The layers by name, of which those that are new or have changed are made now."""
        layers, arena, output = {}, Arena(), output_layer(model)
        for name, module in text_modules(model).items():
            matrix = packed_of(module) or (weight_of(module) if self._bits else None)
            # Pruning takes a bias out of the parameters, and computes it before each forward.
            if matrix is None or "bias" not in module._parameters:
                continue
            if isinstance(matrix, Tensor) and not (matrix.is_cpu and matrix.numel()):
                continue
            weight, bias = module._parameters["weight"], module._parameters["bias"]
            made_from = snapshot.contents.get(id(weight)) or matrix, snapshot.contents.get(id(bias))
            if name not in self._layers or self._made_from[name] != made_from:
                bits = OUTPUT_BITS if module is output or not self._bits else self._bits
                made = self._at_most(bits, matrix, bias, arena)
                if name in self._layers:
                    self._layers[name].load(made)
                else:
                    self._layers[name] = QuantizedLayer(made, self._backend)
            layers[name], self._made_from[name] = self._layers[name], made_from
        self._layers = dict(layers)
        return layers

    def _at_most(
        self, bits: int, matrix: Tensor | PackedMatrix, bias: Tensor | None, arena: Arena
    ) -> QuantizedWeight:
        if isinstance(matrix, Tensor):
            group = 0 if bits == 8 else GROUP  # a scale for each row is faster, and enough for a draft
            return quantize(matrix, bits, group=group, bias=bias, arena=arena, backend=self._backend)
        if matrix.weight.format.bits <= bits:
            return matrix.weight._replace(bias=None if bias is None else bias.to(torch.float32, copy=True))
        weight = allocate(*matrix.shape, Format(bits, GROUP), bias=bias, arena=arena)
        for rows in slices(matrix.shape):
            quantize_rows(weight, rows.start, matrix.rows(rows), self._backend)
        return weight


def bytes_per_weight(model: PreTrainedModel, layers: Mapping[str, QuantizedLayer] | None = None) -> float:
    """The mean over a model's quantised `layers`, or else its packed weights, or else its floats."""
    weights = [layer.weight for layer in (layers or {}).values()]
    weights = weights or [weight for tensor in packed_tensors(model) for weight in tensor.weights]
    count = sum(weight.columns * weight.depth for weight in weights)
    return sum(weight.nbytes for weight in weights) / count if weights else model.dtype.itemsize


def output_layer(model: nn.Module) -> nn.Module | None:
    """The layer that gives the logits of a model or of a head."""
    if isinstance(model, PreTrainedModel):
        found: nn.Module | None = model.get_output_embeddings()
        return found
    return getattr(model, "lm_head", None)


def text_modules(model: nn.Module) -> dict[str, nn.Module]:
    """A model's modules by name. Of a multimodal one, only its text decoder's and its output layer."""
    modules = dict(model.named_modules())
    if not isinstance(model, PreTrainedModel) or model.config.get_text_config(decoder=True) is model.config:
        return modules
    text = {*model.get_decoder().modules(), output_layer(model)}
    return {name: module for name, module in modules.items() if module in text}


def weight_of(module: nn.Module) -> Tensor | None:
    """The `[N, K]` floats of a layer that is nothing but a matrix product; None for any other module."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or weight.is_meta:
        return None
    return weight.t() if type(module) is Conv1D else weight


def packed_of(module: nn.Module) -> PackedMatrix | None:
    """What `weight_of` gives, for a layer whose weight is packed."""
    weight = module._parameters.get("weight") if type(module) in (nn.Linear, Conv1D) else None
    if not isinstance(weight, PackedTensor) or weight.is_transposed != (type(module) is Conv1D):
        return None
    (first, *others), *_ = weight.blocks
    return first if isinstance(first, PackedMatrix) and not others else None
