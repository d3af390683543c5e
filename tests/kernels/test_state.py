"""The ops on recurrent state: each backend that runs here, and what the ops refuse."""

import functools
from dataclasses import replace

import pytest
import torch

from specdec_kernels.cpu import state as cpu_state
from specdec_kernels.cpu.paths import BEST_PATH, PATHS
from specdec_kernels.ops.state import StateBatch, StateRow, causal_conv, gated_scan, roll_back_state
from tests.kernels.cpu_paths import threads
from tests.kernels.state_suite import CHECKS, DEPTH, SLOTS, Layers

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@each_check
def test_the_reference(check):
    check("reference", "cpu")


@each_check
@pytest.mark.parametrize("path", range(BEST_PATH + 1), ids=PATHS.__getitem__)
def test_each_cpu_path(check, path, monkeypatch):
    for name in ("convolve", "scan", "replay"):
        monkeypatch.setattr(cpu_state, name, functools.partial(getattr(cpu_state, name), path=path))
    check("cpu", "cpu")


@pytest.mark.gpu
@each_check
def test_triton_on_a_gpu(check):
    check("triton", "cuda")


def real_sizes(backend, device):
    layers = Layers(backend, device, (16, 32, 128, 128), 8192)
    outputs = layers.forward(layers.tokens(9), [StateRow(0, 6, 1, 2, 0), StateRow(6, 3, 3, 1, 0)])
    roll_back_state(layers.states, layers.journals, [1, 3], [3, 1], backend)
    return [tensor.cpu() for tensor in (*outputs, *layers.states)]


def test_the_number_of_threads_changes_no_bit():
    with threads(1):
        alone = real_sizes("cpu", "cpu")
    with threads(3):
        assert all(map(torch.equal, real_sizes("cpu", "cpu"), alone))


@pytest.mark.gpu
def test_real_sizes_on_a_gpu():
    torch.testing.assert_close(real_sizes("triton", "cuda"), real_sizes("reference", "cpu"))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([(0, 2, 0, 3, 0)], "out of range"),
        ([(0, 2, -1, 1, 0)], "out of range"),
        ([(0, 2, 0, 1, 0), (1, 2, 1, 1, 0)], "overlaps"),
        ([(0, 2, 0, 1, 1)], "roll it back first"),
        ([(0, 2, 0, 1, 0), (2, 2, 0, 1, 0)], "distinct"),
        ([(0, 9, 0, 9, 0)], "the batch needs"),
        ([(0, 2, SLOTS, 1, 0)], "the batch needs"),
        ([(0, 2, 0, 0, DEPTH - 1)], "the batch needs"),
    ],
)
def test_a_bad_plan_is_refused(rows, message):
    layers = Layers("cpu", "cpu")
    with pytest.raises(ValueError, match=message):
        layers.forward(layers.tokens(8), [StateRow(*row) for row in rows])


def test_tensors_that_do_not_match_are_refused_before_any_write():
    layers, batch = Layers("cpu", "cpu"), StateBatch.plan([StateRow(0, 2, 0, 2, 0)])
    x, query, key, value, decay, beta = layers.tokens(2)
    (window, matrices), (inputs, entries) = (
        [t[0] for t in both] for both in (layers.states, layers.journals)
    )
    forged = replace(batch, table=torch.tensor([[0, 2, SLOTS, 2, 0]], dtype=torch.int32))
    for error, message, call in [
        (ValueError, "shapes", lambda: causal_conv(x[:, 1:], layers.weight, None, window, inputs, batch)),
        (
            TypeError,
            "share one of",
            lambda: causal_conv(x.half(), layers.weight, None, window, inputs, batch),
        ),
        (ValueError, "share memory", lambda: causal_conv(x, layers.weight, None, window, window, batch)),
        (ValueError, "tensors lack", lambda: causal_conv(x, layers.weight, None, window, inputs, forged)),
        (ValueError, "shapes", lambda: gated_scan(query, key, value, decay, beta, matrices, inputs, batch)),
        (ValueError, "lack", lambda: gated_scan(query, key, value, decay, beta, matrices, entries, forged)),
        (ValueError, "does not suit", lambda: roll_back_state([matrices[None]], [inputs[None]], [0], [1])),
        (ValueError, "contiguous", lambda: roll_back_state([window[None, :, 1:]], [inputs[None]], [0], [1])),
        (ValueError, "distinct", lambda: roll_back_state(layers.states, layers.journals, [0, 0], [1, 1])),
        (ValueError, "range", lambda: roll_back_state(layers.states, layers.journals, [0, SLOTS], [1, 1])),
        (ValueError, "range", lambda: roll_back_state(layers.states, layers.journals, [0], [DEPTH + 1])),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert not any(state.any() for state in layers.states)


def test_the_ops_declare_what_they_write():
    layers, table = Layers("cpu", "cpu"), StateBatch.plan([StateRow(0, 3, 1, 1, 0)]).table
    x, *inputs = layers.tokens(3)
    conv, scan = (
        (s[0], j[0].zero_(), table, "cpu") for s, j in zip(layers.states, layers.journals, strict=True)
    )
    ops, checks = torch.ops.specdec_kernels, ("test_schema", "test_faketensor")
    torch.library.opcheck(ops.causal_conv, (x, layers.weight, layers.bias, *conv), test_utils=checks)
    torch.library.opcheck(ops.gated_scan, (*inputs, *scan), test_utils=checks)
    torch.library.opcheck(
        ops.roll_back_state_, (layers.states, layers.journals, [1], [2], "cpu"), test_utils=checks
    )
