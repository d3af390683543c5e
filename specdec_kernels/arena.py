"""Memory for weights on the system's large pages, from which they stream faster."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 1 << 28  # of addresses: only the pages that are written take memory
_LINE = 64


class Arena:
    """Lays CPU tensors end to end, so that small ones share large pages. A chunk goes with its last one."""

    def __init__(self) -> None:
        self._chunk: mmap.mmap | None = None
        self._used = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if not hasattr(mmap, "MADV_HUGEPAGE"):
            return torch.empty(shape, dtype=dtype, device="cpu")
        count = math.prod(shape)
        size = -(-count * dtype.itemsize // _LINE) * _LINE
        if self._chunk is None or self._used + size > len(self._chunk):
            self._chunk, self._used = mmap.mmap(-1, max(size, _CHUNK_BYTES), mmap.MAP_PRIVATE), 0
            with contextlib.suppress(OSError):  # from a kernel that has no large pages
                self._chunk.madvise(mmap.MADV_HUGEPAGE)
        self._used += size
        return torch.frombuffer(self._chunk, dtype=dtype, count=count, offset=self._used - size).view(shape)
