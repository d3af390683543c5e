"""The attention suite on each backend and CPU path, and what only the C++ kernel promises."""

import pytest
import torch

from specdec_kernels import RaggedBatch, ragged_attention
from tests.kernels import attention_suite
from tests.kernels.attention_suite import CHECKS, PAGE, Rows
from tests.kernels.cpu_paths import path, threads  # noqa: F401
from tests.kernels.numerics import DTYPES, assert_same_bits

each_path = pytest.mark.usefixtures("path")


def each(checks):
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


# The reference leaves its order of summation to PyTorch, and so does not promise invariance.
@each(
    [check for check in CHECKS if check is not attention_suite.check_tokens_do_not_depend_on_batch_or_chunks]
)
def test_reference(check):
    check("reference", "cpu")


@each_path
@each([check for check in CHECKS if check is not attention_suite.check_registration])
def test_cpu(check):
    check("cpu", "cpu", large=True)


def test_the_cpu_kernel_is_registered():
    attention_suite.check_registration("cpu", "cpu")


@pytest.mark.gpu
@each(CHECKS)
def test_triton(check):
    check("triton", "cuda", large=True)


@each_path
@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_do_not_depend_on_the_thread_count(dtype):
    rows, spans = Rows([250, 300], dtype), {0: (10, 250), 1: (297, 300)}
    with threads(1):
        expected = rows.run("cpu", "cpu", spans)
    for count in (2, 5):
        with threads(count):
            for row, out in rows.run("cpu", "cpu", spans).items():
                assert_same_bits(out, expected[row])


@each_path
@pytest.mark.parametrize("poisoned", ["key", "value"])
def test_nan_reaches_exactly_the_tokens_that_see_it(poisoned):
    rows, spans = Rows([100], torch.bfloat16, window=20), {0: (0, 100)}
    expected = rows.run("cpu", "cpu", spans)[0]
    getattr(rows, poisoned)[0][52] = expected[52:72] = torch.nan
    torch.testing.assert_close(rows.run("cpu", "cpu", spans)[0], expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "entry",
    [[-1, 1, 0, 0], [2, 2, 0, 0], [0, -1, 0, 0], [0, 1, -1, 0], [0, 1, PAGE, 0], [0, 1, 0, 2], [0, 1, 0, -1]],
)
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_table_that_points_outside_the_tensors_is_refused_before_any_write(entry, backend):
    tokens, keys, values = torch.ones(3, 1, 8), torch.zeros(2, 1, PAGE, 8), torch.zeros(2, 1, PAGE, 8)
    batch = RaggedBatch(torch.tensor([entry], dtype=torch.int32), 1, 1, 1)
    with pytest.raises(ValueError, match="row 0 of the batch"):
        ragged_attention(tokens, tokens, tokens, keys, values, batch, backend)
    assert not keys.any() and not values.any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0], [1, 1], [[0]]), "one entry per row"),
        (([0, 0], [1, 1], [[0], [0]]), "distinct"),
        (([PAGE, PAGE - 1], [1, 1], [[0, 1], [0]]), "distinct"),
        (([0], [1], [[-1]]), "not negative"),
        (([PAGE], [1], [[0]]), "do not fit"),
        (([0], [-1], [[0]]), "do not fit"),
    ],
)
def test_plan_refuses(arguments, message):
    with pytest.raises(ValueError, match=message):
        RaggedBatch.plan(*arguments)


@pytest.mark.parametrize("arguments", [([0], [1], [[0.5]]), ([0.5], [1], [[0]]), ([0], [1.0], [[0]])])
def test_plan_refuses_floats(arguments):
    with pytest.raises(TypeError, match="integer"):
        RaggedBatch.plan(*arguments)
