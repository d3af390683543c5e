"""Accuracy against float64 and bit invariance of the linear op, for any backend.

Each of CHECKS is called as `check(backend, device)`. The defaults are small enough for an interpreter;
`large=True` adds sizes that cross every block boundary.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F

from specdec_kernels import linear
from tests.kernels.numerics import DTYPES, HALVES, assert_same_bits, assert_within, normal, rms_error


def lay_out(weight, device, transposed=False, gap=0):
    """The same values with either dimension contiguous, and with `gap` NaNs around each line of memory."""
    lines = F.pad(weight.T if transposed else weight, (gap, gap), value=torch.nan).contiguous().to(device)
    lines = lines[:, gap : lines.shape[1] - gap]
    return lines.T if transposed else lines


def oracle(x, weight, bias=None):
    """The float64 result, and a bound on the error of summing in fp32."""
    x, weight = x.cpu().double(), weight.cpu().double()
    bias = torch.zeros(()) if bias is None else bias.cpu().double()
    # Partial sums of random terms stay far below the sum of their sizes, which leaves room for any order.
    return x @ weight.T + bias, (x.abs() @ weight.abs().T + bias.abs()) * 2**-20


def check_matches_float64(backend, device, large=False):
    draw, shapes = normal(0), [(1, 1, 1), (3, 7, 33), (18, 70, 160)]
    if large:
        shapes += [(2, 800, 576), (7, 13, 2048), (101, 67, 2100), (5, 390, 4133), (790, 20, 47)]
    for (rows, columns, depth), dtype, transposed in itertools.product(shapes, DTYPES, (False, True)):
        x, weight = draw(dtype, rows, depth).to(device), draw(dtype, columns, depth)
        bias = draw(dtype, columns).to(device) if rows % 2 else None
        out = linear(x, lay_out(weight, device, transposed), bias, backend)
        assert (out.dtype, out.device) == (dtype, x.device)
        assert_within(out, *oracle(x, weight, bias))


def check_rounds_once_to_nearest_even(backend, device, large=False):
    """Sums of small integers are exact in fp32, in any order, and many are ties in the half types."""
    draw = normal(1)
    for dtype, transposed in itertools.product(DTYPES, (False, True)):
        shapes = (9, 70), (300 if large else 40, 70), (300 if large else 40,)
        x, weight, bias = ((draw(dtype, *shape) * 20).round() for shape in shapes)
        out = linear(x.to(device), lay_out(weight, device, transposed), bias.to(device), backend)
        assert torch.equal(out.cpu(), oracle(x, weight, bias)[0].to(dtype))


def check_error_is_no_larger_than_stock(backend, device, large=False):
    draw, depth = normal(2), 4096 if large else 256
    for dtype in HALVES:
        x, weight = draw(dtype, 32, depth).to(device), draw(dtype, 64, depth).to(device)
        exact, _ = oracle(x, weight)
        ours, stock = linear(x, weight, None, backend), F.linear(x, weight)
        assert rms_error(ours, exact) <= 1.001 * rms_error(stock, exact)  # near ties may fall either way


def check_rows_do_not_depend_on_the_batch(backend, device, large=False):
    draw, (rows, columns, depth) = normal(3), (203, 77, 2130) if large else (70, 20, 150)
    counts = (1, 2, 3, 4, 5, 6, 7, 8, 13, 16, 33, 64, 97) if large else (1, 6)
    for dtype, transposed in itertools.product(DTYPES, (False, True)):
        x, bias = draw(dtype, rows, depth).to(device), draw(dtype, columns).to(device)
        weight = lay_out(draw(dtype, columns, depth), device, transposed)
        # Large terms that cancel make the order of summation show through the rounding to a half type.
        x[:, 3], x[:, -2], weight[:, 3], weight[:, -2] = 3e4, -3e4, 9, 9
        together = linear(x, weight, bias, backend)
        for count in counts:
            some = slice(rows - 2 * count, rows - count)
            assert_same_bits(linear(x[some], weight, bias, backend), together[some])


def check_infinities_stay_in_their_row_and_column(backend, device, large=False):
    draw, depth = normal(4), 2070 if large else 37
    for dtype, transposed in itertools.product(DTYPES, (False, True)):
        x, weight = draw(dtype, 7, depth), draw(dtype, 9, depth)
        expected = linear(x.to(device), lay_out(weight, device, transposed), None, backend).cpu()
        x[2, 0], x[5, -1], weight[4, 0] = torch.nan, torch.inf, -torch.inf
        exact, _ = oracle(x, weight)
        expected = torch.where(exact.isfinite(), expected, exact.to(dtype))
        out = linear(x.to(device), lay_out(weight, device, transposed), None, backend)
        torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def check_strided_arguments(backend, device, large=False):
    draw, (columns, depth) = normal(5), (401, 1061) if large else (11, 45)
    for dtype, transposed in itertools.product(DTYPES, (False, True)):
        x = draw(dtype, 3, 2, 2 * depth).to(device).transpose(0, 1)[..., ::2]
        weight = lay_out(draw(dtype, columns, depth), device, transposed, gap=3)
        bias = draw(dtype, columns, 2).to(device)[:, 1]
        assert_within(linear(x, weight, bias, backend), *oracle(x, weight, bias))
        assert_within(linear(x[0, 0], weight, None, backend), *oracle(x[0, 0], weight))


def check_empty_dimensions(backend, device, large=False):
    draw = normal(6)
    for (rows, columns, depth), transposed in itertools.product(
        [(0, 3, 4), (2, 0, 4), (2, 3, 0)], (False, True)
    ):
        x, bias = draw(torch.float16, rows, depth).to(device), draw(torch.float16, columns).to(device)
        weight = x.new_zeros(depth, columns).T if transposed else x.new_zeros(columns, depth)
        assert torch.equal(linear(x, weight, bias, backend), bias.expand(rows, columns))


def check_refusals(backend, device, large=False):
    x, weight = torch.ones(2, 4, device=device), torch.ones(3, 4, device=device)
    for error, message, arguments in [
        (ValueError, "x must be", (x[:, :3], weight, None)),
        (ValueError, "x must be", (x[0, 0], weight, None)),
        (ValueError, "x must be", (x, weight[0], None)),
        (TypeError, "fp32, fp16 or bf16", (x.half(), weight, None)),
        (TypeError, "fp32, fp16 or bf16", (x.double(), weight.double(), None)),
        (ValueError, "stride of 1", (x[:, :2], weight[:, ::2], None)),
        (ValueError, "bias must be", (x, weight, x[0])),
        (ValueError, "bias must be", (x, weight, weight[:, 0].half())),
    ]:
        with pytest.raises(error, match=message):
            linear(*arguments, backend)


def check_registration(backend, device, large=False):
    draw = normal(7)
    tensors = [draw(torch.float16, *shape).to(device) for shape in ((2, 3, 8), (5, 8), (5,))]
    torch.library.opcheck(torch.ops.specdec_kernels.linear.default, (*tensors, backend))


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
