"""Weights as small integers with a scale and an offset for each group, and a decoder made of them.

Backends share these layouts. A weight's N rows are its product's columns.
"""

from typing import NamedTuple

from torch import Tensor

GROUP = 32  # inputs that are rounded together, and whose codes lie together
BLOCK = 256  # inputs whose multipliers share a scale
PANEL = 16  # rows of a weight that lie together


class Format(NamedTuple):
    """What a weight's codes, from 0 to `2 ** bits - 1`, stand for.

    With offsets a value is `code * scale + offset`, and without them `(code - 2 ** (bits - 1)) * scale`.
    With multipliers, a group's scale and offset are each an int8 of its own times a float of its block.
    """

    bits: int  # 4, 5, 6 or 8
    group: int  # inputs that share a scale: a multiple of 32, 16 as in Q6_K, or 0 for the whole row
    offsets: bool = False
    multipliers: bool = False  # for groups of 16 or 32

    @property
    def parts(self) -> int:
        return 2 if self.offsets else 1

    def span(self, depth: int) -> int:
        """The inputs that share a float scale."""
        return BLOCK if self.multipliers else self.group or padded(depth)


class QuantizedWeight(NamedTuple):
    """An `[N, K]` weight, padded to whole panels and groups.

    A row's 32 codes of a group lie in `bits` words of four bytes. The words' low bits are the first codes.
    Byte i's spare high bits, laid end to end over the words, are code i of each further four.
    """

    codes: Tensor  # uint8 [N / PANEL, K / GROUP, bits, PANEL, 4]
    column_scales: Tensor  # fp32 [N], which multiply `scales` and so bring them into fp16's range
    scales: Tensor | None  # fp16 [N / PANEL, K / span, parts, PANEL]; None where column_scales are enough
    multipliers: Tensor | None  # int8 [N / PANEL, K / group, parts, PANEL]
    bias: Tensor | None  # fp32 [N]
    order: Tensor | None  # int32 [K]: the input that each of a row's codes meets
    depth: int  # K
    format: Format

    @property
    def columns(self) -> int:
        return self.column_scales.shape[0]

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self if isinstance(field, Tensor))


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
    query_key_value: list[QuantizedWeight]
    output: QuantizedWeight
    gate_up: list[QuantizedWeight]
    down: QuantizedWeight
    query_heads: int
    heads: int
    dim: int
    window: int  # 0 for none
    scale: float


def padded(depth: int) -> int:
    return -(-depth // GROUP) * GROUP
