"""A stand-in for CUDA graphs on the CPU: it records a step's ops once, and repeats them on the same memory.

Like a real graph it runs none of the step's Python again. It fails on what would break one: a value read on
the host, a shape that depends on data, an address whose memory has been freed.
"""

import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from batchspec.model.probe.screen import Screen
from batchspec.runtime.capture import CAPTURES
from specdec_kernels.cpu import linear


@contextmanager
def graphs_on_cpu() -> Iterator[None]:
    """Decoders that are made and used inside treat the CPU as a device with graphs."""
    # A real capture also sees a kernel that is called directly. This one sees only torch's ops.
    with mock.patch.dict(CAPTURES, cpu=StandIn), mock.patch.object(linear, "is_faster", lambda *_: False):
        yield


class StandIn:
    nbytes = 0

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        recording = _Recording(self._device)
        if fault := recording.watch(work):
            raise RuntimeError(f"not permitted in a capture: {fault}")
        ops = recording.ops

        def replay() -> None:
            made: dict[int, Tensor] = {}
            with _disable_current_modes():
                for func, leaves, structure, results in ops:
                    given = [
                        leaf.get(made) if isinstance(leaf, _Made | _Address) else leaf for leaf in leaves
                    ]
                    args, kwargs = tree_unflatten(given, structure)
                    made.update(zip(results, tree_leaves(func(*args, **kwargs)), strict=True))

        return replay


class _Made:
    """The result of an earlier op."""

    def __init__(self, tensor: Tensor) -> None:
        self._name = id(tensor)

    def get(self, made: dict[int, Tensor]) -> Tensor:
        return made[self._name]


class _Address:
    """Memory from outside the graph, which the graph does not keep alive."""

    def __init__(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        self._storage, self._block = weakref.ref(storage), (storage.data_ptr(), storage.nbytes())
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def get(self, made: dict[int, Tensor]) -> Tensor:
        storage = self._storage()
        if storage is None or (storage.data_ptr(), storage.nbytes()) != self._block:
            # A graph goes on working if the same block has been allocated again.
            plain = (t for t in gc.get_objects() if type(t) is Tensor and torch._C._has_storage(t))
            blocks = (tensor.untyped_storage() for tensor in plain)
            storage = next((s for s in blocks if (s.data_ptr(), s.nbytes()) == self._block), None)
            if storage is None:
                raise RuntimeError("the graph holds a stale address")
            self._storage = weakref.ref(storage)
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class _Recording(Screen):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.ops: list[Any] = []
        self._made: dict[int, Any] = {}  # kept alive, so that their ids stay distinct

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would give a compiled layer up for good. Inductor's kernels still go unrecorded."""
        return True

    def saw(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        leaves, structure = tree_flatten((args, kwargs))
        if func is not torch.ops.aten.lift_fresh.default:  # a scalar, which a kernel would take by value
            leaves = [self._name(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        results = tree_leaves(result)
        self._made.update((id(leaf), leaf) for leaf in results)
        self.ops.append((func, leaves, structure, list(map(id, results))))

    def _name(self, tensor: Tensor) -> _Made | _Address:
        return _Made(tensor) if id(tensor) in self._made else _Address(tensor)
