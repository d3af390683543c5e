"""Sampling and the fused layers for `bench.compute`, each against the separate ops that it replaces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from specdec_kernels import gumbel_argmax
from specdec_kernels.ops.fusions import add_rms_norm, gated, norm_rotary, qkv_linear, rms_norm, rotary
from specdec_kernels.ops.sampling import drop_tail, keep_top_k


class Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    call: Callable[..., object]  # of tensors with those shapes, and `backend`


def cases(tokens: int, device: str) -> Iterator[Case]:
    """At Qwen3-8B's sizes. A CPU has kernels for sampling alone."""
    keys = torch.arange(tokens, device=device) * 0x0123456789ABCDE
    sample = partial(gumbel_argmax, keys=keys, greedy=torch.zeros_like(keys, dtype=torch.bool))
    yield Case("gumbel_argmax", [(tokens, 151936)], sample)
    top_k = partial(keep_top_k, counts=torch.full((tokens,), 20, device=device))
    top_p = partial(drop_tail, shares=torch.full((tokens,), 0.05, device=device))
    for name, ops in {"top_k": [top_k], "top_p": [top_p], "top_k, top_p": [top_k, top_p]}.items():
        yield Case(name, [(tokens, 151936)], partial(_truncated, ops))
    if device == "cuda":
        yield from layer_cases(tokens)


def _truncated(ops: list[partial[None]], logits: Tensor, backend: str) -> Tensor:
    """The ops work in place, so the time includes an fp32 copy and a temperature, as in the sampler."""
    scores = logits.to(torch.float32, copy=True).div_(0.25)
    for op in ops:
        op(scores, backend=backend)
    return scores


def layer_cases(tokens: int) -> Iterator[Case]:
    hidden, norm = (tokens, 4096), {"epsilon": 1e-6, "weighting": "rounded"}
    heads = [(1, 32, tokens, 128), (1, 8, tokens, 128), *[(1, tokens, 128)] * 2]
    yield Case("rms_norm", [hidden, (4096,)], partial(rms_norm, **norm))
    yield Case("add_rms_norm", [hidden, hidden, (4096,)], partial(add_rms_norm, **norm))
    yield Case("rotary", heads, rotary)
    yield Case("norm_rotary", [*heads, (128,), (128,)], partial(norm_rotary, **norm))
    yield Case("qkv_linear", [hidden, (4096, 4096), (1024, 4096), (1024, 4096)], _projected)
    yield Case("gated", [(tokens, 12288)] * 2, partial(gated, activation="silu"))


def _projected(x: Tensor, *weights: Tensor, backend: str) -> list[Tensor]:
    """The reference is three calls of cuBLAS."""
    return qkv_linear(x, list(weights), [None] * 3, backend)
