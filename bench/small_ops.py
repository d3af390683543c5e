"""Sampling, norm, rotary and gate for `bench.compute`, each against the separate ops that it replaces."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from specdec_kernels import gumbel_argmax
from specdec_kernels.ops.fusions import gated, rms_norm, rotary


class Case(NamedTuple):
    name: str
    shapes: list[tuple[int, ...]]
    call: Callable[..., object]  # of tensors with those shapes, and `backend`


def cases(tokens: int, device: str) -> Iterator[Case]:
    """At Qwen3-8B's sizes. A CPU has a kernel for sampling alone."""
    keys = torch.arange(tokens, device=device) * 0x0123456789ABCDE
    sample = partial(gumbel_argmax, keys=keys, greedy=torch.zeros_like(keys, dtype=torch.bool))
    yield Case("gumbel_argmax", [(tokens, 151936)], sample)
    if device == "cuda":
        yield from layer_cases(tokens)


def layer_cases(tokens: int) -> Iterator[Case]:
    yield Case("rms_norm", [(tokens, 4096), (4096,)], partial(rms_norm, epsilon=1e-6, weighting="rounded"))
    yield Case("rotary", [(1, 32, tokens, 128), (1, 8, tokens, 128), *[(1, tokens, 128)] * 2], rotary)
    yield Case("gated", [(tokens, 12288)] * 2, partial(gated, activation="silu"))
