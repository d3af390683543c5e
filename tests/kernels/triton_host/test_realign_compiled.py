"""The realign kernels, compiled for GPUs through their launchers."""

import re

import pytest
import torch

from specdec_kernels import backends


def launch_round(rows, slots, width, start, drafts):
    """A round on a model of 36 layers with 8 heads of 128, in bfloat16. No memory is touched."""
    kernels = backends.load("triton", "realign")
    kv = [torch.empty(rows, 8, slots, 128, dtype=torch.bfloat16) for _ in range(72)]
    keep = torch.empty(rows, slots + start, dtype=torch.bool)[:, start:]
    plan, *_ = kernels.plan_slots(keep, width, start, None, 0)
    kernels.move_slots(kv, plan, start)
    kernels.move_rows(kv, [(row, (row + 1) % rows, row % 2 == 0) for row in range(rows)])
    logits = torch.empty(rows, drafts + 1, 151936, dtype=torch.bfloat16)
    kernels.accept(logits, torch.empty(rows, drafts + 1, dtype=torch.int64)[:, 1:])


def launch_moves(shapes, dtype):
    kernels = backends.load("triton", "realign")
    kv = [torch.empty(shape, dtype=dtype) for shape in shapes]
    kernels.move_slots(kv, torch.empty(shapes[0][0], 10, dtype=torch.int32), 1)


def launch_rare_variants():
    kernels = backends.load("triton", "realign")
    ids = torch.empty(2, 9, dtype=torch.int64)
    kernels.plan_slots(ids, 4, 0, ids, 2**40)
    kernels.move_rows(
        [torch.empty(40, 1, 9, 3, dtype=torch.uint8)], [(row, 0, False) for row in range(1, 40)]
    )
    kernels.accept(torch.empty(2, 10, 33, dtype=torch.float64), ids)
    launch_moves([(2, 1, 9, 3)], torch.uint8)


def assert_wide_move(kernel):
    """The cache is only ever accessed 128 bits at a time, and a barrier parts its loads from its stores."""
    stores = re.findall(r"st\.global|(?:global|buffer|flat)_store", kernel.assembly)
    assert kernel.wide_loads == kernel.wide_stores == len(stores) > 0
    after_loads = re.split(r"LDG\S*\.128|_load_dwordx4 v", kernel.machine_code)[-1]
    between = re.split(r"STG|_store_dword", after_loads)
    assert len(between) > 1 and re.search(r"BAR\.SYNC|s_barrier", between[0])
    assert not kernel.spills


@pytest.mark.parametrize("target", ["sm_80", pytest.param("sm_90", marks=pytest.mark.oldest), "gfx942"])
def test_a_round_uses_wide_accesses_and_does_not_spill(compiled, target):
    kernels = compiled(target, launch_round, 8, 40, 37, 2, 5)
    names = ["_plan_slots", "_move_slots", "_move_rows", "_find_candidates", "_accept"]
    assert [kernel.name for kernel in kernels] == names
    assert not [kernel.name for kernel in kernels if kernel.spills]
    _, move_slots, move_rows, find_candidates, _ = kernels
    assert_wide_move(move_slots)
    assert move_rows.wide_loads == move_rows.wide_stores > 0
    assert find_candidates.wide_loads


@pytest.mark.parametrize(
    ("target", "shapes"),
    [("sm_90", [(1, 180, 16, 64)]), ("sm_80", [(2, 16, 16, 192), (2, 4, 16, 128)])],
    ids=["layers folded into heads", "two geometries"],
)
def test_other_caches_use_wide_accesses(compiled, target, shapes):
    (kernel,) = compiled(target, launch_moves, shapes, torch.bfloat16)
    assert_wide_move(kernel)


def test_rare_variants_compile_without_spills(compiled):
    assert [kernel.spills for kernel in compiled("sm_80", launch_rare_variants)] == [False] * 5


def launch_rounds():
    for sizes in [(8, 40, 37, 2, 5), (1, 1, 1, 0, 0), (16, 32, 16, 16, 15), (3, 17, 16, 1, 1)]:
        launch_round(*sizes)


@pytest.mark.oldest
def test_later_rounds_compile_nothing(compiled):
    hashes = [kernel.hash for kernel in compiled("sm_90", launch_rounds)]
    assert hashes == hashes[:5] * 4
