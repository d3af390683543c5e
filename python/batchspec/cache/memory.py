"""The tensors of a cache."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

IDLE_BYTES = 256 << 20  # the most keys and values, and the most state, that a cache keeps between calls


class Block(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.device)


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


class Memory:
    """Holds `[rows, H, columns, D]` tensors. Where graphs point into them, it outlives its cache."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.states: list[Tensor] = []  # of layers that do not attend: `[layers, slots, ...]`
        self.size = self.last_size = (0, 0)  # rows and columns; now, and when it last held any
        self.last_slots = 0
        self.addresses: Hashable = ()  # equal whenever all tensors lie in the same places
        self.nbytes = 0

    def allocate(self, heads: list[Heads], rows: int, columns: int) -> None:
        """Replaces the tensors by new ones, without their content."""
        self.tensors = _allocate([kind.block(rows, columns) for kind in heads])
        self.size = self.last_size = rows, columns
        self._note()

    def add_rows(self, heads: list[Heads], rows: int) -> None:
        """Grows the tensors one at a time, so that little more than the new size is ever held."""
        held, columns = self.size
        for i, kind in enumerate(heads):
            larger = kind.block(rows, columns).empty()
            larger[:held] = self.tensors[i]
            self.tensors[i] = larger
        self.size = self.last_size = rows, columns
        self._note()

    def allocate_states(self, blocks: list[Block]) -> None:
        """Replaces the states by new ones, without their content."""
        self.states = _allocate(blocks)
        self.last_slots = blocks[0].shape[1] if blocks else 0
        self._note()

    def trim(self) -> None:
        """Frees what is too large to keep between calls."""
        if _nbytes(self.tensors) > IDLE_BYTES:
            self.tensors, self.size = [], (0, 0)
        if _nbytes(self.states) > IDLE_BYTES:
            self.states = []
        self._note()

    def _note(self) -> None:
        held = self.tensors + self.states
        self.addresses, self.nbytes = tuple((t.data_ptr(), t.shape) for t in held), _nbytes(held)


def _allocate(blocks: list[Block]) -> list[Tensor]:
    """Tensors of which like ones go by their address, as torch often returns old memory in another order."""
    alike: dict[Block, list[Tensor]] = defaultdict(list)
    for block in blocks:
        alike[block].append(block.empty())
    ordered = {block: iter(sorted(tensors, key=Tensor.data_ptr)) for block, tensors in alike.items()}
    return [next(ordered[block]) for block in blocks]


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
