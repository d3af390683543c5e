"""The C++ ragged attention."""

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import BEST_PATH, DTYPE_CODES, native


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    table: Tensor,
    most_new_tokens: int,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    causal: bool = True,
    *,
    path: int = BEST_PATH,
) -> Tensor:
    (tokens, query_heads, dim), (pages, heads, _, value_dim) = query.shape, value_pages.shape
    out = query.new_empty((tokens, query_heads, value_dim))
    native.attend(
        *(query.data_ptr(), query.stride(), key.data_ptr(), key.stride(), value.data_ptr(), value.stride()),
        *(key_pages.data_ptr(), value_pages.data_ptr(), out.data_ptr(), table.data_ptr()),
        0 if sinks is None else sinks.data_ptr(),
        *(*table.shape, tokens, pages, query_heads, heads, dim, value_dim, window, scale, softcap, causal),
        *(DTYPE_CODES[query.dtype], path, torch.get_num_threads()),
    )
    return out
