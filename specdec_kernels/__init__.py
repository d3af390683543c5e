"""Kernels for batched speculative decoding. They take tensors only; the names below are the public ones."""

from specdec_kernels.backends import available_backends
from specdec_kernels.ops.accept import accept
from specdec_kernels.ops.attention import RaggedBatch, ragged_attention
from specdec_kernels.ops.linear import linear
from specdec_kernels.ops.realign import realign, rebuild
from specdec_kernels.ops.rows import gather_rows
from specdec_kernels.ops.sampling import gumbel_argmax

__all__ = [
    "RaggedBatch",
    "accept",
    "available_backends",
    "gather_rows",
    "gumbel_argmax",
    "linear",
    "ragged_attention",
    "realign",
    "rebuild",
]
