"""Checks that several ops share. Native kernels trust what passes them."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

_Extent = tuple[int, tuple[int, ...], tuple[int, ...], int]  # address, shape, strides, bytes per element


def check_tensor(name: str, tensor: Tensor, dims: str) -> None:
    """`dims` names the dimensions, as in "B, S"."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dim() != dims.count(",") + 1:
        raise ValueError(f"{name} must have shape [{dims}], not {list(tensor.shape)}")
    if tensor.is_meta or tensor.layout != torch.strided or tensor.is_quantized:
        raise ValueError(f"{name} must be a dense tensor on a device with memory")


def check_cache(kv: Sequence[Tensor]) -> list[Tensor]:
    """The tensors as a list, once they are known to share B and S."""
    if isinstance(kv, Tensor) and kv.dim() != 5:
        raise TypeError("kv must be a sequence of [B, H, S, D] tensors, not one tensor")
    tensors = list(kv)
    for i, tensor in enumerate(tensors):
        check_tensor(f"kv[{i}]", tensor, "B, H, S, D")
        if tensor.shape[::2] != tensors[0].shape[::2]:
            shapes = f"{list(tensor.shape)} and {list(tensors[0].shape)}"
            raise ValueError(f"kv[{i}] and kv[0] must have the same B and S, but have shapes {shapes}")
    return [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors]


def by_device(kv: list[Tensor]) -> dict[torch.device, list[Tensor]]:
    """The tensors that have elements, by device, once no two elements are known to share memory."""
    groups: dict[torch.device, dict[int, Tensor]] = {}
    for i, tensor in enumerate(kv):
        if tensor.numel():
            groups.setdefault(tensor.device, {})[i] = tensor
    for group in groups.values():
        extents = tuple((t.data_ptr(), t.shape, t.stride(), t.element_size()) for t in group.values())
        if clash := find_overlap(extents):
            first, second = (list(group)[i] for i in clash)
            if first == second:
                raise ValueError(f"kv[{first}] is expanded or overlaps itself; clone it first")
            raise ValueError(f"kv[{first}] and kv[{second}] share memory; clone one of them first")
    return {device: list(group.values()) for device, group in groups.items()}


@functools.lru_cache(maxsize=64)
def find_overlap(extents: tuple[_Extent, ...]) -> tuple[int, int] | None:
    """Two tensors that share a byte, or one twice if it overlaps itself. Interleaved views do not overlap."""
    spans = []
    for i, (address, shape, strides, itemsize) in enumerate(extents):
        reach = 1
        for stride, size in sorted(zip(strides, shape, strict=True)):
            if size > 1 and stride < reach:
                return i, i
            reach += (size - 1) * stride
        spans.append((address, address + reach * itemsize, i))
    spans.sort()
    for n, (_, end, i) in enumerate(spans):
        for begin, _, j in spans[n + 1 :]:
            if begin >= end:
                break
            if np.shares_memory(_outline(*extents[i]), _outline(*extents[j])):
                return min(i, j), max(i, j)
    return None


def _outline(address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> np.ndarray:
    """An array with a tensor's addresses, for numpy's overlap solver. It must never be read."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple(stride * itemsize for stride in strides),
        "typestr": f"|V{itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
