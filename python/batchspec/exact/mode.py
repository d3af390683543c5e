"""Runs torch code so that a row's bits depend on neither the other rows nor the thread count."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from batchspec.exact import ops

Function = Callable[..., Any]

_ELEMENTWISE = (
    *("silu", "gelu", "mish", "elu", "selu", "celu", "softplus", "logsigmoid", "hardswish", "hardsigmoid"),
    *("sigmoid", "tanh", "erf", "erfc", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos"),
    *("sqrt", "addcmul", "addcdiv", "lerp", "__rpow__"),
)
_ROWWISE: dict[str, Function] = {
    "sum": ops.total,
    "nansum": ops.nansum,
    "mean": ops.mean,
    "var": ops.var,
    "norm": ops.norm,
    "logsumexp": ops.logsumexp,
    "softmax": ops.softmax,
    "log_softmax": ops.log_softmax,
    "cumsum": ops.cumsum,
    "sort": ops.sort,
    "topk": ops.topk,
    "rms_norm": ops.rms_norm,
}
_PRODUCTS: dict[str, Function] = {
    "linear": ops.linear,
    "addmm": ops.addmm,
    "matmul": ops.matmul,
    "__matmul__": ops.matmul,
    "mm": ops.matmul,
    "bmm": ops.matmul,
}


class Invariant(TorchFunctionMode):
    """Within it, and on this thread only, torch functions give way to their stand-ins."""

    def __init__(self, backend: str = "auto") -> None:
        super().__init__()
        self._stand_ins = _stand_ins(backend)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._stand_ins and (result := self._replace(func, args, kwargs)) is not None:
            return result
        return func(*args, **kwargs)

    def _replace(self, func: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not args or kwargs.get("out") is not None:
            return None
        try:
            return self._stand_ins[func](*args, **kwargs)
        except TypeError:  # a spelling that the stand-in lacks, which the audit then reports
            return None


def run_under(mode: Invariant, copy: nn.Module) -> None:
    """Makes every call of a module copy, its hooks included, run under the mode."""
    call = copy._call_impl

    def call_under_mode(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return call(*args, **kwargs)

    copy.__dict__["_call_impl"] = call_under_mode


@functools.cache
def _stand_ins(backend: str) -> dict[Function, Function]:
    table: dict[Function, Function] = {nn.functional.layer_norm: ops.layer_norm}
    for names, wrapper in (
        (_ELEMENTWISE, ops.elementwise),
        (("pow", "__pow__"), _power),
        (("rsqrt",), _inverse_root),
        (("add", "sub"), _scaled_sum),
    ):
        for name in names:
            table |= {f: functools.partial(wrapper, f) for f in _spellings(name) + _spellings(f"{name}_")}
    for name, function in _ROWWISE.items():
        table |= dict.fromkeys(_spellings(name), function)
    for name, function in _PRODUCTS.items():
        table |= dict.fromkeys(_spellings(name), functools.partial(function, backend))
    return table


def _spellings(name: str) -> list[Function]:
    return [getattr(home, name) for home in (torch, Tensor, nn.functional) if hasattr(home, name)]


def _power(function: Function, *args: Any, **kwargs: Any) -> Any:
    is_one_product = isinstance(args[-1], int | float) and args[-1] == 2
    return function(*args, **kwargs) if is_one_product else ops.elementwise(function, *args, **kwargs)


def _inverse_root(function: Function, x: Tensor) -> Tensor:
    """In fp32 both loops take a correctly rounded root and quotient. Every RMS norm comes this way."""
    result: Tensor = function(x) if x.dtype == torch.float32 else ops.elementwise(function, x)
    return result


def _scaled_sum(function: Function, *args: Any, **kwargs: Any) -> Any:
    """With `alpha`, only the vector body is sure to fuse the product into the sum."""
    return ops.elementwise(function, *args, **kwargs) if "alpha" in kwargs else None
