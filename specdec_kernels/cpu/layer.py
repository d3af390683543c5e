"""A Llama's whole layer on 16-bit weights, in one native call.

Its reference is transformers' layer on `linear` and `ragged_attention`, whose bits it has.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import BEST_PATH, DTYPE_CODES, native
from specdec_kernels.ops.attention import RaggedBatch
from specdec_kernels.ops.checks import check_memory

_UNIT = 32  # of which the widths are multiples


class WholeLayer:
    """It reads the weights where they lie. Raises `ValueError` for any that the kernel cannot take.

    Args:
        norms: the weight and epsilon of the input's norm, the MLP's, and any for query and key heads.
        projections: the weight and bias of query, key, value, output, gate, up and down.
    """

    def __init__(
        self,
        norms: Sequence[tuple[Tensor, float]],
        projections: Sequence[tuple[Tensor, Tensor | None]],
        dim: int,
        scale: float,
    ) -> None:
        (queries, width), keys, inner = (
            projections[0][0].shape,
            len(projections[1][0]),
            len(projections[4][0]),
        )
        self.dtype, self._width = projections[0][0].dtype, width
        if self.dtype not in (torch.float16, torch.bfloat16) or len(norms) not in (2, 4):
            raise ValueError("a whole layer has 16-bit weights, and two or four norms")
        if (
            not (dim and keys and inner)
            or any(n % _UNIT for n in (width, dim, inner))
            or keys % dim
            or queries % keys
        ):
            raise ValueError(f"a whole layer has equal groups of heads, and widths in multiples of {_UNIT}")
        shapes = [
            (queries, width),
            *[(keys, width)] * 2,
            (width, queries),
            *[(inner, width)] * 2,
            (width, inner),
        ]
        wanted: list[tuple[Tensor | None, tuple[int, ...]]] = [
            (weight, (size,)) for (weight, _), size in zip(norms, (width, width, dim, dim), strict=False)
        ]
        for (weight, bias), shape in zip(projections, shapes, strict=True):
            wanted += [(weight, shape), (bias, shape[:1])]
        self._weights = [tensor for tensor, _ in wanted if tensor is not None]
        if not all(tensor is None or self._fits(tensor, shape) for tensor, shape in wanted):
            raise ValueError("a whole layer's weights are contiguous, of one dtype, and on the CPU")
        for tensor in self._weights:
            check_memory("a weight", tensor)
        self._addresses, self._page = (
            list(map(Tensor.data_ptr, self._weights)),
            (keys // dim, RaggedBatch.PAGE_SIZE, dim),
        )
        self._native = native.WholeLayer(
            [(weight.data_ptr(), epsilon) for weight, epsilon in norms] + [(0, 0.0)] * (4 - len(norms)),
            [(weight.data_ptr(), 0 if bias is None else bias.data_ptr()) for weight, bias in projections],
            *(_silu(self.dtype).data_ptr(), width, inner, queries // dim, keys // dim, dim, scale),
        )

    def __call__(
        self,
        x: Tensor,
        cos: Tensor,
        sin: Tensor,
        key_pages: Tensor,
        value_pages: Tensor,
        batch: RaggedBatch,
        window: int | None,
        *,
        path: int = BEST_PATH,
    ) -> Tensor | None:
        """The layer's output for `[1, T, width]`. None for other tensors, or if the weights have moved."""
        tokens, pages, table = x.shape[1], key_pages.shape[0], batch.table
        angles, page_shape = (1, tokens, self._page[2]), (pages, *self._page)
        given, shapes = (
            (x, cos, sin, key_pages, value_pages),
            ((1, tokens, self._width), angles, angles, page_shape, page_shape),
        )
        if (
            not all(map(self._fits, given, shapes))
            or list(map(Tensor.data_ptr, self._weights)) != self._addresses
        ):
            return None
        if table.dtype != torch.int32 or not table.is_contiguous():
            return None
        out = torch.empty_like(x)
        self._native.run(
            *map(Tensor.data_ptr, (*given, table, out)),
            *(
                tokens,
                pages,
                *table.shape,
                window or 0,
                DTYPE_CODES[self.dtype],
                path,
                torch.get_num_threads(),
            ),
        )
        return out

    def _fits(self, tensor: Tensor, shape: tuple[int, ...]) -> bool:
        return (
            tensor.shape == shape and tensor.dtype is self.dtype and tensor.is_cpu and tensor.is_contiguous()
        )


@functools.cache
def _silu(dtype: torch.dtype) -> Tensor:
    """torch's result for each 16-bit value, by its bits."""
    return torch.nn.functional.silu(torch.arange(1 << 16, device="cpu").to(torch.int16).view(dtype))
