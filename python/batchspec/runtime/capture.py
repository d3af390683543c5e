"""Capturing device work as a CUDA graph, and telling beforehand whether that can succeed."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_CAPTURING = threading.Lock()  # torch allows one capture at a time in a process
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Capture(Protocol):
    nbytes: int  # of the one pool in which its graphs keep their temporaries

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """What repeats the work, on the same memory."""


class CudaCapture:
    def __init__(self, device: torch.device) -> None:
        self.nbytes = 0
        self._device = device
        self._pool: _Pool | None = None
        self._trifle = torch.zeros(1, device=device).zero_  # torch warns of an empty graph

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`torch.cuda.graph` would always empty the allocator's cache, which is the caller's too."""
        with _undisturbed(), torch.cuda.device(self._device):
            with suppress(torch.OutOfMemoryError):
                return self._attempt(work)
            torch.cuda.empty_cache()  # which the allocator cannot do for itself during a capture
            return self._attempt(work)

    def _attempt(self, work: Callable[[], None]) -> Callable[[], None]:
        self._pool = self._pool or _Pool(self._device, self._trifle)
        # cuBLAS has a workspace for each stream, and a graph must not point into one that another pool owns.
        # Where torch ever frees that, it does so when a graph of the stream is dropped, as this one is.
        self._pool.record(self._trifle)
        before = torch.cuda.memory_reserved(self._device)
        try:
            graph = self._pool.record(work)
        except BaseException:
            # The pool may be unusable. And in torch 2.11, random ops raise until a capture succeeds.
            self._pool = None
            self._pool = _Pool(self._device, self._trifle)
            raise
        self.nbytes += max(0, torch.cuda.memory_reserved(self._device) - before)
        return graph.replay


class _Pool:
    """The memory that graphs share for their temporaries, and the stream on which they are captured."""

    def __init__(self, device: torch.device, trifle: Callable[[], object]) -> None:
        self._device, self._handle = device, torch.cuda.graph_pool_handle()
        # torch hands out the same 32 streams of a priority in turn, and few others ask for these.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._keeper = self.record(trifle)  # a pool dies with its last graph, and cannot be named again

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
    """A capture fails if the garbage collector destroys a graph meanwhile, such as a dropped decoder's."""
    with _CAPTURING:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Screen(TorchDispatchMode):
    """Notes the first thing in an eager run that would break a capture. A broken one can harm the process."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.finding: str | None = None
        self._device = device

    def watch(self, work: Callable[[], object]) -> str | None:
        with _Reads(self), self:
            work()
        return self.finding

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(_COMPOSITE) and not func.has_kernel_for_dispatch_key("CPU"):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        result = func(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        if any(tensor.device == self._device for tensor in tensors):
            self.finding = self.finding or self._fault(func, args, tensors)
        self.saw(func, args, kwargs, result)
        return result

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """For a subclass that wants each op."""

    def _fault(self, func: Any, args: Any, tensors: list[Tensor]) -> str | None:
        name = func.overloadpacket.__name__
        if torch.Tag.data_dependent_output in func.tags:
            return f"it reads a value on the host ({name})"
        if name in ("index", "index_put", "index_put_"):
            if any(index is not None and index.dtype == torch.bool for index in args[1]):
                return f"a shape depends on its data ({name})"
            # These ops upload their indices and values themselves, even a number.
            uploads = any(tensor.device != self._device for tensor in tensors)
            return f"it copies between the host and the device ({name})" if uploads else None
        if torch.Tag.dynamic_output_shape in func.tags:
            return f"a shape depends on its data ({name})"
        # On the host, a constant without dimensions cannot be told from a scalar argument.
        made = name == "lift_fresh" and (args[0].dim() or not args[0].is_cpu)
        copied = name in ("_to_copy", "copy_") and any(tensor.device != self._device for tensor in tensors)
        if made or copied:
            return f"it copies between the host and the device ({name})"
        return why_not_grouped(args[0]) if "grouped_mm" in name else None


def why_not_grouped(operand: Tensor) -> str | None:
    """What keeps a grouped matrix product out of a graph."""
    if not operand.is_cuda:
        return None
    native = not torch.version.hip and torch.cuda.get_device_capability(operand.device)[0] in (9, 10)
    if native and operand.dtype == torch.bfloat16:
        return None
    return 'its experts copy offsets to the host; try experts_implementation="batched_mm"'


class _Reads(TorchFunctionMode):
    """What reaches no dispatcher, or does not look like a copy there when the device is the CPU."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        screen, kwargs = self._screen, kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy) and args[0].device == screen._device:
            screen.finding = screen.finding or f"it reads a value on the host ({func.__name__})"
        if _is_constant(func, args, kwargs) and kwargs["device"] == screen._device:
            screen.finding = screen.finding or "it copies between the host and the device (tensor)"
        return func(*args, **kwargs)


class FilledConstants(TorchFunctionMode):
    """`torch.tensor(0.0, device=...)` is a copy from the host, which no graph can hold. A fill is not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return torch.full((), *args, **kwargs) if _is_constant(func, args, kwargs) else func(*args, **kwargs)


def _is_constant(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return func is torch.tensor and "device" in kwargs and bool(args) and type(args[0]) in (bool, int, float)
