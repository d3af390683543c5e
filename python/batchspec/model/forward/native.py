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
from batchspec.model.rewrite.linears import use_linear_op
from batchspec.model.weights.copy import weight_of
from batchspec.model.weights.layer import QuantizedLayer
from specdec_kernels.ops.packing import quantize
from specdec_kernels.ops.stack import Stack
from specdec_kernels.quantized_weights import Layer, Norm, QuantizedWeight

# Settings by which a model limits large values. No probe is sure to meet any.
_LIMITS = ("attn_logit_softcapping", "final_logit_softcapping", "logits_soft_cap", "clip_qkv", "swiglu_limit")


@dataclass
class NativeForward:
    """It keeps nothing from one forward to the next, so engines may share it."""

    stack: Stack
    embeddings: nn.Module  # these two are the model's own code
    rotary: nn.Module
    taps: tuple[int, ...]
    float_output: nn.Module | None  # the output layer, where a checkpoint has left that as floats

    @classmethod
    def of(
        cls, facts: ModelFacts, model: PreTrainedModel, quantized: Mapping[str, QuantizedLayer], backend: str
    ) -> "NativeForward":
        """Looks for the parts where transformers' Llama keeps them. Only a probe can tell if that is all."""
        weights = {model.get_submodule(name): layer.weight for name, layer in quantized.items()}
        if min(facts.taps, default=0) < 0:
            raise UnsupportedModelError("the head reads the state before the final norm")
        config, output = model.config.get_text_config(decoder=True), model.get_output_embeddings()
        try:
            body, float_output = model.get_decoder(), None
            layers = [_layer(*pair, weights) for pair in zip(body.layers, facts.attention, strict=True)]
            if output not in weights and weight_of(output) is not None:
                use_linear_op(float_output := clone(output), backend, always=True)
                weights[output] = quantize(torch.zeros(1, output.in_features))  # a stack must have one
            stack = Stack(layers, _norm(body.norm), _weights(weights, output)[0], backend)
            parts = clone(model.get_input_embeddings()), clone(body.rotary_emb)
        except (AttributeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"its parts are not a Llama's: {error}") from error
        if limit := next((name for name in _LIMITS if getattr(config, name, None)), None):
            raise UnsupportedModelError(f"it has {limit}")
        return cls(stack, *parts, facts.taps, float_output)

    def __call__(self, inputs: Inputs) -> Output:
        assert isinstance(inputs.layout, Packed)
        pages, batch, wanted = inputs.layout
        embeddings = self.embed(inputs.ids) if inputs.embeddings is None else inputs.embeddings
        cosines, sines = self.rotary(torch.empty(0, dtype=torch.float32), inputs.positions)
        rotations = torch.stack([cosines[0], sines[0]], 1)[..., : cosines.shape[2] // 2].contiguous()
        run = functools.partial(self.stack, embeddings[0].contiguous(), rotations, pages, batch)
        if self.float_output is None:
            logits, *states = run(wanted, self.taps)
        else:
            _, last, *states = run(wanted[:0], (len(pages) // 2, *self.taps))
            logits = self.float_output(last[wanted])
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
            fault = "more than a matrix product" if weight_of(module) is None else "not quantised"
            raise UnsupportedModelError(f"one of its layers ({type(module).__qualname__}) is {fault}")
    return [weights[module] for module in modules]


def _norm(module: Any) -> Norm:
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(module.weight.detach().to(torch.float32, copy=True), float(epsilon))
