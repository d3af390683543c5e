"""Weights rounded to int8, and a decoder made of them. Backends share these layouts."""

from typing import NamedTuple

from torch import Tensor

GROUP = 32  # inputs that share a scale
PANEL = 16  # output columns whose weights lie together


class Int8Weight(NamedTuple):
    """An `[N, K]` weight with a scale for each output. The codes are padded to whole panels and groups."""

    codes: Tensor  # uint8 [N / PANEL, K / 4, PANEL, 4], each 128 more than its value
    scales: Tensor  # fp32 [N]
    bias: Tensor | None  # fp32 [N]
    depth: int  # K


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor  # fp32
    epsilon: float


class Layer(NamedTuple):
    """Attention with rotary positions, then a SiLU-gated MLP. Each reads a norm and adds to its input.

    The outputs of a list's weights lie side by side, so a list may hold them apart or merged.
    """

    attention_norm: Norm
    query_norm: Norm | None  # of each head, before its rotation
    key_norm: Norm | None
    mlp_norm: Norm
    query_key_value: list[Int8Weight]
    output: Int8Weight
    gate_up: list[Int8Weight]
    down: Int8Weight
    query_heads: int
    heads: int
    dim: int
    window: int  # 0 for none
    scale: float


def codes_shape(columns: int, depth: int) -> tuple[int, int, int, int]:
    return -(-columns // PANEL), -(-depth // GROUP) * GROUP // 4, PANEL, 4
