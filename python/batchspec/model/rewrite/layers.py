"""On a CPU, runs each 16-bit layer that has a Llama's code as one native call, with the same bits."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.activations import ACT2FN
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from batchspec import hf_private
from batchspec.model.changes import hooks
from batchspec.model.rewrite.code import has_code_of
from batchspec.model.rewrite.fusions import ROTARY, rotates
from batchspec.model.weights.copy import weight_of
from specdec_kernels import RaggedBatch
from specdec_kernels.backends import load, select

_ATTENTIONS = (llama.LlamaAttention, MistralAttention, Qwen2Attention, Qwen3Attention)


class _Step(Protocol):
    """The state of a packed forward."""

    layers: list[tuple[Tensor, Tensor, int | None]]
    batches: dict[torch.device, RaggedBatch]
    causal: bool
    calls: int


def run_layers_whole(copy: nn.Module, backend: str, device: torch.device) -> None:
    if device.type != "cpu" or select(backend, "linear", device) is load("reference", "linear"):
        return
    is_plain_rotary = functools.cache(lambda function: rotates(function, 16))
    for layer in copy.modules():
        if has_code_of(layer, llama.LlamaDecoderLayer):
            with contextlib.suppress(ValueError, AttributeError):  # its parts are not a Llama's
                layer.forward = _Forward(layer, is_plain_rotary)


class _Forward:
    """Leaves a call to the layer's own code if that has hooks, or its products are faster in torch."""

    def __init__(self, layer: Any, is_plain_rotary: Callable[[object], bool]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [attention.q_norm, attention.k_norm] if has_code_of(attention, Qwen3Attention) else []
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"]
        linears += [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        if not (
            all(linear.weight.itemsize == 2 and weight_of(linear) is linear.weight for linear in linears)
            and not any("forward" in vars(part) for part in layer.modules())
            and any(has_code_of(attention, kind) for kind in _ATTENTIONS)
            and all(
                has_code_of(norm, llama.LlamaRMSNorm) and type(norm.weight) is nn.Parameter for norm in norms
            )
            and has_code_of(mlp, llama.LlamaMLP)
            and type(mlp.act_fn) in (nn.SiLU, type(ACT2FN["silu"]))
            and is_plain_rotary(inspect.unwrap(type(attention).forward).__globals__.get(ROTARY))
        ):
            raise ValueError("it computes something else")
        kernels = load("cpu", "linear")
        self._whole = load("cpu", "layer").WholeLayer(
            [(norm.weight, norm.variance_epsilon) for norm in norms],
            [(linear.weight, linear.bias) for linear in linears],
            attention.head_dim,
            attention.scaling,
        )
        self._is_faster = functools.cache(lambda tokens: kernels.is_faster(tokens, linears[0].weight))
        self._layer, self._next_hook, self._has_hooks = layer, -1, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        step: _Step | None = kwargs.get("batchspec_step")
        angles = kwargs.get("position_embeddings")
        if step and step.causal and angles and len(args) == 1 and self._suits(args[0].shape[1]):
            keys, values, window = step.layers[step.calls]
            out = self._whole(*args, *angles, keys, values, step.batches[keys.device], window)
            if out is not None:
                step.calls += 1
                return out
        return type(self._layer).forward(self._layer, *args, **kwargs)

    def _suits(self, tokens: int) -> bool:
        if self._next_hook != RemovableHandle.next_id or self._has_hooks:  # which spares most calls a walk
            self._next_hook = RemovableHandle.next_id
            inner = (hook for part in self._layer.children() for hook in hooks(part))
            self._has_hooks = not all(map(hf_private.is_idle_hook, inner))
        return not self._has_hooks and bool(self._is_faster(tokens))
