"""Registration under `torch.ops.specdec_kernels`, behind the checks that make a tensor's address safe."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from specdec_kernels.ops.checks import check_memory

_LIBRARY = torch.library.Library("specdec_kernels", "DEF")


def define(
    schema: str, run: Callable[..., Any], fake: Callable[..., Any], bytewise: bool = False
) -> Callable[..., Any]:
    """Register an op. `torch.library.custom_op` would cost several times as much per call.

    A `bytewise` op takes misaligned tensors on the CPU, and in a list on any device.
    """
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    op = getattr(torch.ops.specdec_kernels, name).default
    places = [(i, each.name) for i, each in enumerate(op._schema.arguments) if "Tensor" in str(each.type)]

    def checked(*arguments: Any) -> Any:
        for place, label in places:
            argument = arguments[place] if place < len(arguments) else None  # a default is not passed
            if type(argument) is list:
                for i, item in enumerate(argument):
                    if item is not None:
                        check_memory(f"{label}[{i}]", item)
            elif argument is not None:
                check_memory(label, argument)
                if argument.data_ptr() % argument.itemsize and not (bytewise and argument.is_cpu):
                    raise ValueError(f"{label} must be aligned to its element size")
        return run(*arguments)

    def checked_fake(*arguments: Any) -> Any:
        """One meta tensor among real ones sends a call here, where it would get uninitialised memory."""
        items = [item for each in arguments for item in (each if isinstance(each, list) else [each])]
        if len({item.is_meta for item in items if isinstance(item, Tensor)}) > 1:
            raise ValueError(f"each tensor of {name} must be a dense tensor on a device with memory")
        return fake(*arguments)

    _LIBRARY.impl(name, checked, "CompositeExplicitAutograd")
    torch.library.register_fake(f"specdec_kernels::{name}", checked_fake, lib=_LIBRARY)
    registered: Callable[..., Any] = op
    return registered
