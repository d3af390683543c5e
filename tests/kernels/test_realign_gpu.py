"""What only a real GPU can show: graphs, streams, launches, memory, and caches over several devices."""

import pytest
import torch

from specdec_kernels import accept, backends, gather_rows, realign, rebuild
from tests.kernels.realign_cases import Cases, assert_same_memory, assert_same_values, twins

pytestmark = pytest.mark.gpu
ROWS, SLOTS, WIDTH, START = 4, 200, 190, 3


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    if reason := backends.why_unusable(request.param):
        pytest.skip(reason)
    return request.param


def inputs(seed, tensors=4):
    """The keep, ids, logits and draft of a round, followed by its cache."""
    cases = Cases(seed)
    keep = cases.keep(ROWS, SLOTS, 0.8)
    keep[:, WIDTH:] = False
    logits = cases.logits(ROWS, 3, 5000, torch.bfloat16)
    kv = [cases.bits((ROWS, 2, SLOTS, 128)) for _ in range(tensors)]
    return [keep, cases.integers(0, 999, ROWS, SLOTS), logits, cases.draft(logits), *kv]


def one_round(backend, keep, ids, logits, draft, *kv):
    out = realign(kv, keep, backend, width=WIDTH, start=START)
    gather_rows(out.kv, [2, 0, 1, 1], backend)
    return [*out[1:], *rebuild(ids, keep, 5, backend, width=WIDTH), *accept(logits, draft, backend)]


def assert_round(results, tensors, seed):
    expected = inputs(seed, len(tensors) - 4)
    assert_same_values(results, one_round("reference", *expected), "cuda")
    assert_same_memory(tensors[4:], expected[4:])


def warm(backend, seed=0, tensors=4):
    """Fresh inputs on the GPU, once the kernels for them are compiled and loaded."""
    one_round(backend, *twins(inputs(seed, tensors), "cuda"))
    fresh = twins(inputs(seed, tensors), "cuda")
    torch.cuda.synchronize()
    return fresh


def test_self_check(backend):
    assert backends.self_check(backend, "realign", torch.device("cuda", 0)) is None


def test_a_graph_replays_with_new_contents(backend):
    tensors = warm(backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = one_round(backend, *tensors)
    for seed in (1, 2):
        one_round(backend, *twins(inputs(9), "cuda"))  # other launches must not disturb what the graph holds
        expected = inputs(seed)
        for static, new in zip(tensors, expected, strict=True):
            static.view(torch.uint8).copy_(new.view(torch.uint8))
        graph.replay()
        assert_same_values(results, one_round("reference", *expected), "cuda")
        for ours, theirs in zip(tensors[4:], expected[4:], strict=True):
            assert torch.equal(ours.view(torch.int16).cpu(), theirs.view(torch.int16))


def test_a_graph_keeps_the_plan_that_it_took_from_the_host(backend):
    kv, (keep, _, _, _, *expected) = warm(backend)[4:], inputs(0)
    spare = twins(expected, "cuda")
    realign(spare, keep, backend, width=WIDTH, start=START)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        realign(kv, keep, backend, width=WIDTH, start=START)
    for seed in range(1, 5):  # these would reuse the pinned memory, were it free
        realign(spare, inputs(seed)[0], backend, width=WIDTH, start=START)
    graph.replay()
    realign(expected, keep, "reference", width=WIDTH, start=START)
    assert_same_memory(kv, expected)


def test_kernels_run_on_the_current_stream(backend):
    tensors = warm(backend)
    contents = [tensor.clone() for tensor in tensors]
    for tensor in tensors:
        tensor.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would run early, on the zeros
        for tensor, content in zip(tensors, contents, strict=True):
            tensor.copy_(content)
        results = one_round(backend, *tensors)
    torch.cuda.synchronize()
    assert_round(results, tensors, 0)


def test_nothing_waits_for_the_device(backend):
    tensors, host_keep, spare = warm(backend), inputs(0)[0], twins(inputs(0)[4:], "cuda")
    realign(spare, host_keep, backend)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = one_round(backend, *tensors)
        realign(spare, host_keep, backend)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_round(results, tensors, 0)


def test_a_whole_cache_takes_two_launches_and_no_scratch(backend):
    keep, _, _, _, *kv = warm(backend, tensors=160)  # 80 layers
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as run:
        realign(kv, keep, backend, width=WIDTH, start=START)
        torch.cuda.synchronize()
    on_device = [event.name for event in run.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    kernels = [name for name in on_device if not name.startswith(("Memcpy", "specdec_kernels::"))]
    assert 1 <= len(kernels) <= 2, on_device
    assert torch.cuda.max_memory_allocated() - before < kv[0].nbytes / 4


def test_a_row_with_too_many_live_slots_keeps_its_last(backend):
    keep, _, _, _, *kv = inputs(0)
    ours = twins(kv, "cuda")
    out = realign(ours, keep.cuda(), backend, width=50, start=START)
    last = keep & (keep.flip(1).cumsum(1).flip(1) <= 50)
    assert_same_values(out[1:], realign(kv, last, "reference", width=50, start=START)[1:], "cuda")
    assert_same_memory(ours, kv)


def assert_split_cache_moves(backend, devices):
    for keep_device in ("cpu", *devices):
        keep, _, _, _, *kv = inputs(0)
        ours = [twins([tensor], devices[i % 2])[0] for i, tensor in enumerate(kv)]
        actual, expected = realign(ours, keep.to(keep_device), backend), realign(kv, keep, "reference")
        assert_same_values(actual[1:], expected[1:], keep_device)
        assert_same_memory(gather_rows(actual.kv, [3, 0, 1], backend), gather_rows(expected.kv, [3, 0, 1]))


def test_layers_on_the_cpu_and_a_gpu():
    assert_split_cache_moves("auto", ["cpu", "cuda:0"])


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_layers_on_two_gpus(backend):
    assert_split_cache_moves(backend, ["cuda:0", "cuda:1"])
    tensors = twins(inputs(0), "cuda:1")
    assert_round(one_round(backend, *tensors), tensors, 0)
    assert torch.cuda.current_device() == 0


def test_mismatched_devices_are_refused(backend):
    keep, ids, logits, draft, *kv = inputs(0)
    mixed = [*twins(kv[:2], "cuda"), *twins(kv[2:], "cpu")]
    with pytest.raises(ValueError, match="takes cuda tensors"):
        realign(mixed, keep, backend)
    with pytest.raises(ValueError, match="keep is on cuda"):
        realign(mixed[2:], keep.cuda())
    with pytest.raises(ValueError, match="but keep is"):
        rebuild(ids.cuda(), keep, 0, backend)
    with pytest.raises(ValueError, match="but draft is on cpu"):
        accept(logits.cuda(), draft, backend)
    assert_same_memory(mixed, kv)
