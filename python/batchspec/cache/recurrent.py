"""The state of convolution and recurrent layers, beside the keys and values of either layout.

A row has one state, which no draft ever changes, and a short journal of what its drafts would do to it.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.aligned import AlignedCache
from batchspec.cache.base import KVCache
from batchspec.cache.batch import MAX_DECODE_TOKENS, Batch, Inputs, Span, States
from batchspec.cache.memory import Block
from batchspec.cache.ragged import RaggedCache
from batchspec.cache.row import Row
from specdec_kernels.ops.state import StateBatch, StateRow, roll_back_state


class State(NamedTuple):
    """What one convolution or scan keeps of a row."""

    shape: tuple[int, ...]
    entry: int  # the elements that a token adds to the journal
    dtype: torch.dtype
    device: torch.device

    @property
    def is_convolution(self) -> bool:
        return len(self.shape) == 2

    def nbytes(self, depth: int) -> int:
        return (math.prod(self.shape) + depth * self.entry) * self.dtype.itemsize

    def zeros(self, slots: int) -> tuple[Tensor, Tensor]:
        """States, and journals without room for a draft."""
        states = torch.zeros((slots, *self.shape), dtype=self.dtype, device=self.device)
        return states, states.new_empty((slots, 0, self.entry))


def journal_depth(states: Sequence[State]) -> int:
    """The longest draft with which a row takes at most three times what transformers keeps of it."""
    own = sum(state.nbytes(state.is_convolution) for state in states)  # which has one more input
    return max(n for n in range(MAX_DECODE_TOKENS + 1) if sum(state.nbytes(n) for state in states) <= 3 * own)


@dataclass(eq=False)
class RecurrentCache(KVCache):
    """Comes before a layout among a class's bases, and adds to each of its batches."""

    states: Sequence[State] = field(kw_only=True)  # in calling order
    state_backend: str = field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sharing = False  # a state belongs to the end of a row, and to no prefix of it
        self._depth = journal_depth(self.states)
        self._row_bytes = sum(state.nbytes(self._depth) for state in self.states)
        self._stacks = Counter(self.states)  # like layers share two tensors, of states and of journals
        self._slots: dict[Row, int] = {}
        # The tokens in a row's state. Its journal has the other cached ones.
        self._applied: dict[Row, int] = {}

    def bytes_needed(self, rows: Sequence[Row]) -> int:
        return super().bytes_needed(rows) + len(rows) * self._row_bytes  # type: ignore[safe-super]

    def bytes_taken(self, rows: Sequence[Row]) -> int:
        """Counts states and keys apart, since neither can use the other's idle memory."""
        held = self._capacity * self._row_bytes
        needed = len(rows) * self._row_bytes
        return max(self.bytes_needed(rows) - needed, self.nbytes - held) + max(needed, held)

    def reserve(self, rows: Sequence[Row], spare_tokens: int = 0) -> None:
        if self.token_bytes:
            # A lone row is admitted whatever is held, so the slots of finished rows must make way for it.
            idle = not self._slots and 0 < len(rows) < self._capacity
            if idle and self.bytes_taken(rows) > spare_tokens * self.token_bytes:
                self.memory.allocate_states([])
            spare_tokens -= max(len(rows), self._capacity) * self._row_bytes // self.token_bytes
        super().reserve(rows, max(0, spare_tokens))

    def limit(self, rows: Sequence[Row], counts: list[int]) -> list[int]:
        return super().limit(rows, [min(count, self._depth) for count in counts])

    def prefill(self, rows: Sequence[Row], shareable: Mapping[Row, int]) -> Batch | None:
        batch = super().prefill(rows, shareable)  # type: ignore[safe-super]
        return batch and self._with_state(batch)

    def decode(self, rows: Sequence[Row], drafts: list[range], every_position: bool = True) -> Batch:
        return self._with_state(super().decode(rows, drafts, every_position))  # type: ignore[safe-super]

    advance = KVCache.advance  # through `decode`: a layout's own shortcut would leave the states out

    def extend(self, counts: Mapping[Row, int]) -> Batch:
        return self._with_state(super().extend(counts))  # type: ignore[safe-super]

    def fork(self, source: Row, row: Row) -> None:
        super().fork(source, row)  # type: ignore[safe-super]
        self._apply({source: self.num_cached(source)})
        self._admit(row)
        for states in self.memory.states[::2]:
            states[:, self._slots[row]] = states[:, self._slots[source]]
        self._applied[row] = self._applied[source]

    def roll_back(self, rows: Sequence[Row]) -> None:
        super().roll_back(rows)
        self._apply({row: self.num_cached(row) for row in rows if row in self._slots})

    def release(self, row: Row) -> None:
        super().release(row)
        self._slots.pop(row, None)
        self._applied.pop(row, None)

    @property
    def _capacity(self) -> int:
        return self.memory.states[0].shape[1] if self.memory.states else 0

    def _with_state(self, batch: Batch) -> Batch:
        spans = sorted(batch.spans, key=lambda span: span.offset)
        for span in spans:
            if span.row not in self._slots:
                self._admit(span.row)
        self._apply({span.row: span.position for span in spans if span.position <= len(span.row.tokens)})
        # A step that is captured runs more than once, so it must leave the state alone and use only journals.
        pending = [span.position - self._applied[span.row] for span in spans]
        fits = all(count + span.length <= self._depth for count, span in zip(pending, spans, strict=True))
        shape = batch.shape if fits else None
        rows, prompts = [], []
        for span, count in zip(spans, pending, strict=True):
            committed = 0 if shape else _before(span, len(span.row.tokens))
            rows.append(StateRow(span.offset, span.length, self._slots[span.row], committed, count))
            prompts.append(_before(span, span.row.num_prompt_tokens))
            self._applied[span.row] += committed

        size = max(len(rows), batch.num_logits if shape else 0)  # which a shape fixes
        plan = np.zeros((size, len(StateRow._fields) + 1), dtype=np.int64)
        plan[: len(rows), :-1], plan[: len(rows), -1] = rows, prompts
        first, layers = len(batch.plan), self._layers()

        def unpack(plan: Tensor, draft: Tensor) -> Inputs:
            table = plan[first:].view(size, -1)
            unbounded = StateBatch(table[:, :-1].int(), 0, 0, 0)  # constant bounds stay out of a graph's key
            return batch.unpack(plan[:first], draft)._replace(states=States(layers, unbounded, table[:, -1]))

        whole = np.concatenate([batch.plan, plan.ravel()])
        return batch._replace(
            plan=whole,
            unpack=unpack,
            shape=shape,
            is_decode=bool(shape),
            addresses=self.memory.addresses,
        )

    def _apply(self, lengths: dict[Row, int]) -> None:
        """Brings these rows' states to so many tokens, and drops the rest of their journals."""
        if counts := {row: n - self._applied[row] for row, n in lengths.items() if n > self._applied[row]}:
            tensors, slots = self.memory.states, [self._slots[row] for row in counts]
            roll_back_state(tensors[::2], tensors[1::2], slots, list(counts.values()), self.state_backend)
            self._applied |= {row: lengths[row] for row in counts}

    def _admit(self, row: Row) -> None:
        held = self._capacity
        slot = min(set(range(held + 1)) - set(self._slots.values()))
        if slot == held:
            self._add_slots(held, max(held + 1, len(self._live)))
        for states in self.memory.states[::2]:
            states[:, slot].zero_()
        self._slots[row], self._applied[row] = slot, 0

    def _add_slots(self, held: int, slots: int) -> None:
        old, last = self.memory.states, self.memory.last_slots
        # Graphs know the last call's size. Where tokens take no memory, the spare ones count bytes.
        if self.nbytes + last * self._row_bytes <= self._spare_tokens * (self.token_bytes or 1):
            slots = max(slots, last)
        blocks = [
            Block((layers, slots, *shape), state.dtype, state.device)
            for state, layers in self._stacks.items()
            for shape in (state.shape, (self._depth, state.entry))
        ]
        self.memory.allocate_states(blocks)
        for before, after in zip(old, self.memory.states, strict=False):
            after[:, :held] = before

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        tensors = self.memory.states
        stacks = zip(self._stacks, tensors[::2], tensors[1::2], strict=True)
        layers = {state: zip(states, journals, strict=True) for state, states, journals in stacks}
        return [next(layers[state]) for state in self.states]


@dataclass(eq=False)
class RecurrentRaggedCache(RecurrentCache, RaggedCache):
    pass


@dataclass(eq=False)
class RecurrentAlignedCache(RecurrentCache, AlignedCache):
    refeeds = False


def _before(span: Span, end: int) -> int:
    """How many of its tokens lie before a position."""
    return max(0, min(span.length, end - span.position))
