"""Causal attention of packed tokens over rows of different lengths, whose keys and values live in pages."""

import math
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_apart
from specdec_kernels.ops.library import define
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.transfer import upload


@dataclass(frozen=True)
class RaggedBatch:
    """Which packed tokens belong to which row. Make it with `plan`, once for all the layers of a forward."""

    PAGE_SIZE: ClassVar[int] = 64

    # int32 [R, 3 + P]: a row's first packed token, its new tokens, its cached tokens, its pages
    table: Tensor
    num_tokens: int
    most_new_tokens: int  # upper bounds, from which kernels size their grids and checks
    num_pages: int

    @classmethod
    def plan(
        cls,
        num_cached: Sequence[int],
        num_new: Sequence[int],
        pages: Sequence[Sequence[int]],
        device: torch.device | str = "cpu",
    ) -> "RaggedBatch":
        """Row r has `num_cached[r]` tokens in `pages[r]`, in order, and brings the next `num_new[r]`.

        Rows may share a page that their cached tokens fill, since none of them writes to it.
        """
        if not len(num_cached) == len(num_new) == len(pages):
            raise ValueError("num_cached, num_new and pages must have one entry per row")
        num_cached, num_new = list(map(operator.index, num_cached)), list(map(operator.index, num_new))
        listed = [operator.index(page) for row in pages for page in row]
        uses = Counter(listed)
        unfilled = (
            own[max(cached, 0) // cls.PAGE_SIZE :] for cached, own in zip(num_cached, pages, strict=True)
        )
        if any(uses[int(page)] > 1 for own in unfilled for page in own) or min(listed, default=0) < 0:
            raise ValueError("pages must be distinct, unless cached tokens fill them, and not negative")
        width, first, table = max(map(len, pages), default=0), 0, []
        for row, (cached, new, own) in enumerate(zip(num_cached, num_new, pages, strict=True)):
            if cached < 0 or new < 0 or cached + new > len(own) * cls.PAGE_SIZE:
                raise ValueError(f"row {row}: {cached} + {new} tokens do not fit in its {len(own)} pages")
            table.append([first, new, cached, *own, *[0] * (width - len(own))])
            first += new
        tensor = torch.tensor(table, dtype=torch.int32).reshape(len(table), 3 + width)
        return cls(tensor, first, max(num_new, default=0), max(listed, default=-1) + 1).to(device)

    def to(self, device: torch.device | str) -> "RaggedBatch":
        return replace(self, table=upload(self.table, torch.device(device)))


def ragged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_pages: Tensor,
    value_pages: Tensor,
    batch: RaggedBatch,
    backend: str = "auto",
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    causal: bool = True,
) -> Tensor:
    """Write the new keys and values to their pages, and attend each token over its own row up to itself.

    The native backends accumulate in fp32 over tiles anchored at the row's first token, so that a token's
    result depends neither on the other rows nor on how its own row was split into calls. On every
    backend, a key or value that a token does not see cannot reach it, be that NaN or infinite.

    Args:
        query, key, value: `[T, Hq, D]`, `[T, H, D]` and `[T, H, Dv]`, with Hq a multiple of H.
        key_pages, value_pages: contiguous `[pages, H, PAGE_SIZE, D]` and `[pages, H, PAGE_SIZE, Dv]`. Slots
            past a row's length may hold anything.
        scale: the factor on scores, `D ** -0.5` by default.
        window: a token sees this many tokens, itself included.
        softcap: scores become `softcap * tanh(scores / softcap)`.
        sinks: `[Hq]`, one more logit per head in the softmax, with a value of zero.
        causal: if False, a token also sees the later new tokens of its row, whatever the window.

    Returns:
        `[T, Hq, Dv]`. Tokens past `batch.num_tokens`, which belong to no row, get zeros.
    """
    if query.dim() != 3 or key_pages.dim() != 4:
        raise ValueError("query must have shape [T, Hq, D] and key_pages [pages, H, PAGE_SIZE, D]")
    if batch.num_tokens > query.shape[0] or batch.num_pages > key_pages.shape[0]:
        raise ValueError(
            f"the batch has {batch.num_tokens} tokens in {batch.num_pages} pages, "
            f"but the tensors have {query.shape[0]} and {key_pages.shape[0]}"
        )
    if (window is not None and window < 1) or (softcap is not None and not 0 < softcap < math.inf):
        raise ValueError(f"window and softcap must be positive and finite, not {window} and {softcap}")
    scale = query.shape[2] ** -0.5 if scale is None else scale
    result: Tensor = _attention_op(
        *(query, key, value, key_pages, value_pages, batch.table, batch.most_new_tokens),
        *(scale, window or 0, softcap or 0.0, sinks, backend, causal),
    )
    return result


def _attention(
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
    backend: str,
    causal: bool = True,
) -> Tensor:
    tensors = (query, key, value, key_pages, value_pages)
    (tokens, query_heads, dim), (pages, heads, _, _) = query.shape, key_pages.shape
    dtype, device, value_dim, size = query.dtype, query.device, value.shape[-1], RaggedBatch.PAGE_SIZE
    if (
        key.shape != (tokens, heads, dim)
        or value.shape != (tokens, heads, value_dim)
        or key_pages.shape != (pages, heads, size, dim)
        or value_pages.shape != (pages, heads, size, value_dim)
        or 0 in (query_heads, heads, dim, value_dim)
        or query_heads % heads
    ):
        raise ValueError(
            f"query, key, value and their pages do not match: {[list(t.shape) for t in tensors]}"
        )
    if dtype not in DTYPES or any(tensor.dtype != dtype for tensor in tensors):
        raise TypeError(f"the tensors must all be fp32, fp16 or bf16, not {[t.dtype for t in tensors]}")
    if table.device != device or any(tensor.device != device for tensor in tensors):
        raise ValueError(f"the batch and all tensors must be on {device}, as query is")
    if table.dtype != torch.int32 or table.dim() != 2 or table.shape[1] < 3:
        raise ValueError(f"the batch's table must be int32 [R, 3 + P], not {table.dtype} {list(table.shape)}")
    if not (key_pages.is_contiguous() and value_pages.is_contiguous()):
        raise ValueError("key_pages and value_pages must be contiguous")
    if sinks is not None and (sinks.shape != (query_heads,) or sinks.device != device):
        raise ValueError(f"sinks must have shape [{query_heads}] and be on {device}")
    check_apart(
        {"key_pages": key_pages, "value_pages": value_pages},
        {"query": query, "key": key, "value": value, "the batch's table": table, "sinks": sinks},
    )
    table, sinks = table.contiguous(), None if sinks is None else sinks.float().contiguous()
    query, key, value = (t if t.stride(2) == 1 else t.contiguous() for t in (query, key, value))
    result: Tensor = select(backend, "attention", device).attend(
        *(query, key, value, key_pages, value_pages, table, most_new_tokens),
        *(scale, window, softcap, sinks, causal),
    )
    torch.autograd.graph.increment_version((key_pages, value_pages))
    return result


_attention_op = define(
    "ragged_attention(Tensor query, Tensor key, Tensor value, Tensor(a!) key_pages, Tensor(b!) value_pages,"
    " Tensor table, SymInt most_new_tokens, float scale, int window, float softcap, Tensor? sinks,"
    " str backend, bool causal=True) -> Tensor",
    _attention,
    lambda query, key, value, *_: query.new_empty((*query.shape[:2], value.shape[2])),
)
