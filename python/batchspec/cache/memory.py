"""The tensors of a cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from batchspec.cache.addresses import Addresses, Block

IDLE_BYTES = 256 << 20  # the most keys and values, and the most state, that a cache keeps between calls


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

    def block(self, rows: int, columns: int) -> Block:
        return Block((rows, self.number, columns, self.dim), self.dtype, self.device)

    def empty(self, rows: int, columns: int) -> Tensor:
        return self.block(rows, columns).empty()


class Memory:
    """`[rows, H, columns, D]` tensors. Graphs hold their addresses, so under graphs it outlives its cache.

    Between calls it keeps small tensors, and of large ones only the addresses.
    """

    def __init__(self, lasting: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self.states: list[Tensor] = []  # of layers that do not attend: `[layers, slots, ...]`
        self.size = self.last_size = (0, 0)  # rows and columns; now, and when it last held any
        self.last_slots = 0
        self.version = object()  # another whenever a graph must be captured again
        self._lasting = lasting
        self._addresses = Addresses()
        self._known: dict[str, list[object]] = {}  # where this version has the tensors, and the states

    @property
    def nbytes(self) -> int:
        return _nbytes(self.tensors) + _nbytes(self.states)

    def allocate(self, heads: list[Heads], rows: int, columns: int) -> None:
        """The old content is lost."""
        self.tensors = self._allocate("tensors", [kind.block(rows, columns) for kind in heads])
        self.size = self.last_size = rows, columns

    def add_rows(self, heads: list[Heads], rows: int) -> None:
        """A tensor at a time, so that little more than the new size is ever held."""
        held, columns = self.size
        for i, larger in enumerate(self._make("tensors", [kind.block(rows, columns) for kind in heads])):
            larger[:held] = self.tensors[i]
            self.tensors[i] = larger
        self._settle("tensors", self.tensors)
        self.size = self.last_size = rows, columns

    def allocate_states(self, blocks: list[Block]) -> None:
        """The old content is lost."""
        self.states = self._allocate("states", blocks)
        self.last_slots = blocks[0].shape[1] if blocks else 0

    def follow_stream(self) -> None:
        """Call it before each round, which may come from another thread with a stream of its own."""
        self._addresses.follow_stream()

    def close(self) -> None:
        with self._addresses.unmapping_afterwards():
            if not self._lasting or _nbytes(self.tensors) > IDLE_BYTES:
                self.tensors, self.size = [], (0, 0)
            if not self._lasting or _nbytes(self.states) > IDLE_BYTES:
                self.states = []

    def _make(self, part: str, blocks: list[Block]) -> Iterator[Tensor]:
        large = self._lasting and _nbytes(blocks) > IDLE_BYTES
        for i, block in enumerate(blocks):
            yield self._addresses.empty((part, i), block, mapped=large)

    def _allocate(self, part: str, blocks: list[Block]) -> list[Tensor]:
        """torch's allocator often hands out the old blocks, but in another order."""
        tensors, known = list(self._make(part, blocks)), self._known.get(part, [])
        by_address = {_address(tensor): tensor for tensor in tensors}
        if by_address.keys() == set(known):
            tensors = [by_address[address] for address in known]
        self._settle(part, tensors)
        return tensors

    def _settle(self, part: str, tensors: list[Tensor]) -> None:
        if (addresses := list(map(_address, tensors))) != self._known.get(part, []):
            self._known[part], self.version = addresses, object()


def _nbytes(parts: Sequence[Tensor | Block]) -> int:
    return sum(part.nbytes for part in parts)


def _address(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.device
