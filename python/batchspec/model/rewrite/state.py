"""Gives the convolution and recurrent layers of a module copy our kernels, and our state.

Such a layer calls its convolution and its scan as functions of its own source file. In the copy its `forward`
is the same code under other globals, in which those names are the stand-ins below. All else in the layer
works on one token at a time, and so does not mind how rows are packed.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.activations import ACT2FN

from batchspec import hf_private
from batchspec.cache.batch import States
from batchspec.cache.recurrent import State
from batchspec.errors import UnsupportedModelError
from batchspec.model.rewrite.clone import with_globals
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.state import StateBatch, causal_conv, entry_size, gated_scan


@dataclass(eq=False)
class Mixers:
    """Stands in for convolutions and scans. This one mixes no tokens, and records their states."""

    states: list[State] = field(default_factory=list)

    def serve(self, copy: nn.Module) -> nn.Module:
        stand_ins = {name: functools.partial(function, self) for name, function in _STAND_INS.items()}
        forwards: Callable[[type], Callable[..., object]] = functools.cache(
            lambda kind: _stateless(with_globals(kind.forward, stand_ins))
        )
        for module in copy.modules():
            code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
            # Under accelerate's hooks the layer's own forward has moved to `_old_forward`.
            name = "_old_forward" if "_hf_hook" in vars(module) else "forward"
            replaced = name == "forward" and name in vars(module) and not hf_private.has_hub_kernel(module)
            if code and stand_ins.keys() & code.co_names and not replaced:
                vars(module)[name] = MethodType(forwards(type(module)), module)
        return copy

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        channels, width = weight.shape
        self.states.append(State((width - 1, channels), channels, x.dtype, x.device))
        return x

    def scan(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        (_, key_heads, key_dim), (_, heads, value_dim) = key.shape, value.shape
        entry = entry_size(key_heads, heads, key_dim, value_dim)
        self.states.append(State((heads, key_dim, value_dim), entry, value.dtype, value.device))
        return value

    def in_prompt(self, tokens: Tensor) -> Tensor:
        """Which of `[T, ...]` tokens belong to a prompt."""
        return tokens.new_ones(len(tokens), dtype=torch.bool)


class KernelMixers(Mixers):
    """Runs them on our kernels, over the states of the forward that is under way."""

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._backend = backend
        self._layers: list[tuple[Tensor, Tensor]] = []  # those still to be called, the last first
        self._batches: dict[torch.device, StateBatch] = {}
        self._prompts = torch.empty(0)

    @contextmanager
    def using(self, states: States) -> Iterator[None]:
        self._layers, self._prompts = states.layers[::-1], states.prompts
        self._batches = {device: states.batch.to(device) for device in {s.device for s, _ in states.layers}}
        try:
            yield
        finally:
            unused, self._layers = len(self._layers), []  # which would keep the memory alive
        if unused:
            raise UnsupportedModelError(f"it left {unused} of its {len(states.layers)} states unused")

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return causal_conv(x, weight, bias, *self._layers.pop(), self._batches[x.device], self._backend)

    def scan(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None) -> Tensor:
        batch = self._batches[value.device]
        return gated_scan(query, key, value, decay, beta, *self._layers.pop(), batch, self._backend)

    def in_prompt(self, tokens: Tensor) -> Tensor:
        offsets = self._batches[tokens.device].table[:, 0]
        places = torch.arange(len(tokens), device=tokens.device)[:, None] - offsets
        return ((places >= 0) & (places < self._prompts.to(tokens.device))).any(1)


def _stateless(forward: Callable[..., object]) -> Callable[..., object]:
    """Calls a layer without its cache and its mask: the kernels know which tokens are filler."""

    def call(*args: object, **kwargs: object) -> object:
        given = [None if isinstance(value, Cache) else value for value in args]
        named = {k: None if isinstance(v, Cache) or k.endswith("_mask") else v for k, v in kwargs.items()}
        return forward(*given, **named)

    return call


def _convolution(
    mixers: Mixers,
    hidden_states: Tensor,  # [B, C, S]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: object,
) -> Tensor:
    if dilation != 1:
        raise UnsupportedModelError(
            "it keeps the state of a dilated convolution, which cannot be rolled back"
        )
    dtype = weight.dtype if weight.dtype in DTYPES else torch.float32
    tokens = hidden_states.transpose(1, 2)
    out = mixers.convolve(
        tokens.flatten(0, 1).to(dtype), weight.to(dtype), bias if bias is None else bias.to(dtype)
    )
    out = out if activation is None else _activation(activation)(out)
    return out.to(tokens.dtype).view(tokens.shape).transpose(1, 2)


_activation = functools.cache(ACT2FN.__getitem__)  # which builds a module each time


def _convolution_layer(
    mixers: Mixers,
    conv1d: nn.Conv1d,
    hidden_states: Tensor,
    cache: None,
    layer_idx: int,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    return _convolution(mixers, hidden_states, conv1d.weight.squeeze(1), conv1d.bias, *args[:1], **kwargs)


def _delta_rule(
    mixers: Mixers,
    query: Tensor,  # [B, S, G, K]
    key: Tensor,
    value: Tensor,  # [B, S, H, V]
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: object,
) -> tuple[Tensor, None]:
    query, key, values, g, beta = (part.flatten(0, 1).float() for part in (query, key, value, g, beta))
    if use_qk_l2norm_in_kernel:
        query, key = (part * (part.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for part in (query, key))
    out = mixers.scan(query * key.shape[-1] ** -0.5, key, values, g.exp(), beta)
    return out.to(value.dtype).view(value.shape), None


def _state_space(
    mixers: Mixers,
    hidden_states: Tensor,  # [B, S, H, V]
    dt: Tensor,
    A: Tensor,
    B: Tensor,  # [B, S, G, K]
    C: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] | None = None,
    **_: object,
) -> Tensor:
    x, key, query = (part.flatten(0, 1).float() for part in (hidden_states, B, C))
    dt = nn.functional.softplus(dt.flatten(0, 1) + dt_bias.to(dt.dtype))
    if dt_limit and (dt_limit[0] > 0 or dt_limit[1] < math.inf):  # `generate` applies it to the prompt alone
        dt = torch.where(mixers.in_prompt(dt)[:, None], dt.clamp(*dt_limit), dt)
    dt = dt.float()
    out = mixers.scan(query, key, x * dt[..., None], (dt * A).exp(), None)
    return (out + D[:, None] * x).view(hidden_states.shape)


def _state_space_layer(
    mixers: Mixers,
    layer: Any,
    hidden_states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    cache: None,
    **_: object,
) -> Tensor:
    x, A = hidden_states.unflatten(-1, (layer.num_heads, -1)), -layer.A_log.float().exp()
    B, C = (part.unflatten(-1, (layer.n_groups, -1)) for part in (B, C))
    constants = {"D": layer.D, "dt_bias": layer.dt_bias, "dt_limit": layer.time_step_limit}
    return _state_space(mixers, x, dt, A, B, C, **constants).flatten(2)


# Newer releases of transformers call the forms that take the whole layer.
_STAND_INS: dict[str, Callable[..., object]] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_forward": _convolution_layer,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _state_space,
    "mamba2_scan_forward": _state_space_layer,
}
