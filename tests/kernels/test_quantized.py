"""Quantised weights and their product, on each path, against the reference and against plain floats."""

import random

import pytest
import torch
import torch.nn.functional as F

from specdec_kernels import arena
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.packing import allocate, pack_rows, quantize, quantize_rows
from specdec_kernels.ops.quantized import QuantizedLinear, checksum, dequantize, quantized_linear
from specdec_kernels.quantized_weights import Format
from tests.kernels.cpu_paths import threads
from tests.kernels.quantized_cases import FORMATS, Q4_K, Q6_K, errors, path, random_size, random_weight, seed

__all__ = ["path", "seed"]  # fixtures


def values_of(weight, backend="cpu"):
    return dequantize(weight, torch.arange(weight.columns), backend)


def random_inputs(rows, depth):
    """About every other row has an outlier or two."""
    x = torch.randn(rows, depth)
    return x.where(torch.rand(rows, depth) > 1 / depth, 20 * x.sign()) / 2


def assert_same_weights(found, expected):
    torch.testing.assert_close(found[:6], expected[:6], atol=0, rtol=0)


def test_a_weight_holds_its_checkpoints_values_exactly():
    generator = random.Random(0)
    for case, format in enumerate(3 * FORMATS):
        size, weights = random_size(generator), []
        for backend in ("cpu", "reference"):
            torch.manual_seed(case)
            weight, matrix = random_weight(*size, format, extras=case % 3 == 0, backend=backend)
            rows = torch.randint(size[0], (2, 9)).t()
            assert torch.equal(dequantize(weight, rows, backend), matrix[rows]), (format, size)
            weights.append(weight)
        assert_same_weights(*weights)


@pytest.mark.parametrize("size", [1e-25, 1.0, 1e25])
def test_scales_need_not_be_in_fp16s_range(size):
    weight, codes = allocate(3, 64, Format(4, 32)), torch.randint(16, (3, 64), dtype=torch.uint8)
    scales = (size * torch.tensor([[1, 3e-7], [0, 0], [-5, 7]])).bfloat16()
    pack_rows(weight, 0, codes, scales)
    assert torch.equal(values_of(weight), (codes - 8.0) * scales.repeat_interleave(32, 1))


@pytest.mark.parametrize(("format", "bits"), [(Q4_K, 4.625), (Q6_K, 6.5625), (Format(8, 32), 8.5)])
def test_a_weight_takes_about_as_much_as_in_its_file(format, bits):
    assert 8 * allocate(32, 2048, format).nbytes == 32 * (2048 * bits + 32)


def test_products_match_the_reference(path):
    generator = random.Random(1)
    for case, format in enumerate(3 * FORMATS):
        (columns, depth), dtype = random_size(generator), generator.choice(DTYPES)
        weight, matrix = random_weight(columns, depth, format, extras=case % 3 == 0)
        x = random_inputs(generator.choice((0, 1, 2, 3, 4, 5, 7, 10, 65, 200)), depth).to(dtype)
        found = quantized_linear(x, weight, "cpu")
        expected = quantized_linear(x, weight, "reference")
        torch.testing.assert_close(found, expected, atol=2e-5, rtol=torch.finfo(dtype).eps)
        torch.testing.assert_close(
            found.float(), F.linear(x.float(), matrix, weight.bias), atol=0.1, rtol=0.01
        )


