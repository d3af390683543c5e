"""Random quantised weights of every format, and a way to run them on each path."""

import random

import pytest
import torch
from torch import Tensor

from specdec_kernels.cpu import quantized as native
from specdec_kernels.ops.packing import allocate, pack_rows
from specdec_kernels.quantized_weights import Format, QuantizedWeight

Q4_K, Q6_K = Format(4, 32, offsets=True, multipliers=True), Format(6, 16, multipliers=True)
FORMATS = [
    *(Q4_K, Q4_K._replace(bits=5), Q6_K, Format(8, 32, multipliers=True)),
    *(Format(bits, 32) for bits in (4, 5, 6, 8)),
    *(Format(4, 128), Format(4, 64, offsets=True), Format(6, 96, offsets=True), Format(8, 32, offsets=True)),
    *(Format(bits, 0, offsets) for bits in (4, 8) for offsets in (False, True)),
]


@pytest.fixture(params=range(len(native.PATHS)), ids=native.PATHS)
def path(request, monkeypatch):
    if request.param > native.path:
        pytest.skip("the processor lacks these instructions")
    monkeypatch.setattr(native, "path", request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_weight(
    columns: int, depth: int, format: Format, *, extras: bool = False, backend: str = "cpu"
) -> tuple[QuantizedWeight, Tensor]:
    """A weight that is packed in slices, and the matrix of its values. `extras` adds a bias and an order."""
    bits, group, inputs = format.bits, format.group or depth, torch.arange(depth)
    span = 256 if format.multipliers else group
    codes = torch.randint(1 << bits, (columns, depth), dtype=torch.uint8)
    step = 2 * depth**-0.5 / (1 << bits) / (64 if format.multipliers else 1)
    scales, offsets = (step * (torch.rand(2, columns, -(-depth // span)) + 0.5)).half()
    offsets *= -(1 << bits - 1)
    multipliers = torch.randint(-128, 128, (2, columns, -(-depth // group)), dtype=torch.int8)
    factors = torch.stack([scales, offsets]).float()[..., inputs // span]
    if format.multipliers:
        factors *= multipliers[..., inputs // group]
    values = codes * factors[0] + factors[1] if format.offsets else (codes - 2.0 ** (bits - 1)) * factors[0]

    bias, order = (torch.randn(columns) / 4, torch.randperm(depth)) if extras else (None, None)
    weight = allocate(columns, depth, format, bias=bias, order=order)
    for start in reversed(range(0, columns, 32)):
        rows = slice(start, start + 32)
        pack_rows(
            *(weight, start, codes[rows], scales[rows], offsets[rows] if format.offsets else None),
            scale_multipliers=multipliers[0, rows] if format.multipliers else None,
            offset_multipliers=multipliers[1, rows] if format.multipliers and format.offsets else None,
            backend=backend,
        )
    return weight, values if order is None else values[:, order.argsort()]


def random_size(generator: random.Random) -> tuple[int, int]:
    """N and K, on both sides of the edges of a panel, a tile, a group and a block."""
    return generator.choice((1, 15, 16, 33, 48, 81)), generator.choice((1, 17, 32, 45, 256, 300, 544))


def errors(found: Tensor, expected: Tensor) -> Tensor:
    """Relative, of each row."""
    return (found.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
