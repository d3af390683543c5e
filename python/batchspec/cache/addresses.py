"""Tensors whose memory goes back to CUDA's driver when they are dropped, while their addresses are kept."""

import ctypes
import functools
import logging
import math
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_int, c_size_t, c_uint64
from typing import NamedTuple

import torch
from torch import Tensor

_log = logging.getLogger("batchspec")
_PINNED, _ON_DEVICE, _READ_WRITE, _OUT_OF_MEMORY = 1, 1, 3, 2  # from cuda.h
_ZERO = c_uint64(0)  # ctypes would pass a bare 0 in 32 bits


class Block(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


class Addresses:
    """Where the driver cannot serve, torch's allocator does."""

    def __init__(self) -> None:
        self._drivers: dict[torch.device, _Driver] = {}
        self._ranges: dict[Hashable, _Range] = {}
        self._warned = False

    def empty(self, name: Hashable, block: Block, mapped: bool) -> Tensor:
        """If `mapped`, where the last tensor of this name was, if that was as large and no view is left."""
        if _is_gpu(block.device) and block.device not in self._drivers:
            self._drivers[block.device] = _Driver(block.device)
        if mapped and block.nbytes and block.device in self._drivers:
            try:
                return self._mapped(name, block).view(block.dtype).view(block.shape)
            except (OSError, AttributeError, RuntimeError) as error:  # no library, an old one, or a refusal
                if not self._warned:
                    _log.warning("CUDA graphs may be captured again in each call: %s", str(error))
                self._warned = True
        return block.empty()

    def follow_stream(self) -> None:
        """Work that is queued next comes after earlier work on the tensors, and before their unmapping."""
        for driver in self._drivers.values():
            stream = torch.cuda.current_stream(driver.device)
            if stream.cuda_stream != driver.stream.cuda_stream:
                stream.wait_stream(driver.stream)
                driver.stream = stream

    @contextmanager
    def unmapping_afterwards(self) -> Iterator[None]:
        """For dropping many tensors. That takes a while, and Python ignores a Ctrl-C in a finalizer."""
        places = list(self._ranges.values())
        try:
            for place in places:
                place.lingers = True
            yield
        finally:
            for place in places:
                place.lingers = False
        for place in places:
            place.tidy()

    def _mapped(self, name: Hashable, block: Block) -> Tensor:
        if torch.version.hip or torch.cuda.get_per_process_memory_fraction(block.device) < 1:
            raise RuntimeError("the cache stays in torch's allocator on ROCm, and under a memory fraction")
        with suppress(torch.OutOfMemoryError):
            return self._range(name, block).map()
        torch.cuda.empty_cache()  # the default budget counts it as free
        return self._range(name, block).map()

    def _range(self, name: Hashable, block: Block) -> "_Range":
        driver, old = self._drivers[block.device], self._ranges.get(name)
        if not old or old.mapped or (old.driver, old.nbytes) != (driver, block.nbytes):
            self._ranges[name] = _Range(driver, block.nbytes)
        return self._ranges[name]


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


class _Driver:
    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.current_stream(device)
        self.properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, device.index or 0)  # a CUmemAllocationProp
        self.access = (c_int * 3)(_ON_DEVICE, device.index or 0, _READ_WRITE)  # a CUmemAccessDesc

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL("libcuda.so.1")

    def __call__(self, name: str, *arguments: object) -> None:
        if code := getattr(self._library, name)(*arguments):
            kind = torch.OutOfMemoryError if code == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with CUDA error {code}")

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Waiting also gives a new thread its context. To wait for the whole device would end any capture."""
        with torch.cuda.device(self.device):
            self.stream.synchronize()
            yield


class _Range:
    def __init__(self, driver: _Driver, nbytes: int) -> None:
        self.driver, self.nbytes = driver, nbytes
        self.mapped = self.leased = self.lingers = False
        self.start, unit = c_uint64(), c_size_t()
        with driver.idle():
            driver("cuMemGetAllocationGranularity", byref(unit), driver.properties, 0)
            self._size = c_size_t(-(-nbytes // unit.value) * unit.value)
            driver("cuMemAddressReserve", byref(self.start), self._size, unit, _ZERO, _ZERO)

    def map(self) -> Tensor:
        driver, handle = self.driver, c_uint64()
        with driver.idle():
            driver("cuMemCreate", byref(handle), self._size, driver.properties, _ZERO)
            try:
                driver("cuMemMap", self.start, self._size, _ZERO, handle, _ZERO)
                lease, self.mapped, self.leased = _Lease(self), True, True
            finally:
                driver("cuMemRelease", handle)  # the memory lasts as long as its mapping
            driver("cuMemSetAccess", self.start, self._size, driver.access, c_size_t(1))
            return torch.as_tensor(lease, device=driver.device)

    def tidy(self) -> None:
        """Unmap what no tensor uses. The driver itself would not wait for the kernels that did."""
        if self.mapped and not (self.leased or self.lingers):
            with suppress(RuntimeError), self.driver.idle():  # after a kernel's fault, every call fails
                self.driver("cuMemUnmap", self.start, self._size)
                self.mapped = False

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.start and not exiting():
            self.leased = self.lingers = False  # Ctrl-C may have cut its lease's finalizer short
            self.tidy()
            with suppress(RuntimeError), self.driver.idle():
                self.driver("cuMemAddressFree", self.start, self._size)


class _Lease:
    """torch holds it for as long as any view of the tensor lives."""

    def __init__(self, place: _Range) -> None:
        self._range, data = place, (place.start.value, False)
        self.__cuda_array_interface__ = {
            "shape": (place.nbytes,),
            "typestr": "|u1",
            "data": data,
            "version": 2,
        }

    def __del__(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not exiting():
            self._range.leased = False
            self._range.tidy()
