"""The kernels that compute, in Triton's interpreter, under the address tracker."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from specdec_kernels import RaggedBatch, backends, linear, ragged_attention
from tests.kernels import attention_suite, fusions_suite, linear_suite, sampling_suite
from tests.kernels.attention_suite import PAGE, Rows
from tests.kernels.numerics import assert_same_bits, assert_within, normal
from tests.kernels.triton_host.tracker import tracking


def each_check(suite):
    """Registration with torch is the same for every backend, and is left to the quicker ones."""
    checks = [check for check in suite.CHECKS if check.__name__ != "check_registration"]
    return pytest.mark.parametrize("check", checks, ids=lambda check: check.__name__)


@each_check(attention_suite)
def test_attention(tracked, check):
    tracked(check, "triton", "cpu")


@each_check(linear_suite)
def test_linear(tracked, check):
    tracked(check, "triton", "cpu")


@each_check(sampling_suite)
def test_sampling(tracked, check):
    tracked(check, "triton", "cpu")


@each_check(fusions_suite)
def test_fusions(tracked, check):
    tracked(check, "triton", "cpu")


def run_self_check(family):
    state = torch.get_rng_state()
    assert backends.self_check("triton", family, torch.device("cpu")) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.oldest
@pytest.mark.parametrize("family", ["attention", "linear", "sampling", "fusions", "realign"])
def test_the_self_check_passes_and_draws_no_global_random_numbers(tracked, family):
    tracked(run_self_check, family)


def compare_mostly_padding():
    """Most tokens may belong to no row."""
    Rows([3], torch.float16, (6, 2, 16, 16)).compare("triton", "cpu", {0: (1, 3)}, spare=5)


def compare_wide_heads():
    """A group that spans blocks, and the tiles of the largest heads."""
    for dtype, heads in [(torch.float32, (37, 1, 16, 16)), (torch.bfloat16, (2, 1, 256, 192))]:
        Rows([PAGE + 2], dtype, heads, window=40).compare("triton", "cpu", {0: (PAGE - 2, PAGE + 2)})


def compare_loose_bounds():
    """A graph is captured with the largest counts of its bucket, and its table ends in rows of zeros."""
    draw, batch = normal(0), RaggedBatch.plan([3, 60], [2, 7], [[0], [2, 1]])
    shapes = [(20, 4, 16), (20, 2, 16), (20, 2, 16), (3, 2, PAGE, 16), (3, 2, PAGE, 16)]
    tensors = [draw(torch.float16, *shape) for shape in shapes]
    loose = replace(batch, table=torch.nn.functional.pad(batch.table, (0, 5, 0, 3)), most_new_tokens=20)
    assert_same_bits(*(ragged_attention(*tensors, plan, "triton") for plan in (loose, batch)))


def compare_far_offsets():
    """Elements past 2**31 in tensors that are mostly untouched, and so take no memory."""
    draw, dtype = normal(0), torch.float16
    key_pages, value_pages = (torch.empty(2**21 + 2, 1, PAGE, 16, dtype=dtype) for _ in range(2))
    near = [draw(dtype, 2, 1, PAGE, 16) for _ in range(2)]
    key_pages[-2:], value_pages[-2:] = near
    packed = torch.empty_strided((3, 4, 16), (2**30, 16, 1), dtype=dtype).copy_(draw(dtype, 3, 4, 16))
    inputs = packed.split([2, 1, 1], dim=1)
    far = RaggedBatch.plan([PAGE - 1], [3], [[2**21, 2**21 + 1]])
    out = ragged_attention(*inputs, key_pages, value_pages, far, "triton")
    close = [tensor.contiguous() for tensor in inputs]
    assert_same_bits(
        out, ragged_attention(*close, *near, RaggedBatch.plan([PAGE - 1], [3], [[0, 1]]), "triton")
    )
    assert_same_bits(key_pages[-2:], near[0])
    assert_same_bits(value_pages[-2:], near[1])

    lines = torch.empty_strided((130, 16), (2**24 + 2**18, 1), dtype=dtype).copy_(draw(dtype, 130, 16))
    for weight in (lines, lines.T):
        x = draw(dtype, 2, weight.shape[1])
        assert_within(linear(x, weight, None, "triton"), *linear_suite.oracle(x, weight))


def compare_bands_of_rows():
    """A full band of row tiles, then a short one."""
    draw = normal(0)
    x, weight = draw(torch.float32, 300, 16), draw(torch.float32, 70, 16)
    assert_within(linear(x, weight, None, "triton"), *linear_suite.oracle(x, weight))


@pytest.mark.parametrize(
    "compare",
    [
        compare_mostly_padding,
        compare_wide_heads,
        compare_loose_bounds,
        compare_far_offsets,
        compare_bands_of_rows,
    ],
    ids=lambda compare: compare.__name__,
)
def test_the_kernels_own_boundaries(tracked, compare):
    tracked(compare)


def traffic(query_heads, window):
    rows = Rows([200], torch.float16, (query_heads, 1, 16, 16), window=window)
    with tracking() as launches:
        rows.run("triton", "cpu", {0: (199, 200)})
    return [(launch.bytes_loaded, launch.bytes_stored) for launch in launches]


@pytest.mark.parametrize("window", [200, 10])
def test_each_visible_key_is_read_once_for_a_whole_group(interpreter, window):
    (loaded, sums), (merged, stored) = interpreter(traffic, 8, window)
    vector = 16 * 2
    assert (sums, stored) == (8 * (16 + 2) * 4 + 8, (8 + 2) * vector)
    assert 0 < loaded - (8 + 2 * window) * vector < 100  # what is left over is the table
    assert 0 < merged - sums - 2 * vector < 8 * 30


def self_check_with_a_fault(family, function, fault):
    kernels = backends.load("triton", family)
    right = getattr(kernels, function)
    with mock.patch.object(kernels, function, lambda *args: fault(right(*args), *args)):
        return backends.self_check("triton", family, torch.device("cpu"))


def scale_up(out, *_):
    return out * 1.05


def nudge_a_lone_token(out, *_):
    return out * 1.001 if len(out) == 1 else out


def scale_up_the_last(outputs, *_):
    return *outputs[:-1], outputs[-1] * 1.05


def touch_an_unused_slot(out, query, key, value, key_pages, *_):
    key_pages[0, 0, -1] = 0
    return out


@pytest.mark.parametrize(
    ("family", "function", "fault", "message"),
    [
        ("attention", "attend", scale_up, "output differs"),
        ("attention", "attend", nudge_a_lone_token, "depends on the other"),
        ("attention", "attend", touch_an_unused_slot, "pages differ"),
        ("linear", "linear", scale_up, "output differs"),
        ("linear", "linear", nudge_a_lone_token, "depends on the other"),
        ("fusions", "add_rms_norm", scale_up_the_last, "sum and norm differs"),
        ("fusions", "qkv_linear", scale_up_the_last, "projection differs"),
    ],
)
def test_the_self_check_finds_a_fault(interpreter, family, function, fault, message):
    assert message in interpreter(self_check_with_a_fault, family, function, fault)
