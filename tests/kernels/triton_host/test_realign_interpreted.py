"""The realign kernels in Triton's interpreter, under the address tracker."""

import pytest
import torch

from specdec_kernels import backends, gather_rows, realign
from tests.kernels.realign_cases import Cases, assert_same_values
from tests.kernels.realign_suite import CHECKS, compare_accept, compare_realign
from tests.kernels.triton_host.tracker import tracking


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_same_bits_as_the_reference(tracked, check):
    tracked(check, "triton", "cpu")


def compare_plans():
    """Through the backends, because the op refuses a narrow width wherever it can see `keep`."""
    cases = Cases(0)
    keep, ids = cases.keep(4, 1500), cases.integers(0, 99, 4, 1500)
    keep[0], keep[1, 40:] = True, False
    for width, start in [(1, 1499), (50, 0), (1100, 300), (1500, 0)]:
        ours, theirs = (
            backends.load(name, "realign").plan_slots(keep, width, start, ids, 2**31)
            for name in ("triton", "reference")
        )
        assert_same_values(ours, theirs, "cpu")


def test_plans_match_also_for_rows_with_too_many_live_slots(tracked):
    tracked(compare_plans)


def compare_wide_stripes():
    """Small caches are cut into narrow stripes, so the suite's default sizes never reach the widest."""
    cases = Cases(0)
    keep = torch.ones(32, 70, dtype=torch.bool)
    keep[:, 0] = False
    keep[3] = cases.keep(1, 70, 0.9)[0] & keep[3]
    compare_realign("triton", "cpu", [cases.bits((32, 16, 70, 128))], keep, width=69, start=1)


def test_a_cache_that_fills_the_gpu(tracked):
    tracked(compare_wide_stripes)


def compare_ties_between_parts():
    """Past 32 blocks the parts interleave, so a later part can hold the earlier token."""
    logits = torch.zeros(2, 1, 140_000)
    logits[0, 0, [4096, 32 * 4096, 33 * 4096]] = 1
    logits[1, 0, [4097, 32 * 4096, 33 * 4096 + 1]] = torch.nan
    compare_accept("triton", "cpu", logits, torch.zeros(2, 0, dtype=torch.int64))


def test_the_first_of_a_tie_wins_in_a_large_vocabulary(tracked):
    tracked(compare_ties_between_parts)


def traffic():
    kv = [torch.ones(3, heads, 50, 16) for heads in (1, 2, 1, 2)]
    keep = torch.ones(3, 50, dtype=torch.bool)
    keep[0, 49] = keep[1, 45] = keep[1, 0] = keep[2, :10] = False
    with tracking() as launches:
        realign(kv, keep, "triton", start=0)
        gather_rows(kv, [0, 2, 1], "triton")
    return [(launch.name, launch.bytes_stored) for launch in launches]


def test_one_launch_moves_every_tensor_and_stores_only_what_changes(interpreter):
    (plan, _), *moves = interpreter(traffic)
    slot = 6 * 16 * 4
    assert plan == "_plan_slots"
    # Row 0 stays. Row 1 gains a zero and moves its last 4 slots. All 49 slots of row 2 are rewritten.
    assert moves == [("_move_slots", (5 + 49) * slot), ("_move_rows", 2 * 50 * slot)]
