"""The thread-local modes of torch that bear on decoding."""

import functools
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, ParamSpec, TypeVar

import torch
from torch import overrides
from torch.utils import _device, _python_dispatch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def decoding() -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """No autograd, and plans are made on the host even where the caller has set another default device.

    Ctrl-C can strike half-way into or out of any `with`, so this also puts back every mode that the function
    found. That is why it is a decorator, and no context manager itself.
    """

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def decorated(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            on_host = torch.get_default_device().type == "cpu"  # setting it slows every operation down
            modes, device = overrides._get_current_function_mode_stack(), _device.CURRENT_DEVICE
            depth, inference = torch._C._len_torch_dispatch_stack(), None
            try:
                inference = torch._C._InferenceMode(True)  # it restores autograd's whole state, once
                inference.__enter__()
                with nullcontext() if on_host else torch.device("cpu"):
                    result = function(*args, **kwargs)
                inference.__exit__(None, None, None)
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt):  # a mode that its frames hold would end much later
                    traceback.clear_frames(error.__traceback__)
                if inference is not None:
                    inference.__exit__(None, None, None)
                while torch._C._len_torch_dispatch_stack() > depth:
                    _python_dispatch._pop_mode()
                while torch._C._len_torch_function_stack():
                    overrides._pop_mode()
                for mode in modes:
                    overrides._push_mode(mode)
                _device.CURRENT_DEVICE = device
                raise
            return result

        return decorated

    return decorate


def autocast_dtypes() -> list[torch.dtype]:
    """Empty unless autocast is on."""
    return [torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]


def matmul_precisions() -> frozenset[str]:
    """Of fp32. `get_float32_matmul_precision` raises once they were set the newer way, as `Trainer` does."""
    backends: Any = torch.backends
    return frozenset([backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision])
