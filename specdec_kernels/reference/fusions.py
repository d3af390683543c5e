"""The fused steps of a layer as separate ops. Each result is contiguous.

Backends round at the same places. They differ in the order of summation and in an activation's last bit.
"""

import torch
from torch import Tensor
from torch.nn import functional


@torch.no_grad()
def rms_norm(x: Tensor, weight: Tensor, epsilon: float, weighting: str) -> Tensor:
    """`x` is `[A, B, D]`."""
    wide = x.float()
    unit = wide * (wide.square().mean(-1, keepdim=True) + epsilon).rsqrt()
    if weighting == "rounded":
        return (unit.to(x.dtype) * weight).contiguous()
    return (unit * (weight.float() + 1 if weighting == "offset" else weight)).to(x.dtype).contiguous()


@torch.no_grad()
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, weighting: str
) -> tuple[Tensor, Tensor]:
    """`x` and `residual` are `[A, B, D]`."""
    total = (residual + x).contiguous()
    return total, rms_norm(total, weight, epsilon, weighting)


@torch.no_grad()
def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From `[B, H, T, D]` to `[B, T, H, D]`."""
    half = cos.shape[2] // 2
    (low_cos, high_cos), (low_sin, high_sin) = (angles[:, :, None].split(half, 3) for angles in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x.transpose(1, 2).split([half, half, x.shape[3] - 2 * half], 3)
        parts = low * low_cos - high * low_sin, high * high_cos + low * high_sin, rest
        return torch.cat(parts, 3).contiguous()

    return rotate(query), rotate(key)


def norm_rotary(
    query: Tensor,
    key: Tensor,
    cos: Tensor,
    sin: Tensor,
    query_weight: Tensor,
    key_weight: Tensor,
    epsilon: float,
    weighting: str,
) -> tuple[Tensor, Tensor]:
    query = rms_norm(query, query_weight, epsilon, weighting)
    key = rms_norm(key, key_weight, epsilon, weighting)
    return rotary(query, key, cos, sin)


@torch.no_grad()
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`gate` and `up` are `[A, N]`."""
    opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (opened * up).contiguous()


@torch.no_grad()
def qkv_linear(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    """`x` is `[A, K]`."""
    return [functional.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]


def is_qkv_faster(rows: int, weights: list[Tensor]) -> bool:
    return False
