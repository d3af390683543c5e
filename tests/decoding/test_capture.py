"""The real capture code, on a model of how each torch release keeps pools, workspaces and generators."""

import gc
import itertools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.torch_version import TorchVersion

from batchspec.runtime import capture as module
from batchspec.runtime.capture import CudaCapture

DEVICE = torch.device("cpu", 0)


class Generator:
    def __init__(self, device=None, state=None):
        self.state = state or {"claimed": False}

    def seed(self):
        pass

    def graphsafe_get_state(self):
        return Generator(state=self.state)

    def graphsafe_set_state(self, other):
        self.state = other.state


class Cuda:
    def __init__(self, release):
        self.release, self.generator, self.log = TorchVersion(release), Generator(), []
        self.users, self.routed = Counter(), set()  # by pool
        self.workspaces = {}  # by stream: the pool in which it lies
        self.stream = self.capturing = None

    @contextmanager
    def on(self, stream):
        self.stream = stream
        yield

    def matmul(self):
        """Notes whether its workspace lies in the pool of its own graph."""
        pool = self.capturing.handle
        self.log.append("own" if self.workspaces.setdefault(self.stream, pool) == pool else "foreign")

    def fail(self, when="end"):
        self.capturing.fails = when

    def clear_workspaces(self):
        self.log.append("clear")
        self.workspaces.clear()

    def stop_routing(self, device, pool):
        if pool not in self.routed:
            raise RuntimeError("not recording")
        self.routed.remove(pool)

    def release_pool(self, device, pool):
        self.users[pool] -= 1


class Graph:
    def __init__(self, cuda):
        self.cuda, self.fails, self.ended = cuda, None, False

    def capture_begin(self, pool, capture_error_mode):
        cuda = self.cuda
        assert not cuda.capturing and not gc.isenabled()
        self.handle, self.stream, self.state, cuda.capturing = pool, cuda.stream, cuda.generator.state, self
        self.state["claimed"] = cuda.release < "2.13"
        cuda.users[pool] += 1
        cuda.routed.add(pool)

    def capture_end(self):
        self.cuda.capturing = None
        if self.fails != "end" or self.cuda.release >= "2.13":
            self.cuda.routed.remove(self.handle)
        if self.fails != "end":
            self.ended, self.state["claimed"] = True, False
        if self.fails:
            raise RuntimeError("a previous error")

    def pool(self):
        if not self.ended:
            raise RuntimeError("no successful capture")
        return self.handle

    def replay(self):
        return self.handle

    def __del__(self):
        if self.ended or self.cuda.release >= "2.14":
            self.cuda.users[self.handle] -= 1
            if self.cuda.release >= "2.12":
                self.cuda.workspaces.pop(self.stream, None)


