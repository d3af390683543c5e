"""Norm, rotary and gate as separate ops. Each result is contiguous.

Backends round at the same places. They differ in a norm's order of summation and an activation's last bit.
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
def rotary(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """From `[B, H, T, D]` to `[B, T, H, D]`."""
    half = cos.shape[2] // 2
    (low_cos, high_cos), (low_sin, high_sin) = (angles[:, :, None].split(half, 3) for angles in (cos, sin))

    def rotate(x: Tensor) -> Tensor:
        low, high, rest = x.transpose(1, 2).split([half, half, x.shape[3] - 2 * half], 3)
        parts = low * low_cos - high * low_sin, high * high_cos + low * high_sin, rest
        return torch.cat(parts, 3).contiguous()

    return rotate(query), rotate(key)


@torch.no_grad()
def gated(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`gate` and `up` are `[A, N]`."""
    opened = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    return (opened * up).contiguous()
