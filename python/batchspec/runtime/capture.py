"""Captures device work as a CUDA graph."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

import torch

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process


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
        # cuBLAS has a workspace for each stream, and a graph must not point into one that another pool owns.
        # Where torch ever frees that, it does so when a graph of the stream is dropped, as this one is.
        self._pool.record(self._noop)
        before = torch.cuda.memory_reserved(self._device)
        try:
            graph = self._pool.record(work)
        except BaseException:
            # The pool may be unusable. And in torch 2.11, random ops raise until a capture succeeds.
            self._pool = None
            self._pool = _Pool(self._device, self._noop)
            raise
        self.nbytes += max(0, torch.cuda.memory_reserved(self._device) - before)
        return graph.replay


class _Pool:
    """The memory that graphs share for their temporaries, and the stream on which they are captured."""

    def __init__(self, device: torch.device, noop: Callable[[], object]) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        # torch hands out the same 32 streams of a priority in turn, and few others ask for these.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._keeper = self.record(noop)  # a pool dies with its last graph, and cannot be named again

    def record(self, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
        with torch.cuda.stream(self._stream):
            graph = torch.cuda.CUDAGraph()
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
