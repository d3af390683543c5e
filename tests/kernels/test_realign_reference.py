"""The reference against loops over Python lists, since every other backend is compared with it alone."""

import itertools
import math

import pytest
import torch

from specdec_kernels import accept, gather_rows, realign, rebuild
from specdec_kernels.reference.realign import plan_slots
from tests.kernels.realign_cases import FLOATS, LAYOUTS, Cases, assert_same_memory, twins


def sources_of(keep, width):
    """Per row, the column that each output slot takes, or None for padding."""
    live = [[column for column, flag in enumerate(row) if flag] for row in keep.tolist()]
    return [[None] * (width - len(row)) + row for row in live]


def assert_mask_and_positions(out, sources):
    assert out.attention_mask.dtype == out.position_ids.dtype == torch.int64
    mask = [[int(column is not None) for column in row] for row in sources]
    assert out.attention_mask.tolist() == mask
    assert out.position_ids.tolist() == [[max(0, n - 1) for n in itertools.accumulate(row)] for row in mask]


def random_keep(cases):
    return cases.keep(cases.between(1, 4), cases.between(1, 14), cases.pick((0.2, 0.6, 0.9)))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_realign(layout):
    cases = Cases(0)
    for _ in range(15):
        keep = random_keep(cases)
        rows, slots = keep.shape
        width = cases.between(int(keep.sum(1).max()), slots)
        start = cases.between(0, slots - width)
        kv = cases.views(layout, (rows, 2, slots, 3), torch.int16)
        expected, sources = twins(kv, "cpu"), sources_of(keep, width)
        for before, after in zip(kv, expected, strict=True):
            for row, slot in itertools.product(range(rows), range(width)):
                column = sources[row][slot]
                after[row, :, start + slot] = 0 if column is None else before[row, :, column]

        out = realign(kv, keep, "reference", width=width, start=start)
        assert_same_memory(out.kv, [tensor[:, :, start : start + width] for tensor in expected])
        assert [view.data_ptr() for view in out.kv] == [t[:, :, start : start + width].data_ptr() for t in kv]
        assert_mask_and_positions(out, sources)


def test_plan_bounds_split_each_row_by_direction():
    keep = torch.tensor(list(itertools.product((0, 1), repeat=6)))
    for width in range(7):
        rows = keep[keep.sum(1) <= width]
        for start in range(7 - width):
            plan = plan_slots(rows, width, start, None, 0)[0].tolist()
            for (right_end, left_begin, *sources), expected in zip(
                plan, sources_of(rows, width), strict=True
            ):
                assert sources == [-1 if column is None else column for column in expected]
                for slot, column in enumerate(sources):
                    assert (slot < right_end) == (column < start + slot)
                    assert (slot >= left_begin) == (column > start + slot)


def test_defaults_are_the_least_width_and_the_cheapest_start():
    cases = Cases(1)
    for _ in range(200):
        keep = random_keep(cases)
        rows, slots = keep.shape
        (view,) = realign([torch.zeros(rows, 1, slots, 1)], keep, "reference").kv
        width = max(map(sum, keep.tolist()))
        moves = [
            sum(
                c not in (None, start + slot) for row in sources_of(keep, width) for slot, c in enumerate(row)
            )
            for start in range(slots - width + 1)
        ]
        assert view.shape[2] == width
        assert moves[view.storage_offset()] == min(moves)


def test_rebuild():
    cases = Cases(2)
    for _ in range(50):
        keep = random_keep(cases)
        ids = cases.integers(0, 4, *keep.shape)
        sources = sources_of(keep, int(keep.sum(1).max()))
        out = rebuild(ids, keep, 3, "reference")
        expected = [[3 if c is None else int(ids[i, c]) for c in row] for i, row in enumerate(sources)]
        assert out.input_ids.tolist() == expected
        assert_mask_and_positions(out, sources)


def test_every_gather_of_five_rows():
    for length in range(6):
        for index in itertools.product(range(5), repeat=length):
            tensor = torch.arange(5).view(5, 1, 1, 1)
            (view,) = gather_rows([tensor], index, "reference")
            assert view.flatten().tolist() == list(index)
            assert tensor.flatten().tolist() == [*index, *range(length, 5)]


def first_largest(values):
    nans = [i for i, value in enumerate(values) if math.isnan(value)]
    return nans[0] if nans else values.index(max(values))


@pytest.mark.parametrize("dtype", FLOATS)
def test_accept(dtype):
    cases = Cases(3)
    values = torch.tensor([-math.inf, -1, -0.0, 0.0, 1, math.inf, math.nan], dtype=dtype)
    logits, draft = values[cases.integers(0, 7, 400, 4, 3)], cases.integers(0, 2, 400, 3)
    expected = []
    for scores, tokens in zip(logits.tolist(), draft.tolist(), strict=True):
        length = 0
        while length < 3 and tokens[length] == first_largest(scores[length]):
            length += 1
        expected.append([length, first_largest(scores[length])])
    assert {length for length, _ in expected} == {0, 1, 2, 3}
    assert torch.stack(accept(logits, draft, "reference"), dim=1).tolist() == expected