def test_the_largest_codes_do_not_saturate(path):
    signs = torch.tensor([[1.0], [-1.0]])
    for format in FORMATS:
        weight = random_weight(2, 512, format)[0]
        weight.codes[..., 0, :], weight.codes[..., 1, :] = 255, 0
        found = quantized_linear(signs.expand(2, 512), weight)
        torch.testing.assert_close(found, signs * values_of(weight).sum(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_an_outlier_costs_its_group_little_precision(path, backend):
    matrix, x = torch.randn(64, 1000), torch.randn(8, 1000)
    assert errors(quantized_linear(x, quantize(matrix), backend), F.linear(x, matrix)).max() < 0.01
    x[:, 5], x[3, 999], matrix[:, [5, 999]] = 200, -200, 0
    assert errors(quantized_linear(x, quantize(matrix), backend), F.linear(x, matrix)).max() < 0.01


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_row_that_is_not_finite_gives_nan_and_stays_alone(path, backend):
    generator = random.Random(2)
    for format in FORMATS:
        weight, x = random_weight(20, 70, format)[0], torch.randn(6, 70)
        x[1] = 0
        clean = quantized_linear(x, weight, backend)
        for row, value in ((2, torch.nan), (3, torch.inf), (4, -torch.inf)):
            x[row, generator.randrange(70)] = value
        found = quantized_linear(x, weight, backend)
        assert found[2:5].isnan().all() and not found[1].any()
        assert torch.equal(found[[0, 5]], clean[[0, 5]])


def test_a_row_depends_on_neither_the_other_rows_nor_the_threads(path):
    generator, x = random.Random(3), random_inputs(110, 600)
    for format in FORMATS:
        weight = random_weight(100, 600, format)[0]
        with threads(1):
            whole = quantized_linear(x, weight)
        for count in (1, 2, 3, generator.randrange(4, 20)):
            rows = generator.sample(range(len(x)), count)
            with threads(3 if count == 3 else 1):
                assert torch.equal(quantized_linear(x[rows], weight), whole[rows]), (format, count)


def test_threads_share_out_a_large_weight_without_a_gap():
    weight, x = quantize(torch.randn(2100, 2048), 4), random_inputs(2, 2048)
    with threads(1):
        expected = quantized_linear(x, weight)
    for count in (2, 3, 7):
        with threads(count):
            assert torch.equal(quantized_linear(x, weight), expected)


def test_rounding_matches_the_reference(path):
    generator = random.Random(4)
    for format in 3 * [Format(4, 32), Format(8, 0), Format(8, 32), Format(5, 64)]:
        columns, depth = random_size(generator)
        matrix = (torch.randn(columns, depth) * torch.randn(depth).exp()).to(generator.choice(DTYPES))
        found, expected = allocate(columns, depth, format), allocate(columns, depth, format)
        for start in range(0, columns, 16):
            quantize_rows(found, start, matrix[start : start + 16], "cpu")
        quantize_rows(expected, 0, matrix, "reference")
        assert_same_weights(found, expected)
        step = matrix.float().abs().amax(1, keepdim=True) / 2 ** (format.bits - 1)
        assert ((values_of(found) - matrix).abs() <= 1.1 * step).all()


def test_four_bits_keep_zero_and_each_groups_largest_value():
    matrix = torch.randn(2100, 2048).bfloat16()  # more than one slice
    matrix[:, 7] = 0
    found = values_of(quantize(matrix, 4))
    assert errors(found.flatten(), matrix.flatten()) < 0.09 and not found[:, 7].any()
    assert torch.equal(found.view(-1, 32).abs().amax(1), matrix.view(-1, 32).abs().amax(1).float())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_keeps_zeros_constants_and_what_is_not_finite(bits, backend):
    matrix = torch.randn(6, 96)
    matrix[0], matrix[1], matrix[2, 40], matrix[3, 95] = 0, -3, torch.nan, torch.inf
    found = quantized_linear(torch.ones(96), quantize(matrix, bits, backend=backend), backend)
    assert found[0] == 0 and found[1] == pytest.approx(-288, rel=1e-3)
    assert found[2:4].isnan().all() and found[4:].isfinite().all()


def test_a_row_that_was_never_filled_is_nan():
    weight = allocate(20, 32, Format(4, 32))
    quantize_rows(weight, 0, torch.randn(16, 32))
    assert quantized_linear(torch.ones(32), weight).isnan().tolist() == [False] * 16 + [True] * 4


def test_weights_in_an_arena_stay_apart_and_outlive_it(monkeypatch):
    monkeypatch.setattr(arena, "_CHUNK_BYTES", 4096)
    memory, matrices = arena.Arena(), [torch.randn(rows, 70) for rows in (3, 17, 200, 5, 30, 1)]
    weights = [quantize(matrix, 4, arena=memory) for matrix in matrices]
    del memory
    for weight, matrix in zip(weights, matrices, strict=True):
        assert_same_weights(weight, quantize(matrix, 4))
        assert weight.codes.data_ptr() % 64 == 0


def test_strided_input_and_a_private_bias():
    matrix, bias, x = torch.randn(70, 40).t(), torch.randn(40), torch.randn(70, 3).t()
    weight, expected = quantize(matrix, bias=bias), F.linear(x, matrix, bias)
    bias.zero_()
    assert errors(quantized_linear(x, weight), expected).max() < 0.02
    assert torch.equal(QuantizedLinear(weight)(x), quantized_linear(x, weight))


def test_the_ops_are_registered_correctly_and_compile():
    weight, ops = random_weight(40, 70, Q4_K, extras=True)[0], torch.ops.specdec_kernels
    rows, layer = torch.tensor([[3, 39]]), QuantizedLinear(weight)
    for op, first in ((ops.quantized_linear, torch.randn(2, 3, 70)), (ops.dequantize, rows)):
        arguments = first, *weight[:-1], *weight.format, "auto"
        torch.library.opcheck(op, arguments, test_utils=("test_schema", "test_faketensor"))

    def tied(rows):
        return layer(dequantize(weight, rows))

    assert torch.equal(torch.compile(tied, fullgraph=True, backend="eager")(rows), tied(rows))


def test_bad_weights_and_products_are_refused():
    weight, x = quantize(torch.randn(40, 70)), torch.randn(2, 70)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for error, message, call in [
        (ValueError, "freed", lambda: quantize(freed)),
        (ValueError, "freed", lambda: checksum(freed)),
        (ValueError, "not be empty", lambda: quantize(torch.randn(0, 4))),
        (ValueError, "not 3", lambda: quantize(x, 3)),
        (TypeError, "not torch.float64", lambda: quantize(x.double())),
        (ValueError, "the bias", lambda: quantize(x, bias=torch.randn(3))),
        (ValueError, "cannot be rounded", lambda: quantize_rows(allocate(2, 70, Q6_K), 0, x)),
        (ValueError, "a group must", lambda: allocate(2, 70, Format(4, 16))),
        (ValueError, "multipliers need", lambda: allocate(2, 70, Q4_K._replace(group=64))),
        (ValueError, "the order", lambda: allocate(2, 3, Q4_K, order=torch.tensor([0, 1, 3]))),
        (ValueError, "the order", lambda: allocate(2, 3, Q4_K, order=torch.tensor([0, 1, 1]))),
        (ValueError, "x must be", lambda: QuantizedLinear(weight)(x[:, 1:])),
        (TypeError, "x must be", lambda: QuantizedLinear(weight)(x.double())),
        (ValueError, "the codes", lambda: quantized_linear(x, weight._replace(codes=weight.codes[:1]))),
        (ValueError, "needs", lambda: QuantizedLinear(weight._replace(format=Format(8, 0)))),
        (ValueError, "no quantized kernel", lambda: quantized_linear(x, weight, "cuda")),
        (ValueError, "lacks", lambda: dequantize(weight, torch.tensor([40]))),
        (ValueError, "lacks", lambda: dequantize(weight, torch.tensor([-1]), "reference")),
        (TypeError, "int64", lambda: dequantize(weight, torch.tensor([0.0]))),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_a_bad_slice_is_refused_before_any_write():
    weight, matrix = random_weight(40, 70, Format(4, 32))
    codes, scales = torch.zeros(16, 70, dtype=torch.uint8), torch.ones(16, 3)
    for bad in [
        *({"start": start} for start in (-16, 8, 32)),
        *({"codes": other} for other in (codes + 16, codes.int(), codes[:, 1:])),
        *({"scales": other} for other in (scales[:, 1:], scales.int())),
        {"codes": codes[:8], "scales": scales[:8]},
        {"offsets": scales},
        {"scale_multipliers": scales.to(torch.int8)},
    ]:
        with pytest.raises((TypeError, ValueError)):
            pack_rows(weight, **{"start": 0, "codes": codes, "scales": scales} | bad)
    assert torch.equal(values_of(weight), matrix)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_checksum_sees_every_kind_of_change(backend):
    generator, matrix = random.Random(0), torch.randn(301, 459, dtype=torch.bfloat16)
    values, sums = matrix.view(-1), [checksum(matrix, backend)]
    with threads(3):
        assert checksum(matrix.clone(), backend) == checksum(matrix.t(), backend) == sums[0]
    for place in [0, len(values) - 1, *generator.sample(range(len(values)), 30)]:
        values.view(torch.int16)[place] ^= 1 << generator.randrange(16)
        sums.append(checksum(matrix, backend))
    values[[3, 35]] *= -1  # the top bits of two words of one chain
    changed = [matrix, -matrix, matrix.flip(0), values.roll(1 << 16), matrix[:, ::2], values[:0]]
    sums += [checksum(tensor, backend) for tensor in changed]
    assert len(set(sums)) == len(sums)
