"""How attention shares out a row's splits of keys: the grid, the scratch, and that neither changes a bit."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch

from specdec_kernels import RaggedBatch, backends, ragged_attention
from tests.kernels.attention_suite import PAGE, Rows
from tests.kernels.numerics import assert_same_bits, assert_within
from tests.kernels.triton_host.tracker import tracking

SPLIT = 16  # one tile of fp32, so that short rows have many splits
H100 = 132  # processors


def small_splits(slots, query_heads, processors=2):
    """Attention with splits of SPLIT keys, and so many spare slots for values of 16."""
    settings = {"SPLIT": SPLIT, "_SPARE_BYTES": slots * query_heads * 16 * 4}
    return mock.patch.multiple(
        backends.load("triton", "attention"), **settings, processors=lambda _: processors
    )


def padded(batch, rows):
    """As a graph has it: rows of zeros at the table's end, and a loose bound on a row's new tokens."""
    table = torch.nn.functional.pad(batch.table, (0, 0, 0, rows - len(batch.table)))
    return replace(batch, table=table, most_new_tokens=16)


def plan(cached, new):
    pages = iter(range(10**6))
    tables = [[next(pages) for _ in range(-(-(count + new) // PAGE))] for count in cached]
    return RaggedBatch.plan(cached, [new] * len(cached), tables)


def launch_of_qwen3(rows, new):
    """The programs for each KV head and the spare bytes, on an H100, for one row of 16k among rows of 600."""
    kernels, tokens = backends.load("triton", "attention"), 2 ** (rows * new - 1).bit_length()
    batch = padded(plan([600] * (rows - 1) + [16_384 - new], new), tokens)
    shapes = [(tokens, 32, 128), *[(tokens, 8, 128)] * 2, *[(batch.num_pages, 8, PAGE, 128)] * 2]
    first, names = mock.MagicMock(), kernels._attention_kernel.arg_names
    launches = {"_attention_kernel": first, "finish_attention": mock.MagicMock()}
    with mock.patch.multiple(kernels, **launches, processors=lambda _: H100):
        ragged_attention(*(torch.empty(shape, dtype=torch.bfloat16) for shape in shapes), batch, "triton")
    ((programs,),) = first.__getitem__.call_args.args
    totals = first[programs].call_args.args[names.index("totals")]
    return programs // 8, totals[tokens:].nbytes


@pytest.mark.parametrize("new", [1, 5], ids=["draft", "verification"])
@pytest.mark.parametrize("rows", [8, 32, 64])
def test_the_grid_and_the_scratch_have_room_to_split_a_16k_row_among_short_ones(interpreter, rows, new):
    programs, spare_bytes = interpreter(launch_of_qwen3, rows, new)
    later_splits = 63 + 2 * (rows - 1)
    assert rows + 64 <= programs <= 600
    assert later_splits * new * 32 * 128 * 4 <= spare_bytes <= 64 << 20


def keys_by_program(cached, table_rows, slots, processors):
    """The keys that each program reads when every row brings one token, for those that read any."""
    batch = padded(plan(cached, 1), table_rows)
    tensors = [torch.zeros(table_rows, 1, 16)] * 3 + list(torch.zeros(2, batch.num_pages, 1, PAGE, 16))
    kernels, keys = backends.load("triton", "attention"), Counter()

    def counted(start, stop):  # the tiles of one split
        keys[launches[0].program] += SPLIT * int((stop - start).handle.data.item())
        return steps(start, stop)

    steps = kernels.steps
    replaced = mock.patch.multiple(kernels, steps=counted, finish_attention=mock.MagicMock())
    with small_splits(slots, 1, processors), replaced, tracking() as launches:
        ragged_attention(*tensors, batch, "triton")
    return sorted(keys.values())


@pytest.mark.parametrize("rows", [8, 32, 64])
def test_a_row_of_64_splits_among_short_ones_gets_a_program_for_each(interpreter, rows):
    """With the programs that each of 8 KV heads gets on an H100."""
    cached = [3] * (rows - 1) + [64 * SPLIT - 1]
    assert interpreter(keys_by_program, cached, rows, 4096, H100 // 8) == [SPLIT] * (rows - 1 + 64)


@pytest.mark.parametrize(
    ("table_rows", "slots", "processors", "splits"),
    [
        (2, 200, 1, [3, 5, 5, 5, 5]),  # six programs in all
        (2, 16, 8, [1] * 16 + [3, 4]),  # each row leads with four splits
        (16, 200, 2, [1] * 23),  # the programs of padding are put to work
    ],
    ids=["few programs", "few slots", "padding"],
)
def test_scarce_programs_and_scratch_go_to_the_long_row(interpreter, table_rows, slots, processors, splits):
    keys = interpreter(keys_by_program, [3 * SPLIT - 1, 20 * SPLIT - 1], table_rows, slots, processors)
    assert keys == [SPLIT * count for count in splits]


def compare_schedules(length, new, query_heads, options):
    """A token has the same bits with all of its splits kept apart, with some, with none, and alone."""
    rows = Rows([length, 2 * SPLIT + 3], torch.float32, (query_heads, 1, 16, 16), **options)
    span = length - new, length
    spans = {1: (2 * SPLIT + 1, 2 * SPLIT + 3), 0: span}
    with small_splits(0, query_heads):
        expected = rows.run("triton", "cpu", spans)
    assert_within(expected[0], *rows.oracle(0, *span))
    for slots, processors in [(10**4, 3), (8 * new, 1)]:
        with small_splits(slots, query_heads, processors):
            for row, out in rows.run("triton", "cpu", spans, spare=1).items():
                assert_same_bits(out, expected[row])
    if options.get("causal", True):
        with small_splits(10**4, query_heads):
            assert_same_bits(rows.run("triton", "cpu", {0: (span[0], span[0] + 1)})[0], expected[0][:1])


@pytest.mark.parametrize(
    ("length", "new", "query_heads", "options"),
    [
        (18 * SPLIT + 2, 3, 2, {}),  # more splits than the second launch loads at a time
        (11 * SPLIT + 2, 4, 5, {"window": 10 * SPLIT, "sinks": True}),  # a row of two blocks
        (4 * SPLIT + 3, 2 * SPLIT + 5, 1, {"window": 5}),  # later blocks see none of the leading splits
        (2 * SPLIT + 3, 5, 2, {"causal": False}),
    ],
)
def test_no_schedule_changes_a_bit(tracked, length, new, query_heads, options):
    tracked(compare_schedules, length, new, query_heads, options)


def compare_a_split_that_is_done_again(slots):
    """The split with the NaN lies wholly before the windows of later tokens of its block."""
    rows, spans = Rows([SPLIT + 7], torch.float32, (1, 1, 16, 16), window=4), {0: (SPLIT - 2, SPLIT + 7)}
    with small_splits(slots, 1):
        expected = rows.run("triton", "cpu", spans)[0]
        rows.value[0][SPLIT - 2], rows.value[0][-1] = torch.nan, torch.inf
        out = rows.run("triton", "cpu", spans)[0]
    assert out[:4].isnan().all() and not out[-1].isfinite().any()
    assert_same_bits(out[4:-1], expected[4:-1])


@pytest.mark.parametrize("slots", [0, 100])
def test_a_split_with_a_hidden_nan_is_done_again(tracked, slots):
    tracked(compare_a_split_that_is_done_again, slots)


def compare_rows_past_one_scan():
    """The table is searched 128 rows at a time, and spare slots are counted across those searches."""
    rows = Rows([3 * SPLIT] * 131, torch.float32, (1, 1, 16, 16))
    spans = dict.fromkeys(range(131), (40, 40)) | {3: (30, 40), 127: (4, 5), 128: (44, 45), 130: (17, 19)}
    with small_splits(100, 1):
        for row, out in rows.run("triton", "cpu", spans).items():
            if len(out):
                assert_within(out, *rows.oracle(row, *spans[row]))


def test_rows_past_one_search_of_the_table(tracked):
    tracked(compare_rows_past_one_scan)
