"""A packed forward in one native call, for a model that a check shows to compute what a Llama does."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.cache.packing import Packed
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention, ModelFacts
from batchspec.model.probe.layout import refusing
from batchspec.model.rewrite.clone import clone
from batchspec.model.weights.int8 import Int8Copy
from batchspec.runtime.runner import Forward
from specdec_kernels import RaggedBatch
from specdec_kernels.int8_weights import Int8Weight, Layer, Norm
from specdec_kernels.ops.stack import Stack

_SAMPLE_TOKENS = 24


@dataclass
class StackedForward:
    stack: Stack
    embeddings: nn.Module  # these two are the model's own code
    rotary: nn.Module

    @classmethod
    def of(cls, facts: ModelFacts, model: Any, copy: Int8Copy) -> "StackedForward":
        """Looks for the parts where transformers' Llama keeps them. Only `check` can tell if that is all."""
        weights = {model.get_submodule(name): layer.weight for name, layer in copy.layers.items()}
        try:
            body = model.base_model
            layers = [_layer(*pair, weights) for pair in zip(body.layers, facts.attention, strict=True)]
            (head,) = _weights(weights, model.get_output_embeddings())
            stack = Stack(layers, _norm(body.norm), head, copy.backend)
            return cls(stack, clone(model.get_input_embeddings()), clone(body.rotary_emb))
        except (AttributeError, TypeError, ValueError) as error:
            raise UnsupportedModelError(f"its parts are not a Llama's: {error}") from error

    def __call__(self, inputs: Packed, steady: bool = False) -> tuple[Tensor, ...]:
        like = torch.empty(0, dtype=torch.float32)
        cosines, sines = self.rotary(like, inputs.positions[None])
        rotations = torch.stack([cosines[0], sines[0]], 1)[..., : cosines.shape[2] // 2].contiguous()
        return (self.stack(self.embeddings(inputs.ids), rotations, inputs.pages, inputs.batch, inputs.picks),)

    def check(self, facts: ModelFacts, own: Forward, rounded: Forward) -> None:
        """Raises unless it is about as near to the model's `own` forward as that is on `rounded` weights."""
        with refusing():
            expected, *found = (_sample_logits(facts, forward) for forward in (own, rounded, self))
        # Medians, because rounding can throw a single token far off.
        allowed, errors = (
            ((one - expected).norm(dim=2) / expected.norm(dim=2)).median(1).values for one in found
        )
        if not (errors <= 1.5 * allowed + 1e-3).all():
            raise UnsupportedModelError(f"a Llama's logits differ from its own by {errors.max():.1%}")


def _sample_logits(facts: ModelFacts, forward: Forward) -> Tensor:
    """Of two rows, the second at the end of the context, where some models scale their attention."""
    count = min(_SAMPLE_TOKENS, facts.max_length - 1)
    steps, end = torch.arange(count), min(facts.max_length - 1, 1 << 20)
    ids = (facts.vocab_size // 3 + 7 * torch.arange(2 * count)) % facts.vocab_size
    pages = [
        torch.zeros((2, heads.number, RaggedBatch.PAGE_SIZE, heads.dim), dtype=heads.dtype)
        for heads in facts.ragged_heads
    ]
    batch = RaggedBatch.plan([0, 0], [count, count], [[0], [1]])
    positions, picks = torch.cat([steps, end - count + steps]), torch.arange(2 * count)
    logits = forward(Packed(ids=ids, positions=positions, picks=picks, batch=batch, pages=pages), False)[0]
    return (logits.float() - logits.float().mean(1, keepdim=True)).unflatten(0, (2, -1))


def _layer(layer: Any, facts: Attention, weights: dict[nn.Module, Int8Weight]) -> Layer:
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


def _weights(weights: dict[nn.Module, Int8Weight], *modules: nn.Module) -> list[Int8Weight]:
    for module in modules:
        if module not in weights:
            raise UnsupportedModelError(f"its {type(module).__qualname__} is more than a matrix product")
    return [weights[module] for module in modules]


def _norm(module: Any) -> Norm:
    epsilon = module.variance_epsilon if hasattr(module, "variance_epsilon") else module.eps
    return Norm(module.weight.detach().to(torch.float32, copy=True), float(epsilon))
