"""Capturing device work as a CUDA graph, and telling beforehand whether that can succeed."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
        # One for good, since cuBLAS never frees the workspace that it takes for each stream.
        self._stream = torch.cuda.Stream(device)
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """`torch.cuda.graph` would also empty the allocator's cache, which is the caller's too."""
        # A pool dies with its last graph, such as one whose capture failed, and cannot be named again.
        sibling = next(iter(self._graphs), None)
        with _undisturbed(), torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            graph, before = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self._device)
            graph.capture_begin(sibling and sibling.pool(), capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
            grown = max(0, torch.cuda.memory_reserved(self._device) - before)
        self.nbytes = grown + (self.nbytes if sibling else 0)
        self._graphs.add(graph)
        return graph.replay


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
            masked = any(index is not None and index.dtype == torch.bool for index in args[1])
            return f"a shape depends on its data ({name})" if masked else None
        if torch.Tag.dynamic_output_shape in func.tags:
            return f"a shape depends on its data ({name})"
        # On the host, a constant without dimensions cannot be told from a scalar argument.
        made = name == "lift_fresh" and (args[0].dim() or not args[0].is_cpu)
        copied = name in ("_to_copy", "copy_") and any(tensor.device != self._device for tensor in tensors)
        if made or copied:
            return f"it copies between the host and the device ({name})"
        if "grouped_mm" in name and args[0].is_cuda:
            native = torch.cuda.get_device_capability(self._device)[0] in (9, 10)
            if args[0].dtype != torch.bfloat16 or not native:
                return 'its experts copy offsets to the host; try experts_implementation="batched_mm"'
        return None


class _Reads(TorchFunctionMode):
    """These two reach no dispatcher."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy) and args[0].device == self._screen._device:
            self._screen.finding = self._screen.finding or f"it reads a value on the host ({func.__name__})"
        return func(*args, **kwargs or {})
