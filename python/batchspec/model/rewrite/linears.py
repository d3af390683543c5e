"""Routes the linear layers of a module copy through the batch-invariant op."""

import functools
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor, nn

from batchspec.model.rewrite.clone import free_forward
from batchspec.model.weights.copy import weight_of
from specdec_kernels import linear
from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_memory


def use_linear_op(copy: nn.Module, backend: str, always: bool, rows: int | None = None) -> None:
    """Sends products to the op: `always`, or else at the sizes where that is the faster choice.

    With `rows` the choice is made once, for that many.
    """
    for module in copy.modules():
        weight, name = weight_of(module), free_forward(module)
        if weight is None or name is None or "bias" not in module._parameters:  # pruning takes it out
            continue
        bias, kernels = module._parameters["bias"], select(backend, "linear", weight.device)
        if always or (rows is not None and kernels.is_faster(rows, weight)):
            module.__dict__[name] = _through_op(weight, bias, backend)
        elif rows is None and kernels.is_faster(1, weight) and _is_plain(bias, weight):
            module.__dict__[name] = _where_faster(weight, bias, kernels)


def _through_op(weight: Tensor, bias: Tensor | None, backend: str) -> Callable[[Tensor], Tensor]:
    return lambda x: linear(x, weight, bias, backend)


def _is_plain(bias: Tensor | None, weight: Tensor) -> bool:
    wanted = (weight.shape[:1], (1,), weight.dtype, weight.device)
    return bias is None or (bias.shape, bias.stride(), bias.dtype, bias.device) == wanted


def _where_faster(weight: Tensor, bias: Tensor | None, kernels: ModuleType) -> Callable[[Tensor], Tensor]:
    """Calls the kernel itself. Going through the op would add a tenth to a small model's forward."""
    for name, tensor in (("a weight", weight), ("a bias", bias)):
        if tensor is not None:
            check_memory(name, tensor)
    wanted = depth, _, _ = weight.shape[1], weight.dtype, weight.device
    run, is_faster = kernels.linear, functools.cache(lambda rows: kernels.is_faster(rows, weight))

    def forward(x: Tensor) -> Tensor:
        if (x.shape[-1], x.dtype, x.device) == wanted and is_faster(x.numel() // depth):
            result: Tensor = run(x.contiguous(), weight, bias)
            return result
        return torch.nn.functional.linear(x, weight, bias)

    return forward
