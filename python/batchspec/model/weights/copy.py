"""A private, quantised copy of a model's linear layers, which follows the model's weights."""

from collections.abc import Hashable

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchspec.model.changes import Snapshot
from batchspec.model.weights.formats import FORMATS, OUTPUT_BITS
from batchspec.model.weights.layer import QuantizedLayer
from specdec_kernels.arena import Arena
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.packing import quantize
from specdec_kernels.quantized_weights import GROUP


class QuantizedCopy:
    def __init__(self, format: str, backend: str) -> None:
        self._bits, self._backend = FORMATS["int8" if format == "auto" else format], backend
        self._layers: dict[str, QuantizedLayer] = {}
        self._made_from: dict[str, Hashable] = {}

    def follow(self, model: nn.Module, snapshot: Snapshot) -> dict[str, QuantizedLayer]:
        """The layers by name, of which those that are new or have changed are quantised now."""
        layers, arena = {}, Arena()
        output = output_layer(model)
        for name, module in text_modules(model).items():
            matrix = weight_of(module)
            # Pruning takes a bias out of the parameters, and computes it before each forward.
            if matrix is None or not (matrix.is_cpu and matrix.numel() and "bias" in module._parameters):
                continue
            weight, bias = module._parameters["weight"], module._parameters["bias"]
            made_from = snapshot.contents[id(weight)], snapshot.contents.get(id(bias))
            if name not in self._layers or self._made_from[name] != made_from:
                bits = OUTPUT_BITS if module is output else self._bits
                group = 0 if bits == 8 else GROUP  # a scale for each row is faster, and enough for a draft
                rounded = quantize(matrix, bits, group=group, bias=bias, arena=arena, backend=self._backend)
                if name in self._layers:
                    self._layers[name].load(rounded)
                else:
                    self._layers[name] = QuantizedLayer(rounded, self._backend)
            layers[name], self._made_from[name] = self._layers[name], made_from
        self._layers = dict(layers)
        return layers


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
    """The `[N, K]` weight of a layer that is nothing but a matrix product; None for any other module."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or weight.is_meta:
        return None
    return weight.t() if type(module) is Conv1D else weight
