"""Checks of the launch code, which see the host device's `DeviceState`."""

import pytest
import torch

from specdec_kernels import accept, gather_rows, realign
from specdec_kernels.backends import load
from tests.kernels.realign_cases import Cases, assert_same_values
from tests.kernels.realign_suite import (
    BOTH_WAYS,
    compare_accept,
    compare_gather,
    compare_moves,
    compare_realign,
)

STREAM = 0x7654_3210_0000


def check_launch_counts(state):
    cases = Cases(0)
    kv = [cases.bits((2, 1, 11, 8 + 8 * (i % 3))) for i in range(256)]
    compare_realign("cuda", "cpu", [tensor[:1] for tensor in kv], BOTH_WAYS[:1], width=7, start=2)
    assert state.launches == 2
    compare_gather("cuda", "cpu", kv, [1, 0])
    assert state.launches == 3
    accept(torch.zeros(2, 3, 5), torch.zeros(2, 2, dtype=torch.int64), "cuda")
    assert (state.launches, state.stream) == (5, STREAM)


def check_more_geometries_than_a_table_holds(state):
    cases = Cases(1)
    compare_moves("cuda", "cpu", [cases.bits((2, 1, 11, 8 * size)) for size in range(1, 21)])
    assert state.launches == 1 + 2 + 2


def check_stripes_narrow_on_an_idle_device(state):
    keep = torch.arange(600)[None] != 300
    for state.multiprocessors, stripes in ((1, 1), (2, 2), (3, 4), (132, 4)):
        state.blocks = 0
        compare_realign("cuda", "cpu", [Cases(2).bits((1, 4, 600, 128))], keep, width=599, start=1)
        assert state.blocks == 1 + 4 * stripes


def check_overfull_rows_keep_their_last_slots(state):
    """The public ops refuse such rows on the CPU, and only there."""
    cases = Cases(3)
    keep, ids = cases.keep(3, 5000), cases.integers(0, 99, 3, 5000)
    for width, start in ((0, 0), (1, 4999), (100, 4850), (2500, 1000)):
        actual, expected = (
            load(name, "realign").plan_slots(keep, width, start, ids, 7) for name in ("cuda", "reference")
        )
        assert_same_values(actual, expected, "cpu")


def check_vocabularies_of_many_parts(state):
    """Ties between parts, the last token, and parts that take several rounds of loads."""
    for vocabulary, dtype in ((8193, torch.float16), (150_001, torch.float32)):
        logits = Cases(5).logits(1, 2, vocabulary, dtype)
        logits[0, 0, [vocabulary // 3, -1]] = logits[0, 1, -1] = 9
        compare_accept("cuda", "cpu", logits, torch.tensor([[vocabulary // 3, vocabulary - 1]]))
    assert state.blocks == (3 * 2 + 1) + (3 * 32 + 1)


def check_the_first_of_several_rejections_wins(state):
    """A thread takes every 32nd position, so the first rejection may be any thread's, on any of its turns."""
    rejections = ([31], [32], [33], [5, 33], [2, 34])
    logits = Cases(6).logits(len(rejections), 35, 5)
    draft = logits.argmax(-1)[:, :-1].clone()
    for row, positions in zip(draft, rejections, strict=True):
        row[positions] = -1
    compare_accept("cuda", "cpu", logits, draft)


def check_every_error_is_raised(state):
    kv = [Cases(4).bits((2, 1, 11, 8))]
    calls = [
        *[(lambda: realign(kv, BOTH_WAYS, "cuda"), n) for n in range(4)],
        (lambda: gather_rows(kv, [1], "cuda"), 0),
        *[(lambda: accept(torch.zeros(1, 1, 5), torch.zeros(1, 0).long(), "cuda"), n) for n in range(2)],
    ]
    for call, state.failing_call in calls:
        with pytest.raises(RuntimeError, match=r"CUDA error in \w+: injected failure"):
            call()


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]
