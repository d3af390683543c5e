"""The linear suite on each backend and CPU path, and what only the C++ kernel promises."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from specdec_kernels import linear
from specdec_kernels.cpu import linear as cpu_linear
from specdec_kernels.cpu.paths import PATHS
from tests.kernels.cpu_paths import path, threads  # noqa: F401
from tests.kernels.linear_suite import CHECKS, lay_out, oracle
from tests.kernels.numerics import DTYPES, HALVES, assert_same_bits, normal, rms_error

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
each_path = pytest.mark.usefixtures("path")


@each_check
def test_reference(check):
    check("reference", "cpu")


@each_path
@each_check
def test_cpu(check):
    check("cpu", "cpu", large=True)


@pytest.mark.gpu
@each_check
def test_triton(check):
    check("triton", "cuda", large=True)


@each_path
def test_bits_do_not_depend_on_the_thread_count():
    draw = normal(0)
    for dtype, transposed, rows in itertools.product(DTYPES, (False, True), (3, 110)):
        x, weight = draw(dtype, rows, 610), lay_out(draw(dtype, 415, 610), "cpu", transposed)
        x[:, 3], x[:, -2], weight[:, 3], weight[:, -2] = 3e4, -3e4, 9, 9
        with threads(1):
            expected = linear(x, weight, None, "cpu")
        for count in (2, 5):
            with threads(count):
                assert_same_bits(linear(x, weight, None, "cpu"), expected)


@each_path
@pytest.mark.parametrize(("depth", "stride"), [(5, 32), (40, 64), (576, 576), (2051, 2080), (4096, 4128)])
def test_bits_do_not_depend_on_the_weights_address(depth, stride):
    draw = normal(3)
    x, weight = draw(torch.bfloat16, 30, depth), draw(torch.bfloat16, 13, depth)
    x[:, 1], x[:, -2], weight[:, 1], weight[:, -2] = 3e4, -3e4, 9, 9
    expected = linear(x, weight, None, "cpu")
    for offset in range(33):
        moved = weight.new_full((14 * stride,), torch.nan).as_strided(weight.shape, (stride, 1), offset)
        moved.copy_(weight)
        for rows in (1, 7, 14, 30):
            assert_same_bits(linear(x[:rows], moved, None, "cpu"), expected[:rows])


@each_path
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_rows_get_the_bits_of_few(dtype):
    """They take another kernel. Huge terms that cancel make any other order of summation show."""
    draw = normal(4)
    for rows, columns, depth in ((197, 70, 4133), (800, 300, 37), (192, 1, 2), (245, 65, 1024)):
        x, bias = draw(dtype, rows, depth), draw(dtype, columns)
        weight = lay_out(draw(dtype, columns, depth), "cpu", gap=3)
        x[:, 0], x[:, -1], weight[:, 0], weight[:, -1] = 3e4, -3e4, 9, 9
        x[50, 1] = torch.inf
        expected = torch.cat([linear(some, weight, bias, "cpu") for some in x.split(40)])
        for count in (1, 5):
            with threads(count):
                assert_same_bits(linear(x, weight, bias, "cpu"), expected)


@each_path
def test_every_size_of_tail():
    draw = normal(1)
    for size, dtype, transposed in itertools.product(range(1, 67), DTYPES, (False, True)):
        x, weight = draw(dtype, size % 14 + 1, size).round(), draw(dtype, 67 - size, size).round()
        out = linear(x, lay_out(weight, "cpu", transposed, gap=1), None, "cpu")
        assert torch.equal(out, oracle(x, weight)[0].to(dtype))


@each_path
@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_value_is_converted_as_torch_does(dtype):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)[:, None]
    if dtype == torch.bfloat16:  # AVX-512 BF16 flushes fp32's subnormal range to zero
        values = values[~(values.abs() < 2**-120)][:, None]
    x = torch.tensor([[1], [0.5], [0.3], [1.5], [1 + torch.finfo(dtype).eps]], dtype=dtype)
    expected = (x.float() * values.float().T).to(dtype)
    torch.testing.assert_close(linear(x, values, None, "cpu"), expected, rtol=0, atol=0, equal_nan=True)


@each_path
def test_fp32_error_is_no_larger_than_stock():
    draw = normal(2)
    x, weight = draw(torch.float32, 64, 2048), draw(torch.float32, 128, 2048)
    exact, _ = oracle(x, weight)
    assert rms_error(linear(x, weight, None, "cpu"), exact) <= rms_error(F.linear(x, weight), exact)


def test_a_path_beyond_the_processors_is_refused():
    with pytest.raises(ValueError, match="lacks the instructions"):
        cpu_linear.linear(torch.ones(1, 1), torch.ones(1, 1), None, path=len(PATHS))


@pytest.mark.parametrize(
    ("best", "amx", "amd", "dtype", "transposed", "most"),
    [
        ("portable", False, False, torch.bfloat16, False, 0),
        ("avx2", False, True, torch.float64, False, 0),
        ("avx512_bf16", True, False, torch.bfloat16, False, 4),
        ("avx512_bf16", False, True, torch.bfloat16, False, 96),
        ("avx512_bf16", False, True, torch.bfloat16, True, 32),
        ("avx2", False, False, torch.float16, True, 512),
        ("avx512", False, False, torch.float32, False, 32),
        ("avx512", False, True, torch.float32, False, 512),
    ],
)
def test_is_faster_leaves_to_pytorch_what_it_does_better(
    monkeypatch, best, amx, amd, dtype, transposed, most
):
    monkeypatch.setattr(cpu_linear, "BEST_PATH", PATHS.index(best))
    monkeypatch.setattr(cpu_linear, "native", SimpleNamespace(has_amx=lambda _: amx, is_amd=lambda: amd))
    monkeypatch.setattr(cpu_linear, "_most_rows", cpu_linear._most_rows.__wrapped__)
    weight = lay_out(torch.ones(4, 4, dtype=dtype), "cpu", transposed)
    assert sum(cpu_linear.is_faster(rows, weight) for rows in range(1, 513)) == most
    assert not cpu_linear.is_faster(1, weight[::2, ::2])
