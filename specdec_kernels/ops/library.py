"""Registration under `torch.ops.specdec_kernels`."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("specdec_kernels", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Register an op. `torch.library.custom_op` would cost several times as much per call."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema)
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"specdec_kernels::{name}", fake, lib=_LIBRARY)
    op: Callable[..., Any] = getattr(torch.ops.specdec_kernels, name).default
    return op
