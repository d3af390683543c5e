"""Captures device work as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Protocol

import torch

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process
# On torch 2.11: the pool in which each stream's cuBLAS workspace may lie. Both belong to the whole process.
_WORKSPACE_POOLS: dict[torch.cuda.Stream, tuple[int, int]] = {}


class Capture(Protocol):
    nbytes: int  # of the one pool in which its graphs keep their temporaries

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """What repeats the work, on the same memory."""


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self.nbytes = 0
        self._device = device
        self._pool: _Pool | None = None
        self._noop = torch.zeros(1, device=device).zero_  # torch warns of an empty graph

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Captures as `torch.cuda.graph` does, but leaves the allocator's cache alone while it can."""
        with _undisturbed(), torch.cuda.device(self._device):
            with suppress(torch.OutOfMemoryError):
                return self._attempt(work)
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
            return self._attempt(work)

    def _attempt(self, work: Callable[[], None]) -> Callable[[], None]:
        self._pool = self._pool or _Pool(self._device, self._noop)
        self._pool.drop_foreign_workspace()
        before = torch.cuda.memory_reserved(self._device)
        try:
            graph = self._pool.record(work)
        except BaseException:
            self._pool = None  # it may be unusable
            raise
        self.nbytes += max(0, torch.cuda.memory_reserved(self._device) - before)
        return graph.replay


class _Pool:
    """The memory that graphs share for their temporaries, and the stream on which they are captured."""

    def __init__(self, device: torch.device, noop: Callable[[], object]) -> None:
        self._device, self._noop, self._handle = device, noop, torch.cuda.graph_pool_handle()
        # torch hands out the same 32 streams of a priority in turn, and few others ask for these.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._keeper = self.record(noop)  # a pool dies with its last graph, and cannot be named again

    def drop_foreign_workspace(self) -> None:
        """Frees any cuBLAS workspace that another pool left to this stream, as no graph may point into it."""
        if not _torch_before("2.12"):
            self.record(self._noop)  # dropping a graph frees its stream's workspace
        elif _WORKSPACE_POOLS.setdefault(self._stream, self._handle) != self._handle:
            # This frees every stream's, which the caller's own graphs may use. So it waits until it must.
            torch._C._cuda_clearCublasWorkspaces()
            _WORKSPACE_POOLS.clear()
            _WORKSPACE_POOLS[self._stream] = self._handle

    def record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        with torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
            with _spare_generator(self._device) if _torch_before("2.13") else nullcontext():
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # it would only say that something failed before
                    self._end(graph)
                raise
            self._end(graph)
        return graph

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # before torch 2.13, `empty_cache` would raise from now on
                torch._C._cuda_endAllocateToPool(self._device.index, self._handle)
            # Later releases, and some for ROCm, do this themselves. Twice would free live graphs' memory.
            if _torch_before("2.13.1") and not torch.version.hip and not _has_ended(graph):
                torch._C._cuda_releasePool(self._device.index, self._handle)
            raise


CAPTURES: dict[str, Callable[[torch.device], Capture]] = {"cuda": CudaCapture}  # by the type of device


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps off other captures, and the garbage collector, which could destroy a dropped decoder's graph."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


@contextmanager
def _spare_generator(device: torch.device) -> Iterator[None]:
    """Gives the default generator another state, for a capture to claim as it begins.

    Random ops on a claimed state raise in all other threads until the capture succeeds. No step has any.
    """
    default, spare = torch.cuda.default_generators[device.index], torch.Generator(device)
    spare.seed()  # another thread may draw from it meanwhile
    state = default.graphsafe_get_state()
    try:
        default.graphsafe_set_state(spare)
        yield
    finally:
        default.graphsafe_set_state(state)


def _has_ended(graph: torch.cuda.CUDAGraph) -> bool:
    """Whether its capture got so far that it will release its pool when it is dropped."""
    try:
        graph.pool()
    except RuntimeError:
        return False
    return True


def _torch_before(release: str) -> bool:
    return torch.__version__ < release  # which compares as a version, not as text
