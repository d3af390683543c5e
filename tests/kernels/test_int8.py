"""Products with int8 weights and the stack made of them, on each path, against the reference."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from specdec_kernels import RaggedBatch
from specdec_kernels.cpu import int8 as native
from specdec_kernels.int8_weights import Layer, Norm
from specdec_kernels.ops.int8 import checksum, int8_linear, quantize
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.stack import Stack
from tests.kernels.cpu_paths import threads

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=range(len(native.PATHS)), ids=native.PATHS)
def path(request, monkeypatch):
    if request.param > native.path:
        pytest.skip("the processor lacks these instructions")
    monkeypatch.setattr(native, "path", request.param)


def errors(found, expected):
    """Relative, of each row."""
    return (found.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)


@every_dtype
def test_products_match_the_reference(path, dtype):
    sizes = itertools.product((1, 33, 96), (1, 31, 64, 203))
    for (columns, depth), rows in zip(sizes, itertools.cycle((1, 2, 3, 5, 6, 7, 13, 100, 0, 4, 193))):
        matrix, x = torch.randn(columns, depth).to(dtype), torch.randn(rows, depth).to(dtype)
        bias = torch.randn(columns).to(dtype) if rows % 2 else None
        weight, expected = (quantize(matrix, bias, backend) for backend in ("cpu", "reference"))
        assert torch.equal(weight.codes, expected.codes) and torch.equal(weight.scales, expected.scales)
        torch.testing.assert_close(
            int8_linear(x, weight, "cpu"),
            int8_linear(x, weight, "reference"),
            atol=1e-4,
            rtol=torch.finfo(dtype).eps,
        )


def test_the_largest_codes_do_not_saturate(path):
    signs = torch.tensor([[1.0], [-1.0]]).expand(2, 4096)
    assert int8_linear(signs, quantize(signs)).round().tolist() == [[4096, -4096], [-4096, 4096]]


def test_an_outlier_costs_only_its_own_group_its_precision(path):
    matrix, x = torch.randn(64, 1024), torch.randn(8, 1024)
    assert errors(int8_linear(x, quantize(matrix)), F.linear(x, matrix)).max() < 0.015
    x[:, 5], matrix[:, :32] = 1e4, 0
    assert errors(int8_linear(x, quantize(matrix)), F.linear(x, matrix)).max() < 0.015


def test_zeros_give_zeros_and_a_bad_row_stays_alone(path):
    matrix, x = torch.randn(40, 70), torch.randn(5, 70)
    matrix[3], x[1] = 0, 0
    clean = int8_linear(x, weight := quantize(matrix))
    assert not clean[1].any() and not clean[:, 3].any()
    x[2, 9], x[3, 40] = torch.nan, torch.inf
    assert torch.equal(int8_linear(x, weight)[[0, 1, 4]], clean[[0, 1, 4]])


def test_a_row_depends_on_neither_the_other_rows_nor_the_threads(path):
    weight, x = quantize(torch.randn(1100, 520)), torch.randn(2, 50, 520)
    with threads(1):
        alone = int8_linear(x[1, 7], weight)
    with threads(3):
        assert torch.equal(int8_linear(x, weight)[1, 7], alone)


def test_strided_input_and_a_private_bias():
    matrix, bias, x = torch.randn(70, 40).t(), torch.randn(40), torch.randn(70, 3).t()
    weight, expected = quantize(matrix, bias), F.linear(x, matrix, bias)
    bias.zero_()
    assert errors(int8_linear(x, weight), expected).max() < 0.02


def test_the_op_is_registered_correctly():
    weight = quantize(torch.randn(40, 70), torch.randn(40))
    checks = ("test_schema", "test_faketensor")
    op = torch.ops.specdec_kernels.int8_linear
    torch.library.opcheck(op, (torch.randn(2, 3, 70), *weight, "auto"), test_utils=checks)


def test_bad_products_are_refused():
    weight, x = quantize(torch.randn(40, 70)), torch.randn(2, 70)
    freed = x.clone()
    freed.untyped_storage().resize_(0)
    for error, message, call in [
        (ValueError, "freed", lambda: quantize(freed)),
        (ValueError, "freed", lambda: checksum(freed)),
        (ValueError, "not empty", lambda: quantize(torch.randn(0, 4))),
        (TypeError, "fp32, fp16 or bf16", lambda: quantize(x.double())),
        (ValueError, "the bias", lambda: quantize(x, torch.randn(3))),
        (ValueError, "x must be", lambda: int8_linear(x[:, 1:], weight)),
        (TypeError, "x must be", lambda: int8_linear(x.double(), weight)),
        (ValueError, "the codes", lambda: int8_linear(x, weight._replace(codes=weight.codes[:1]))),
        (ValueError, "no int8 kernel", lambda: int8_linear(x, weight, "cuda")),
    ]:
        with pytest.raises(error, match=message):
            call()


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


WIDTH, INNER, VOCAB = 52, 70, 45


def random_weight(columns, depth):
    return quantize(torch.randn(columns, depth) * depth**-0.5, torch.randn(columns) / 4)


def random_norm(size):
    return Norm(torch.rand(size) + 0.5, 0.1)


def random_parts():
    """Layers of two shapes, the second with merged weights and a window."""
    layers = []
    for query_heads, heads, dim, merged in ((6, 2, 20, False), (3, 3, 36, True)):
        attention, mlp = [query_heads * dim, heads * dim, heads * dim], [INNER, INNER]
        if merged:
            attention, mlp = [sum(attention)], [sum(mlp)]
        head_norms = [None, None] if merged else [random_norm(dim), random_norm(dim)]
        layers.append(
            Layer(
                *(random_norm(WIDTH), *head_norms, random_norm(WIDTH)),
                *([random_weight(n, WIDTH) for n in attention], random_weight(WIDTH, query_heads * dim)),
                *([random_weight(n, WIDTH) for n in mlp], random_weight(WIDTH, INNER)),
                *(query_heads, heads, dim, 5 * merged, 0.4),
            )
        )
    return layers, random_norm(WIDTH), random_weight(VOCAB, WIDTH)


def poisoned_pages(layers, dtype=torch.float32):
    return [torch.full((5, one.heads, 64, one.dim), torch.nan, dtype=dtype) for one in layers for _ in "kv"]


def random_inputs(tokens, dtype=torch.float32):
    angles = 6 * torch.rand(tokens, 9)
    return torch.randn(tokens, WIDTH).to(dtype), torch.stack([angles.cos(), angles.sin()], 1)


@every_dtype
def test_a_stack_matches_the_reference_over_several_forwards(path, dtype):
    parts, found = random_parts(), []
    stacks = [(Stack(*parts, backend), poisoned_pages(parts[0], dtype)) for backend in ("cpu", "reference")]
    for cached, new in (([0, 0, 0], [63, 3, 50]), ([63, 3, 50], [2, 0, 1]), ([65, 2, 51], [1, 1, 1])):
        batch = RaggedBatch.plan(cached, new, [[4, 0], [2], [1]])
        inputs, picks = random_inputs(sum(new), dtype), torch.randint(sum(new), (20,))
        with threads(2):
            found.append(errors(*(stack(*inputs, pages, batch, picks) for stack, pages in stacks)))
    # A last bit that differs can tip an input over to the next code.
    assert torch.cat(found).max() < 0.03
    assert found[0].min() < 1e-5
    for pages, expected in zip(stacks[0][1], stacks[1][1], strict=True):
        torch.testing.assert_close(pages, expected, atol=0.08, rtol=0.02, equal_nan=True)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_bad_forward_is_refused_before_any_write(backend):
    parts = random_parts()
    stack, pages = Stack(*parts, backend), poisoned_pages(parts[0])
    embeddings, rotations = random_inputs(3)
    good = {"embeddings": embeddings, "rotations": rotations, "pages": pages, "picks": torch.tensor([2])}
    good["batch"] = RaggedBatch.plan([0], [3], [[0]])
    for bad in [
        {"picks": torch.tensor([3])},
        {"picks": torch.tensor([-1])},
        {"picks": torch.tensor([0], dtype=torch.int32)},
        {"embeddings": embeddings[:, 1:]},
        {"embeddings": embeddings.half()},
        {"rotations": rotations[1:]},
        {"rotations": torch.ones(3, 2, 11)},
        {"pages": pages[:3]},
        {"pages": [*pages[:3], pages[3][:4]]},
        {"batch": RaggedBatch.plan([0], [4], [[0]])},
        {"batch": RaggedBatch.plan([0], [3], [[5]])},
    ]:
        with pytest.raises(ValueError):
            stack(**good | bad)
    assert all(tensor.isnan().all() for tensor in pages)
    assert stack(**good).isfinite().all()
    assert stack(**good | {"picks": good["picks"][:0]}).shape == (0, VOCAB)


def test_layers_that_do_not_fit_together_are_refused():
    (layer, _), norm, head = random_parts()
    for bad in [
        {"heads": 4},
        {"dim": 10, "query_norm": None, "key_norm": None},
        {"key_norm": norm},
        {"mlp_norm": Norm(norm.weight.half(), 0.1)},
        {"gate_up": layer.gate_up[:1]},
        {"output": layer.down},
    ]:
        with pytest.raises(ValueError):
            Stack([layer._replace(**bad)], norm, head)
