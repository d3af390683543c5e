"""The math functions that torch's own kernels call on the device, and so round as they do.

The interpreter has none of them. Its device is the CPU, so there they are torch's.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


def _function(name: str) -> Callable[[tl.tensor], tl.tensor]:
    if not triton.knobs.runtime.interpret:
        compiled: Callable[[tl.tensor], tl.tensor] = getattr(libdevice, name)
        return compiled

    def interpreted(x: tl.tensor) -> tl.tensor:
        handle = x.handle.clone()
        handle.data = getattr(torch, name)(torch.from_numpy(handle.data)).numpy()
        return tl.tensor(handle, x.type)

    return interpreted


exp, log, log1p, rsqrt, tanh = map(_function, ("exp", "log", "log1p", "rsqrt", "tanh"))