@pytest.fixture(params=["2.11.0+cu128", "2.13.0+cu130", "2.14.1"])
def cuda(request, monkeypatch):
    cuda, streams = Cuda(request.param), itertools.cycle(range(32))
    for owner, name, value in [
        (module, "_WORKSPACE_POOLS", {}),
        (torch, "__version__", cuda.release),
        (torch, "Generator", Generator),
        (torch.cuda, "default_generators", [cuda.generator]),
        (torch.cuda, "CUDAGraph", lambda: Graph(cuda)),
        (torch.cuda, "graph_pool_handle", itertools.count().__next__),
        (torch.cuda, "memory_reserved", lambda device: 0),
        (torch.cuda, "empty_cache", lambda: cuda.log.append(("empty", +cuda.users))),
        (torch.cuda, "device", lambda device: nullcontext()),
        (torch.cuda, "Stream", lambda device, priority: next(streams)),
        (torch.cuda, "stream", cuda.on),
        (torch._C, "_cuda_endAllocateToPool", cuda.stop_routing),
        (torch._C, "_cuda_releasePool", cuda.release_pool),
        (torch._C, "_cuda_clearCublasWorkspaces", cuda.clear_workspaces),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    return cuda


def test_captures_take_turns_with_the_garbage_collector_off(cuda):
    with ThreadPoolExecutor(3) as threads:
        replays = threads.map(lambda _: CudaCapture(DEVICE).capture(lambda: time.sleep(0.005)), range(3))
        assert {replay() for replay in replays} == {0, 1, 2}
    assert gc.isenabled()


def test_a_pool_outlives_its_graphs(cuda):
    capture = CudaCapture(DEVICE)
    assert [capture.capture(list)() for _ in range(2)] == [0, 0]
    assert cuda.users == {0: 1}


def test_no_graph_points_into_the_workspace_of_another_pool(cuda):
    first = CudaCapture(DEVICE)
    kept = [first.capture(cuda.matmul)]
    for _ in range(31):
        CudaCapture(DEVICE).capture(cuda.matmul)
    assert "clear" not in cuda.log  # which reaches the caller's workspaces too
    for capture in (CudaCapture(DEVICE), first, first):  # these two pools have one stream
        kept.append(capture.capture(cuda.matmul))
    assert Counter(cuda.log) == Counter(own=35, clear=2 if cuda.release < "2.12" else 0)


@pytest.mark.parametrize("when", ["end", "instantiation"])
def test_a_broken_capture_raises_its_cause_and_releases_its_pool_once(cuda, when):
    capture = CudaCapture(DEVICE)
    earlier = capture.capture(list)

    def work():
        cuda.fail(when)
        raise ValueError("the cause")

    with pytest.raises(ValueError, match="the cause"):
        capture.capture(work)
    assert cuda.users == {earlier(): 1} and not cuda.routed
    assert gc.isenabled() and not cuda.generator.state["claimed"]
    assert capture.capture(list)() != earlier()


def test_other_threads_keep_the_default_generator_during_a_capture(cuda):
    state, seen = cuda.generator.state, []
    CudaCapture(DEVICE).capture(lambda: seen.append((cuda.generator.state is state, state["claimed"])))
    assert seen == [(True, False)] and cuda.generator.state is state


def test_a_capture_without_memory_tries_again_with_its_pool_and_the_cache_freed(cuda):
    def work():
        if not cuda.log:
            raise torch.OutOfMemoryError

    assert CudaCapture(DEVICE).capture(work)() == 1
    assert cuda.log == [("empty", {})]


@pytest.mark.gpu
def test_another_thread_draws_its_usual_numbers_during_a_real_capture():
    x = torch.ones(8, device="cuda")
    torch.cuda.manual_seed(0)
    wanted, found = torch.rand(8, device="cuda"), []
    torch.cuda.manual_seed(0)

    def work():
        x.add_(1)
        with ThreadPoolExecutor(1) as thread:
            found.append(thread.submit(torch.rand, 8, device="cuda").result())

    CudaCapture(x.device).capture(work)
    assert torch.equal(found[0], wanted)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_real_broken_capture_gives_its_memory_back():
    capture, size = CudaCapture(torch.empty(0, device="cuda").device), 256 << 20
    torch.ones(1, dtype=torch.uint8, device="cuda")[0].item()  # loads the kernel
    before = torch.cuda.memory_reserved()
    with pytest.raises(RuntimeError):
        capture.capture(lambda: torch.ones(size, dtype=torch.uint8, device="cuda")[0].item())
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + size // 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_broken_capture_leaves_the_process_usable():
    x = torch.ones(8, 8, device="cuda")
    capture, out = CudaCapture(x.device), x @ x
    earlier = capture.capture(lambda: out.copy_(x @ x))
    with pytest.raises(RuntimeError):
        capture.capture(lambda: x.sum().item())
    assert torch.rand(8, device="cuda").sum().item() > 0
    torch.cuda.empty_cache()
    later = capture.capture(lambda: out.add_(x @ x))
    earlier()
    later()
    assert out.unique().tolist() == [16]
