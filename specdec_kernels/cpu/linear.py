"""The C++ linear op."""

import functools
import math

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import BEST_PATH, DTYPE_CODES, PATHS, native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, path: int = BEST_PATH) -> Tensor:
    *leading, depth = x.shape
    columns, (column_stride, depth_stride) = weight.shape[0], weight.stride()
    out = x.new_empty([*leading, columns])
    native.linear(
        x.data_ptr(),
        weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        math.prod(leading),
        columns,
        depth,
        column_stride,
        depth_stride,
        DTYPE_CODES[x.dtype],
        path,
        torch.get_num_threads(),
    )
    return out


def is_faster(rows: int, weight: Tensor) -> bool:
    """Whether `linear` should beat `F.linear` on this processor, for so many rows of input."""
    strides = weight.stride()
    return 1 in strides and rows <= _most_rows(weight.dtype, strides[1] != 1)


@functools.cache
def _most_rows(dtype: torch.dtype, transposed: bool) -> float:
    """With few rows ours wins on memory traffic. With many, it depends on what PyTorch has to offer."""
    if dtype not in DTYPE_CODES or PATHS[BEST_PATH] == "portable":
        return -1
    if native.has_amx(DTYPE_CODES[dtype]):
        return 4
    if dtype == torch.float32 and not native.is_amd():  # MKL is near the peak on Intel's processors only
        return 8 if transposed else 32
    if dtype == torch.bfloat16 and PATHS[BEST_PATH] == "avx512_bf16":
        # oneDNN draws level at about 128 rows. Ours widens transposed weights to fp32, at half the peak.
        return 32 if transposed else 96
    return math.inf
