"""The interpreted checks fail when a fault is put into a copy of the shipped kernels."""

import importlib.util
from pathlib import Path
from unittest import mock

import pytest
import torch

import specdec_kernels
from specdec_kernels import backends
from tests.kernels.realign_cases import Cases
from tests.kernels.realign_suite import compare_gather, compare_realign

SOURCES = Path(specdec_kernels.__file__).parent / "triton"
FAULTS = {
    "no barrier": ("move_slots", "tl.debug_barrier()", "", "race without a barrier"),
    "no barrier in a swap": ("move_rows", "tl.debug_barrier()\n        tl.store", "tl.store", "race without"),
    "no barrier between steps": ("move_rows", "tl.debug_barrier()\n        done", "done", "race without"),
    "right shift walked upward": ("move_slots", "right_end - 1 - steps", "steps", "race without"),
    "store past the end": ("move_slots", "(steps < total)", "(steps <= total)", "stray store"),
    "load before the start": ("move_slots", "(sources >= 0)", "(sources >= -1)", "stray load"),
    "two programs on a head": ("move_slots", "tensor, head, stripe", "tensor, head * 0, stripe", "overlap"),
}


def run_copy(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    keep = torch.ones(3, 300, dtype=torch.bool)
    keep[0, -1] = keep[1, 0] = False  # over more than a tile, one row moves right and the others stay
    kv = Cases(0).views("window", (3, 2, 300, 32))  # its neighbours are mapped, but not its own
    with mock.patch.object(backends.load("triton", "realign"), path.stem, getattr(module, path.stem)):
        compare_realign("triton", "cpu", kv, keep)
        compare_gather("triton", "cpu", kv, [1, 2, 0])


@pytest.mark.oldest
@pytest.mark.parametrize("kernel", ["move_slots", "move_rows"])
def test_a_faithful_copy_passes(tracked, tmp_path, kernel):
    copy = tmp_path / f"{kernel}.py"
    copy.write_text((SOURCES / copy.name).read_text())
    tracked(run_copy, copy)


@pytest.mark.oldest  # the tracker hooks into the interpreter
@pytest.mark.parametrize(("kernel", "right", "wrong", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_caught(tracked, tmp_path, kernel, right, wrong, message):
    copy = tmp_path / f"{kernel}.py"
    source = (SOURCES / copy.name).read_text()
    assert source.count(right) == 1
    copy.write_text(source.replace(right, wrong))
    with pytest.raises(AssertionError) as failure:
        tracked(run_copy, copy)
    assert message in str(failure.value).splitlines()[-1]
