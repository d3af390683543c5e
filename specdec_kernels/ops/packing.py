"""Makes quantised weights: from a checkpoint's codes, or by rounding a float matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec_kernels.arena import Arena
from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_memory
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.quantized import check_weight, layouts
from specdec_kernels.quantized_weights import GROUP, PANEL, Format, QuantizedWeight

_SLICE_VALUES = 1 << 22


def allocate(
    columns: int,
    depth: int,
    format: Format,
    *,
    bias: Tensor | None = None,
    order: Tensor | None = None,
    arena: Arena | None = None,
) -> QuantizedWeight:
    """An `[N, K]` weight on the CPU, for `pack_rows` or `quantize_rows`. A row is NaN until it is filled.

    Args:
        bias: `[N]`, which is copied.
        order: `[K]`, the input that each code of a row belongs to. Groups are of neighbouring codes, so
            GPTQ's `g_idx` becomes `order = g_idx.argsort(stable=True)`, with `codes[:, order]`.
        arena: one for all of a model's weights makes its products faster.
    """
    tensors = {
        name: arena.empty(shape, dtype) if arena else torch.empty(shape, dtype=dtype, device="cpu")
        for name, (shape, dtype) in layouts(columns, depth, format).items()
    }
    weight = QuantizedWeight(
        codes=tensors["codes"],
        column_scales=tensors["column_scales"].fill_(torch.nan),
        scales=tensors.get("scales"),
        multipliers=tensors.get("multipliers"),
        bias=None if bias is None else bias.detach().to(torch.float32, copy=True).contiguous(),
        order=None if order is None else order.to(torch.int32, copy=True).contiguous(),
        depth=depth,
        format=format,
    )
    return check_weight(weight, weight.codes.device)


@torch.no_grad()
def pack_rows(
    weight: QuantizedWeight,
    start: int,
    codes: Tensor,
    scales: Tensor,
    offsets: Tensor | None = None,
    *,
    scale_multipliers: Tensor | None = None,
    offset_multipliers: Tensor | None = None,
    backend: str = "auto",
) -> None:
    """Writes n rows from `start` on. A slice starts at a multiple of 16 rows, and ends at one or at N.

    Scales and offsets keep fp16's 11 bits, over a range of 2 ** 28 in each row.

    Args:
        codes: uint8 `[n, K]`, each below `2 ** bits`.
        scales: floats `[n, K / group]`, or `[n, K / 256]` with multipliers. Divisions round up.
        offsets: like the scales, if the format has them.
        scale_multipliers: int8 `[n, K / group]`, if the format has them.
        offset_multipliers: the same, if it has offsets too.
    """
    format, depth, count = weight.format, weight.depth, len(codes)
    _check_slice(weight, start, "the codes", codes, (torch.uint8,))
    if format.bits < 8 and codes.max() >= 1 << format.bits:
        raise ValueError(f"codes of {format.bits} bits must be below {1 << format.bits}")
    floats = _parts("scales and offsets", (scales, offsets), format.parts, count, depth / format.span(depth))
    whole = scale_multipliers, offset_multipliers
    multipliers = _parts(
        "multipliers", whole, format.parts * format.multipliers, count, depth / (format.group or 1)
    )
    if not all(part.is_floating_point() for part in floats) or any(
        part.dtype != torch.int8 for part in multipliers
    ):
        raise TypeError("scales and offsets must be floats, and multipliers int8")
    _write_floats(weight, start, floats)
    if weight.multipliers is not None:
        _write_panels(weight.multipliers, start, multipliers)
    select(backend, "quantized", codes.device).pack(codes.contiguous(), weight, start)


def quantize(
    matrix: Tensor,
    bits: int = 8,
    *,
    group: int = GROUP,
    bias: Tensor | None = None,
    arena: Arena | None = None,
    backend: str = "auto",
) -> QuantizedWeight:
    """A rounded copy of an `[N, K]` weight, with a copy of its bias. A `group` of 0 is the whole row."""
    if matrix.dim() != 2:
        raise ValueError(f"the weight must be [N, K], not {list(matrix.shape)}")
    columns, depth = matrix.shape
    weight = allocate(columns, depth, Format(bits, group), bias=bias, arena=arena)
    quantize_rows(weight, 0, matrix, backend)
    return weight


@torch.no_grad()
def quantize_rows(weight: QuantizedWeight, start: int, matrix: Tensor, backend: str = "auto") -> None:
    """Rounds a float `[n, K]` slice into the rows from `start` on, which are cut as for `pack_rows`.

    Zero and a group's largest value stay exact. A row that is not finite becomes NaN.
    """
    format, depth = weight.format, weight.depth
    _check_slice(weight, start, "the weight", matrix, DTYPES)
    if format.offsets or format.multipliers or weight.order is not None:
        raise ValueError("floats cannot be rounded to a weight with offsets, multipliers or an order")
    kernels, size = select(backend, "quantized", matrix.device), format.span(depth)
    step, missing = max(1, _SLICE_VALUES // (depth * PANEL)) * PANEL, -depth % size
    for first in range(0, len(matrix), step):
        rows = matrix[first : first + step]
        groups = (F.pad(rows, (0, missing)) if missing else rows).contiguous().unflatten(1, (-1, size))
        (scales,) = _write_floats(weight, start + first, [kernels.fit(groups, format.bits)])
        codes = kernels.encode(groups, format.bits, scales)
        kernels.pack(codes.flatten(1)[:, :depth].contiguous(), weight, start + first)


def _check_slice(
    weight: QuantizedWeight, start: int, name: str, rows: Tensor, dtypes: tuple[torch.dtype, ...]
) -> None:
    check_weight(weight, rows.device)
    check_memory(name, rows)
    if rows.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {rows.dtype}")
    if rows.shape[1:] != (weight.depth,):
        raise ValueError(f"{name} must be [n, {weight.depth}], not {list(rows.shape)}")
    end = start + len(rows)
    if not 0 <= start < end <= weight.columns or start % PANEL or (end % PANEL and end < weight.columns):
        raise ValueError(f"rows {start} to {end} are not whole panels of {PANEL} among {weight.columns} rows")


def _parts(name: str, given: tuple[Tensor | None, ...], wanted: int, rows: int, width: float) -> list[Tensor]:
    """The first `wanted` of the tensors, once it is known that just those are given, and have their shape."""
    shape = [rows, math.ceil(width)]
    found = [None if part is None else list(part.shape) for part in given]
    expected = [shape if i < wanted else None for i in range(len(given))]
    if found != expected:
        raise ValueError(f"the format needs {name} of {expected}, not {found}")
    return [part for part in given if part is not None]


def _write_floats(weight: QuantizedWeight, start: int, floats: list[Tensor]) -> list[Tensor]:
    """Writes the scales and offsets of some rows, and returns them as they are stored."""
    column_scales = weight.column_scales[start : start + len(floats[0]), None]
    if weight.scales is None:
        return [column_scales.copy_(floats[0])]
    floats = [part.float() for part in floats]
    largest = torch.stack([part.abs().amax(1, keepdim=True) for part in floats]).amax(0)
    # A power of two changes no scale's bits. This one brings the largest to between 2 ** 14 and 2 ** 15.
    powers = ((largest.view(torch.int32) >> 23) - 14).clamp_(min=1).mul_(1 << 23).view(torch.float32)
    column_scales.copy_(powers.where(largest.isfinite(), torch.nan))
    halves = [(part / powers).half() for part in floats]
    _write_panels(weight.scales, start, halves)
    return [part * column_scales for part in halves]


def _write_panels(panels: Tensor, start: int, parts: list[Tensor]) -> None:
    """From an `[n, groups]` for each part to `[N / PANEL, groups, parts, PANEL]`, padded with zeros."""
    for i, part in enumerate(parts):
        padding = 0, panels.shape[1] - part.shape[1], 0, -len(part) % PANEL
        some = (F.pad(part, padding) if any(padding) else part).unflatten(0, (-1, PANEL)).transpose(1, 2)
        panels[start // PANEL : start // PANEL + len(some), :, i] = some
