"""The tensors of a cache."""

from typing import NamedTuple

import torch
from torch import Tensor

IDLE_BYTES = 256 << 20  # the most that a cache keeps between calls, for its graphs' sake


class Heads(NamedTuple):
    """The keys, or the values, of one layer."""

    number: int
    dim: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, states: Tensor) -> "Heads":
        return cls(states.shape[1], states.shape[3], states.dtype, states.device)

    @property
    def token_bytes(self) -> int:
        return self.number * self.dim * self.dtype.itemsize

    def empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty((rows, self.number, columns, self.dim), dtype=self.dtype, device=self.device)


class Memory:
    """`[rows, H, columns, D]` tensors. Graphs hold their addresses, so under graphs it outlives its cache."""

    def __init__(self, lasting: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.states: list[Tensor] = []  # of layers that do not attend, in shapes of their own
        self.size = self.last_size = (0, 0)  # rows and columns; now, and when it last held any
        self.version = object()  # another whenever a graph must be captured again
        self._lasting = lasting
        self._addresses: list[object] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.tensors, *self.states))

    def allocate(self, heads: list[Heads], rows: int, columns: int) -> None:
        """The old content is lost. An allocator often hands out the old blocks, but in another order."""
        self.tensors = [kind.empty(rows, columns) for kind in heads]
        by_address = {_address(tensor): tensor for tensor in self.tensors}
        if by_address.keys() == set(self._addresses):
            self.tensors = [by_address[address] for address in self._addresses]
        self._settle(rows, columns)

    def add_rows(self, heads: list[Heads], rows: int) -> None:
        """A tensor at a time, so that little more than the new size is ever held."""
        held, columns = self.size
        for i, kind in enumerate(heads):
            larger = kind.empty(rows, columns)
            larger[:held] = self.tensors[i]
            self.tensors[i] = larger
        self._settle(rows, columns)

    def keep_states(self, states: list[Tensor]) -> None:
        self.states, self.version = states, object()

    def close(self) -> None:
        if not self._lasting or self.nbytes > IDLE_BYTES:
            self.tensors, self.states, self.size = [], [], (0, 0)

    def _settle(self, rows: int, columns: int) -> None:
        self.size = self.last_size = rows, columns
        if (addresses := list(map(_address, self.tensors))) != self._addresses:
            self._addresses, self.version = addresses, object()


def _address(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device
