"""Routes the linear layers of a module copy through the batch-invariant op."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from specdec_kernels import linear
from specdec_kernels.backends import select
from specdec_kernels.ops.linear import DTYPES


def weight_of(module: nn.Module) -> Tensor | None:
    """The `[N, K]` weight of a layer that is nothing but a matrix product; None for any other module."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    weight = module._parameters.get("weight")
    if type(weight) is not nn.Parameter or weight.dtype not in DTYPES or weight.is_meta:
        return None
    return weight.t() if type(module) is Conv1D else weight


def use_linear_op(copy: nn.Module, backend: str, always: bool, rows: int | None = None) -> None:
    """Unless `always`, a product goes to the op only at the sizes where that is the faster choice.

    Compiled code cannot choose at each call, so with `rows` the choice is made once, for that many.
    """
    for module in copy.modules():
        weight = weight_of(module)
        # Under accelerate's hooks the layer's own forward has moved to `_old_forward`.
        name = "_old_forward" if "_hf_hook" in module.__dict__ else "forward"
        if weight is None or (name == "forward" and name in module.__dict__):
            continue
        is_faster = None if always else getattr(select(backend, "linear", weight.device), "is_faster", _never)
        if is_faster is not None and rows is not None:
            is_faster = None if is_faster(rows, weight) else _never
        if is_faster is not _never:
            module.__dict__[name] = _forward(weight, module._parameters["bias"], backend, is_faster)


def _never(rows: int, weight: Tensor) -> bool:
    return False


def _forward(
    weight: Tensor, bias: Tensor | None, backend: str, is_faster: Callable[[int, Tensor], bool] | None
) -> Callable[[Tensor], Tensor]:
    def forward(x: Tensor) -> Tensor:
        if is_faster is None or (x.dtype == weight.dtype and is_faster(x.numel() // weight.shape[1], weight)):
            return linear(x, weight, bias, backend)
        return torch.nn.functional.linear(x, weight, bias)

    return forward
