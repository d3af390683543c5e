"""Checks that several ops share. Native kernels trust what passes them."""

import functools
import operator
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
    if not _is_dense(tensor):
        raise ValueError(f"{name} must be a dense tensor on a device with memory")


def check_memory(name: str, tensor: Tensor) -> None:
    """Every element must lie in the tensor's storage, which may have been shrunk or freed under it."""
    if not _is_dense(tensor):
        raise ValueError(f"{name} must be a dense tensor on a device with memory")
    if span := _span(tensor.shape, tensor.stride()):
        needed = (tensor.storage_offset() + span) * tensor.itemsize
        if needed > tensor.untyped_storage().nbytes():
            raise ValueError(f"{name} reaches past the end of its storage, which was resized or freed")


def check_apart(written: dict[str, Tensor], read: dict[str, Tensor | None]) -> None:
    """No tensor that a kernel writes may share a byte with any other."""
    seen: list[tuple[str, int, int]] = []
    for name, tensor in (written | read).items():
        if tensor is None:
            continue
        begin = tensor.data_ptr()
        end = begin + _span(tensor.shape, tensor.stride()) * tensor.itemsize
        for other, other_begin, other_end in seen:
            near = begin < other_end and other_begin < end
            if near and np.shares_memory(_outline(*_extent(tensor)), _outline(*_extent(written[other]))):
                raise ValueError(f"{other} and {name} share memory")
        if name in written:
            seen.append((name, begin, end))


@functools.lru_cache(maxsize=256)
def _span(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _extent(tensor: Tensor) -> _Extent:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.itemsize


def check_backend(backend: str) -> None:
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name, not {type(backend).__name__}")


def as_int(value: int) -> int:
    """`operator.index`, but a size that is symbolic under `torch.compile` stays so."""
    return value if type(value) is int or isinstance(value, torch.SymInt) else operator.index(value)


def check_cache(kv: Sequence[Tensor]) -> list[Tensor]:
    """The tensors as a list that an op can take. The op itself checks the rest, with `by_device`."""
    if isinstance(kv, Tensor) and kv.dim() != 5:
        raise TypeError("kv must be a sequence of [B, H, S, D] tensors, not one tensor")
    tensors = list(kv)
    for i, tensor in enumerate(tensors):
        if not (isinstance(tensor, Tensor) and tensor.ndim == 4 and _is_dense(tensor)):
            check_tensor(f"kv[{i}]", tensor, "B, H, S, D")
        if tensor.requires_grad:
            tensors[i] = tensor.detach()
    return tensors


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_quantized)


def by_device(kv: list[Tensor]) -> dict[torch.device, list[Tensor]]:
    """The tensors that have elements, by device, once they are known to share B and S but no memory."""
    extents = tuple(map(_extent, kv))
    groups = _checked_groups(extents, tuple([t.device for t in kv]))
    return {device: [kv[i] for i in group] for device, group in groups.items()}


@functools.lru_cache(maxsize=64)
def _checked_groups(
    extents: tuple[_Extent, ...], devices: tuple[torch.device, ...]
) -> dict[torch.device, list[int]]:
    groups: dict[torch.device, list[int]] = {}
    first = extents[0][1] if extents else ()
    for i, (address, shape, strides, itemsize) in enumerate(extents):
        if shape != first and shape[::2] != first[::2]:
            shapes = f"{list(shape)} and {list(first)}"
            raise ValueError(f"kv[{i}] and kv[0] must have the same B and S, but have shapes {shapes}")
        if address % itemsize and shape[3] > 1 and strides[3] > 1:
            raise ValueError(f"kv[{i}] has a strided last dimension, so must be aligned to its element size")
        if 0 not in shape:
            groups.setdefault(devices[i], []).append(i)
    for group in groups.values():
        if clash := find_overlap(tuple([extents[i] for i in group])):
            i, j = group[clash[0]], group[clash[1]]
            if i == j:
                raise ValueError(f"kv[{i}] is expanded or overlaps itself; clone it first")
            raise ValueError(f"kv[{i}] and kv[{j}] share memory; clone one of them first")
    return groups


def find_overlap(extents: tuple[_Extent, ...]) -> tuple[int, int] | None:
    """Two tensors that share a byte, or one twice if it overlaps itself. Interleaved views do not overlap."""
    spans = []
    for i, (address, shape, strides, itemsize) in enumerate(extents):
        reach = _reach(shape, strides)
        if reach is None:
            return i, i
        spans.append((address, address + reach * itemsize, i))
    spans.sort()
    for n, (_, end, i) in enumerate(spans):
        later = n + 1
        while later < len(spans) and spans[later][0] < end:
            j = spans[later][2]
            if np.shares_memory(_outline(*extents[i]), _outline(*extents[j])):
                return min(i, j), max(i, j)
            later += 1
    return None


@functools.lru_cache(maxsize=64)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """The elements from a tensor's first to its last; None unless each dimension clears the smaller ones."""
    reach = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < reach:
            return None
        reach += (size - 1) * stride
    return reach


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
