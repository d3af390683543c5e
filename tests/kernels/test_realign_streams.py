"""What only a GPU can show of the realign family: streams, graph capture, devices and whole caches."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from specdec_kernels import accept, backends, gather_rows, realign, rebuild
from tests.kernels.realign_cases import Cases

pytestmark = pytest.mark.gpu
ROWS, SLOTS, WIDTH = 4, 300, 290


@pytest.fixture(params=["cuda", "triton"])
def backend(request):
    if reason := backends.why_unusable(request.param):
        pytest.skip(reason)
    return request.param


def inputs(seed, device):
    cases = Cases(seed)
    logits = cases.logits(ROWS, 3, 1000)
    kv = [cases.bits((ROWS, 2, SLOTS, 64), torch.int16) for _ in range(6)]
    tensors = (
        cases.keep(ROWS, SLOTS, 0.8),
        cases.integers(0, 99, ROWS, SLOTS),
        logits,
        cases.draft(logits),
        *kv,
    )
    return [tensor.to(device) for tensor in tensors]


def every_op(backend, keep, ids, logits, draft, *kv):
    realigned = realign(kv, keep, backend, width=WIDTH, start=5)
    gather_rows(kv, [1, 2, 0, 0], backend)
    return [
        *kv,
        *realigned[1:],
        *rebuild(ids, keep, 0, backend, width=WIDTH),
        *accept(logits, draft, backend),
    ]


def assert_as_reference(results, seed):
    for actual, expected in zip(results, every_op("reference", *inputs(seed, "cpu")), strict=True):
        assert torch.equal(actual.cpu(), expected)


def test_a_captured_graph_replays_on_new_inputs(backend):
    static = inputs(0, "cuda")
    every_op(backend, *static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = every_op(backend, *static)
    every_op(backend, *inputs(9, "cuda"))  # other tensors must not disturb what was captured
    for seed in (1, 2):
        for tensor, values in zip(static, inputs(seed, "cpu"), strict=True):
            tensor.copy_(values)
        graph.replay()
        assert_as_reference(results, seed)


def test_work_goes_to_the_current_stream(backend):
    tensors, later = inputs(0, "cuda"), inputs(1, "cuda")
    every_op(backend, *tensors)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel in any other stream would run before the copies
        for tensor, values in zip(tensors, later, strict=True):
            tensor.copy_(values)
        assert_as_reference(every_op(backend, *tensors), 1)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_waits_or_takes_cache_sized_memory(backend):
    every_op(backend, *inputs(0, "cuda"))
    tensors = inputs(1, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = every_op(backend, *tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < tensors[-1].nbytes / 2
    assert_as_reference(results, 1)


def test_a_new_thread_can_launch(backend):
    with ThreadPoolExecutor(1) as pool:
        assert_as_reference(pool.submit(every_op, backend, *inputs(0, "cuda")).result(), 0)


def test_layers_on_two_devices(backend):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = inputs(0, "cuda:0")
    tensors[-3:] = [tensor.to("cuda:1") for tensor in tensors[-3:]]
    assert_as_reference(every_op(backend, *tensors), 0)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize(("rows", "heads", "slots", "size"), [(1, 576, 2000, 128), (16, 180, 700, 64)])
def test_a_cache_that_fills_the_device(backend, rows, heads, slots, size):
    """Warps drift apart only under load, so this is where a missing barrier would show."""
    generator = torch.Generator("cuda").manual_seed(0)
    ours = torch.randint(
        2**15, (rows, heads, slots, size), generator=generator, dtype=torch.int16, device="cuda"
    )
    theirs, cases = ours.clone(), Cases(0)
    for start in (0, 1, 2):
        keep = cases.keep(rows, slots, 0.995)
        keep[:, [0, -1]] = False
        for name, tensor in ((backend, ours), ("reference", theirs)):
            realign([tensor], keep.cuda(), name, width=slots - 2, start=start)
            gather_rows([tensor], [*range(1, rows), 0], name)
        assert torch.equal(ours, theirs)
