"""A checkpoint's matrices, which stay in its files until the model has a place for them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from batchspec.model.weights.packed import PackedMatrix
from specdec_kernels.arena import Arena
from specdec_kernels.ops.packing import allocate, pack_rows
from specdec_kernels.quantized_weights import Format


class Codes(NamedTuple):
    """Some rows of a quantised matrix, as `pack_rows` takes them."""

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    scale_multipliers: Tensor | None = None
    offset_multipliers: Tensor | None = None


@dataclass(eq=False)
class FloatMatrix:
    """One that is stored as floats, or in a form that no kernel takes."""

    shape: tuple[int, int]
    values: Callable[[torch.dtype], Tensor]
    dequantized: str | None = None  # that form


@dataclass(eq=False)
class CodedMatrix:
    """One whose codes the kernels take."""

    name: str  # for messages
    shape: tuple[int, int]
    format: Format
    read: Callable[[], Iterable[Codes]]  # its rows in order, cut as by `slices`
    order: Tensor | None = None
    dequantized: str | None = None  # says why, once its values have been asked for

    def pack(self, arena: Arena | None = None) -> PackedMatrix:
        weight, start = allocate(*self.shape, self.format, order=self.order, arena=arena), 0
        for codes, scales, offsets, scale_multipliers, offset_multipliers in self.read():
            multipliers = {"scale_multipliers": scale_multipliers, "offset_multipliers": offset_multipliers}
            pack_rows(weight, start, codes, scales, offsets, **multipliers)  # type: ignore[arg-type]
            start += len(codes)
        if not weight.column_scales.isfinite().all():
            raise ValueError(f"{self.name} is damaged: it has scales that are not finite")
        return PackedMatrix(weight)

    def values(self, dtype: torch.dtype) -> Tensor:
        self.dequantized = "not in a plain linear layer"
        return self.pack().values(dtype)
