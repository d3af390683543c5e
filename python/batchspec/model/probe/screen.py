"""Finds out, in an eager run, whether a graph could capture some work."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchspec.model.forward.left_padded import is_constant

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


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
    """Watches what reaches no dispatcher, or does not look like a copy there when the device is the CPU."""

    def __init__(self, screen: Screen) -> None:
        super().__init__()
        self._screen = screen

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        screen, kwargs = self._screen, kwargs or {}
        if func in (Tensor.tolist, Tensor.numpy) and args[0].device == screen._device:
            screen.finding = screen.finding or f"it reads a value on the host ({func.__name__})"
        if is_constant(func, args, kwargs) and kwargs["device"] == screen._device:
            screen.finding = screen.finding or "it copies between the host and the device (tensor)"
        return func(*args, **kwargs)
