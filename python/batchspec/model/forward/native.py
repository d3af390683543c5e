"""A packed forward in one native call, for a model that a check shows to compute what a Llama does."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec.cache.batch import Inputs, Packed
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention, ModelFacts
from batchspec.model.forward.protocol import Forward, Output
from batchspec.model.rewrite.clone import clone
from batchspec.model.weights.layer import QuantizedLayer
from specdec_kernels.ops.stack import Stack
from specdec_kernels.quantized_weights import Layer, Norm, QuantizedWeight


@dataclass
class NativeForward:
    """It keeps nothing from one forward to the next, so engines may share it."""

    stack: Stack
    embeddings: nn.Module  # these two are the model's own code
    rotary: nn.Module
    taps: tuple[int, ...]

    @classmethod
    def of(
        cls, facts: ModelFacts, model: PreTrainedModel, quantized: Mapping[str, QuantizedLayer], backend: str
    ) -> "NativeForward":
        """Looks for the parts where transformers' Llama keeps them. Only a probe can tell if that is all."""
        weights = {model.get_submodule(name): layer.weight for name, layer in quantized.items()}
        if min(facts.taps, default=0) < 0:
            raise UnsupportedModelError("the head reads the state before the final norm")
        try:
            body = model.get_decoder()
            layers = [_layer(*pair, weights) for pair in zip(body.layers, facts.attention, strict=True)]
            (head,) = _weights(weights, model.get_output_embeddings())
            stack = Stack(layers, _norm(body.norm), head, backend)
            return cls(stack, clone(model.get_input_embeddings()), clone(body.rotary_emb), facts.taps)
        except (AttributeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"its parts are not a Llama's: {error}") from error

    def __call__(self, inputs: Inputs) -> Output:
        assert isinstance(inputs.layout, Packed)
        embeddings = self.embed(inputs.ids) if inputs.embeddings is None else inputs.embeddings
        cosines, sines = self.rotary(torch.empty(0, dtype=torch.float32), inputs.positions)
        rotations = torch.stack([cosines[0], sines[0]], 1)[..., : cosines.shape[2] // 2].contiguous()
        logits, *states = self.stack(embeddings[0].contiguous(), rotations, *inputs.layout, self.taps)
        return Output(logits, torch.cat(states, 1) if states else None)

    def embed(self, ids: Tensor) -> Tensor:
        embeddings: Tensor = self.embeddings(ids)
        return embeddings


class MostlyNative:
    """The native forward, and the model's own code for the batches whose images need more than embeddings."""

    def __init__(self, native: Forward, make_own: Callable[[], Forward]) -> None:
        self._native, self._own = native, functools.cache(make_own)

    def __call__(self, inputs: Inputs) -> Output:
        is_plain = inputs.positions.dim() == 2 and not (inputs.residuals or inputs.bidirectional)
        return (self._native if is_plain else self._own())(inputs)

    def embed(self, ids: Tensor) -> Tensor:
        return self._native.embed(ids)


def _layer(layer: Any, facts: Attention, weights: dict[nn.Module, QuantizedWeight]) -> Layer:
    attention, mlp = layer.self_attn, layer.mlp
    output, down = _weights(weights, attention.o_proj, mlp.down_proj)
    query_norm, key_norm = (getattr(attention, name, None) for name in ("q_norm", "k_norm"))
    return Layer(
        attention_norm=_norm(layer.input_layernorm),
        query_norm=None if query_norm is None else _norm(query_norm),
        key_norm=None if key_norm is None else _norm(key_norm),
        mlp_norm=_norm(layer.post_attention_layernorm),
        query_key_value=_weights(weights, *_parts(attention, "qkv_proj", "q_proj", "k_proj", "v_proj")),
        output=output,
        gate_up=_weights(weights, *_parts(mlp, "gate_up_proj", "gate_proj", "up_proj")),
        down=down,
        query_heads=output.depth // facts.keys.dim,
        heads=facts.keys.number,
        dim=facts.keys.dim,
        window=facts.window or 0,
        scale=float(attention.scaling),
    )


def _parts(module: nn.Module, merged: str, *apart: str) -> list[nn.Module]:
    return [getattr(module, name) for name in ((merged,) if hasattr(module, merged) else apart)]


def _weights(weights: dict[nn.Module, QuantizedWeight], *modules: nn.Module) -> list[QuantizedWeight]:
    for module in modules:
        if module not in weights:
            raise UnsupportedModelError(f"its {type(module).__qualname__} is more than a matrix product")
    return [weights[module] for module in modules]


def _norm(module: Any) -> Norm:
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(module.weight.detach().to(torch.float32, copy=True), float(epsilon))
