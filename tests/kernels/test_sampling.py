"""The sampling suite on each backend, and what only one of them promises."""

import pytest
import torch

from specdec_kernels import backends, gumbel_argmax
from specdec_kernels.ops.sampling import drop_tail, keep_top_k
from specdec_kernels.reference import sampling as reference
from tests.kernels.cpu_paths import threads
from tests.kernels.numerics import normal
from tests.kernels.sampling_suite import CHECKS, assert_same, random_keys, run, truncated, varied_scores

each_check = pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)


@each_check
def test_reference(check):
    check("reference", "cpu")


@each_check
def test_cpu(check):
    with threads(2):
        check("cpu", "cpu", large=True)


@pytest.mark.gpu
@each_check
def test_triton(check):
    check("triton", "cuda", large=True)


def test_the_cpu_kernel_decides_nearly_every_row_by_itself(monkeypatch):
    scores, keys = normal(0)(torch.float16, 4000, 600), random_keys(4000)
    scores *= torch.logspace(-6, 2, 4000)[:, None]  # from subnormal scores to a sure winner
    expected, right, left_over = run("reference", "cpu", scores, keys), reference.gumbel_argmax, []
    monkeypatch.setattr(reference, "gumbel_argmax", lambda *args: left_over.append(1) or right(*args))
    assert torch.equal(run("cpu", "cpu", scores, keys), expected)
    assert len(left_over) <= 2


def test_the_self_check_passes_and_finds_a_fault(monkeypatch):
    assert backends.self_check("cpu", "sampling", torch.device("cpu")) is None
    kernels = backends.load("cpu", "sampling")
    monkeypatch.setattr(kernels, "gumbel_argmax", lambda *args: reference.gumbel_argmax(*args).clamp(min=0))
    assert "differ" in backends.self_check("cpu", "sampling", torch.device("cpu"))


@pytest.mark.parametrize("op", ["keep_top_k", "drop_tail"])
def test_the_self_check_finds_a_cut_in_the_wrong_place(op, monkeypatch):
    right = getattr(reference, op)
    monkeypatch.setattr(backends.load("cpu", "sampling"), op, lambda rows, limits: right(rows, limits * 2))
    assert op in backends.self_check("cpu", "sampling", torch.device("cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [151_936, 50_257])
@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    ("op", "limits"),
    [(keep_top_k, [50, 0, 1, 20, 5000, 2**31, 3]), (drop_tail, [0.05, 0, 1, 0.2, 1e-4, 0.5, 0.9])],
    ids=["top-k", "top-p"],
)
def test_a_graph_of_truncation_follows_its_scores_and_limits(op, limits, backend, size):
    """Each replay meets the scratch of the one before. The reference serves a GPU that lacks Triton."""
    scores, limits = varied_scores(size)[:7], torch.tensor(limits)
    inputs = scores.cuda(), limits.cuda()
    op(*inputs, backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        op(*inputs, backend)
    for _ in range(3):
        scores, limits = scores.roll(1, 0), limits.roll(-1)
        inputs[0].copy_(scores)
        inputs[1].copy_(limits)
        graph.replay()
        assert_same(inputs[0].cpu(), truncated(op, "reference", "cpu", scores, limits))


@pytest.mark.gpu
def test_a_graph_follows_its_keys_and_flags_and_stores_no_noise():
    scores, keys = normal(0)(torch.bfloat16, 8, 5, 151_936).cuda(), random_keys(8, 5).cuda()
    greedy = torch.zeros_like(keys, dtype=torch.bool)
    gumbel_argmax(scores, keys, greedy)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tokens = gumbel_argmax(scores, keys, greedy)
    assert torch.cuda.max_memory_allocated() - before < scores[0, 0].nbytes
    keys += 1
    greedy[::3] = True
    graph.replay()
    assert torch.equal(tokens, gumbel_argmax(scores, keys, greedy, "reference"))
