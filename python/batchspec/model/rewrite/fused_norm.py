"""A norm on the fused kernel, which the residual add before it or the rotation after it can take in."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from specdec_kernels.ops import fusions
from specdec_kernels.ops.linear import DTYPES


class Marked(Tensor):
    """An ordinary tensor that carries a note. Kernels take it, and ops on it give plain tensors."""

    __torch_function__ = nn.Parameter.__torch_function__


@dataclass(frozen=True)
class Kernels:
    """The backend of the fused kernels, and the kind of device that it serves."""

    backend: str
    device_type: str

    def take(self, *tensors: object) -> bool:
        """Whether these are ordinary tensors of one dtype and device that the kernels can work on."""
        plain = [x for x in tensors if isinstance(x, Marked) or type(x) is Tensor or type(x) is nn.Parameter]
        if len(plain) < len(tensors):
            return False
        (dtype, device), *others = {(tensor.dtype, tensor.device) for tensor in plain}
        return not others and dtype in DTYPES and device.type == self.device_type


@dataclass(frozen=True, eq=False)
class FusedNorm:
    """The `forward` of a norm."""

    module: nn.Module
    epsilon: float
    weighting: str
    kernels: Kernels

    @property
    def weight(self) -> Tensor:
        weight = self.module._parameters["weight"]
        assert weight is not None
        return weight

    def takes(self, x: Tensor, *others: object) -> bool:
        return self.kernels.take(x, self.weight, *others) and x.shape[-1:] == self.weight.shape

    def __call__(self, *args: Tensor, **kwargs: object) -> Tensor:
        if len(args) != 1 or not self.takes(x := args[0]):
            own: Tensor = type(self.module).forward(self.module, *args, **kwargs)
            return own
        norm, version, normed = vars(x).pop("_normed", (None, None, None))
        if norm is self and version == x._version:
            return normed
        return fusions.rms_norm(x, self.weight, self.epsilon, self.weighting, self.kernels.backend)

    def add(self, x: Tensor, residual: Tensor) -> Tensor:
        """Returns `residual + x`. Its norm comes from the same launch, and rides on it until asked for."""
        # An inference tensor has no version, by which to notice that the sum has been written to since.
        with torch.inference_mode(False), torch.no_grad():
            total, normed = fusions.add_rms_norm(
                x, residual, self.weight, self.epsilon, self.weighting, self.kernels.backend
            )
        vars(total)["_normed"] = self, total._version, normed
        return total


def fused_norm(parent: nn.Module, *names: str) -> FusedNorm | None:
    """The `forward` of the first of these children that exists, if that is a fused norm."""
    forward = getattr(first_child(parent, *names), "forward", None)
    return forward if isinstance(forward, FusedNorm) else None


def first_child(parent: nn.Module, *names: str) -> nn.Module | None:
    return next((child for name in names if (child := parent._modules.get(name)) is not None), None)
