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


@pytest.mark.parametrize("check", attention_suite.CHECKS, ids=lambda check: check.__name__)
def test_attention(tracked, check):
    tracked(check, "triton", "cpu")


@pytest.mark.parametrize("check", linear_suite.CHECKS, ids=lambda check: check.__name__)
def test_linear(tracked, check):
    tracked(check, "triton", "cpu")


@pytest.mark.parametrize("check", sampling_suite.CHECKS, ids=lambda check: check.__name__)
def test_sampling(tracked, check):
    tracked(check, "triton", "cpu")


@pytest.mark.parametrize("check", fusions_suite.CHECKS, ids=lambda check: check.__name__)
def test_fusions(tracked, check):
    tracked(check, "triton", "cpu")


def run_self_check(family):
    state = torch.get_rng_state()
    assert backends.self_check("triton", family, torch.device("cpu")) is None
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["attention", "linear", "sampling", "fusions"])
def test_the_self_check_passes_and_draws_no_global_random_numbers(tracked, family):
    tracked(run_self_check, family)


def compare_many_rows():
    """The table is searched 128 rows at a time, and most tokens may belong to no row."""
    rows = Rows([45] * 131, torch.float16, (2, 1, 16, 16))
    spans = dict.fromkeys(range(131), (1, 1)) | {3: (0, 40), 127: (4, 5), 128: (2, 45), 130: (7, 9)}
    for row, out in rows.run("triton", "cpu", spans).items():
        if len(out):
            assert_within(out, *rows.oracle(row, *spans[row]))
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


def compare_splits():
    """A token gets the same bits whether its splits are merged by the first launch or by the second."""
    kernels, size = backends.load("triton", "attention"), 16  # one tile of fp32
    for length, span, options in [
        (18 * size + 2, (18 * size - 1, 18 * size + 2), {}),  # more splits than are merged at a time
        (5 * size, (4 * size - 2, 4 * size + 2), {"window": 2 * size, "sinks": True}),
        (2 * size + 3, (2 * size - 2, 2 * size + 3), {"causal": False}),
    ]:
        rows, spans = Rows([length, 7], torch.float32, (2, 1, 16, 16), **options), {1: (5, 7), 0: span}
        with mock.patch.object(kernels, "SPLIT", size):
            expected = rows.run("triton", "cpu", spans, spare=1)[0]
            assert_within(expected, *rows.oracle(0, *span))
            with mock.patch.object(kernels, "_MOST_SCRATCH", 0):
                assert_same_bits(rows.run("triton", "cpu", spans)[0], expected)
            if "window" in options:
                alone = rows.run("triton", "cpu", {0: (span[0], span[0] + 1)})[0]
                assert_same_bits(alone, expected[:1])
                rows.value[0][span[1] - 1] = torch.inf
                for scratch in (0, 2**30):
                    with mock.patch.object(kernels, "_MOST_SCRATCH", scratch):
                        assert_same_bits(rows.run("triton", "cpu", spans)[0][:-1], expected[:-1])


def compare_a_split_that_is_done_again():
    """The split with the NaN lies wholly before the windows of later tokens of its block."""
    kernels, size = backends.load("triton", "attention"), 16
    rows, spans = Rows([size + 7], torch.float32, (1, 1, 16, 16), window=4), {0: (size - 2, size + 7)}
    with mock.patch.multiple(kernels, SPLIT=size, _MOST_SCRATCH=0):
        expected = rows.run("triton", "cpu", spans)[0]
        rows.value[0][size - 2] = torch.nan
        out = rows.run("triton", "cpu", spans)[0]
    assert out[:4].isnan().all()
    assert_same_bits(out[4:], expected[4:])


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
        compare_many_rows,
        compare_wide_heads,
        compare_loose_bounds,
        compare_splits,
        compare_a_split_that_is_done_again,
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
    assert (sums, stored) == (8 * (16 + 2) * 4, (8 + 2) * vector)
    assert 0 < loaded - (8 + 2 * window) * vector < 100  # what is left over is the table
    assert 0 < merged - sums - 2 * vector < 8 * 30


def programs_at_work(cached, padding):
    batch = RaggedBatch.plan([cached], [1], [range(16)])
    batch = replace(batch, table=torch.nn.functional.pad(batch.table, (0, 0, 0, padding)), most_new_tokens=16)
    shapes = [(1 + padding, 1, 16)] * 3 + [(16, 1, PAGE, 16)] * 2
    with tracking() as launches:
        ragged_attention(*(torch.zeros(shape) for shape in shapes), batch, "triton")
    return len(launches[0].storing_programs)


@pytest.mark.parametrize(("cached", "padding", "programs"), [(255, 0, 1), (600, 7, 3)])
def test_a_long_row_gets_a_program_for_each_split(interpreter, cached, padding, programs):
    assert interpreter(programs_at_work, cached, padding) == programs


def self_check_with_a_fault(family, function, fault):
    kernels = backends.load("triton", family)
    right = getattr(kernels, function)
    with mock.patch.object(kernels, function, lambda *args: fault(right(*args), *args)):
        return backends.self_check("triton", family, torch.device("cpu"))


def scale_up(out, *_):
    return out * 1.05


def nudge_a_lone_token(out, *_):
    return out * 1.001 if len(out) == 1 else out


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
    ],
)
def test_the_self_check_finds_a_fault(interpreter, family, function, fault, message):
    assert message in interpreter(self_check_with_a_fault, family, function, fault)
