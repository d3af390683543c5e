"""The C++ linear op."""

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import BEST_PATH, DTYPE_CODES, PATHS, native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, path: int = BEST_PATH) -> Tensor:
    columns, depth = weight.shape
    leading = x.shape[:-1]
    out = x.new_empty((*leading, columns))
    native.linear(
        *(x.data_ptr(), weight.data_ptr(), 0 if bias is None else bias.data_ptr(), out.data_ptr()),
        *(leading.numel(), columns, depth, *weight.stride()),
        *(DTYPE_CODES[x.dtype], path, torch.get_num_threads()),
    )
    return out


def is_faster(rows: int, weight: Tensor) -> bool:
    """Whether `linear` should beat `F.linear` on this processor, for so many rows of input."""
    if weight.dtype not in DTYPE_CODES or 1 not in weight.stride() or PATHS[BEST_PATH] == "portable":
        return False
    if native.has_amx(DTYPE_CODES[weight.dtype]):
        return rows <= 4
    return weight.stride(1) == 1 or rows <= 16
