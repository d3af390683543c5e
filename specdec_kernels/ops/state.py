"""Layers that carry a state from token to token, run on packed rows so that drafts can be taken back.

A row's state lives in a slot, and only firm tokens change it. A draft token leaves an entry in the slot's
journal instead. Later drafts read the state through the journal, and `roll_back_state` applies the entries
that were accepted. A token's bits are the same by either route.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_tensor, find_overlap
from specdec_kernels.ops.library import define
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.transfer import upload


class StateRow(NamedTuple):
    first: int  # its first packed token
    new: int  # its tokens in this forward
    slot: int
    firm: int  # how many of the new tokens, from the first, are not drafts
    pending: int  # the entries already in its journal


@dataclass(frozen=True)
class StateBatch:
    """Make it with `plan`, once for all the layers of a forward."""

    table: Tensor  # int32 [R, 5], a `StateRow` for each row
    num_tokens: int  # upper bounds, which the ops check against their tensors
    num_slots: int
    depth: int

    @classmethod
    def plan(cls, rows: Sequence[StateRow]) -> "StateBatch":
        """Rows come in the order of their tokens. A row without new tokens is ignored."""
        end, fed = 0, [row for row in rows if row.new]
        for row in fed:
            if min(row) < 0 or row.first < end or row.firm > row.new:
                raise ValueError(f"{row} has a count out of range, or overlaps the row before it")
            if row.firm and row.pending:
                raise ValueError(f"{row} has firm tokens after drafts; roll it back first")
            end = row.first + row.new
        if len({row.slot for row in fed}) != len(fed):
            raise ValueError("slots must be distinct")
        return cls(
            torch.tensor(rows, dtype=torch.int32).reshape(len(rows), len(StateRow._fields)),
            end,
            max((row.slot + 1 for row in fed), default=0),
            max((row.pending + row.new - row.firm for row in fed), default=0),
        )

    def to(self, device: torch.device | str) -> "StateBatch":
        return replace(self, table=upload(self.table, torch.device(device)))


def entry_size(key_heads: int, heads: int, key_dim: int, value_dim: int) -> int:
    """The floats in an entry of `gated_scan`'s journal: the token's writes, then its keys and decays."""
    return heads * value_dim + key_heads * key_dim + heads


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    journal: Tensor,
    batch: StateBatch,
    backend: str = "auto",
) -> Tensor:
    """A depthwise convolution of each row's tokens with those before them, summed in fp32.

    Args:
        x: `[T, C]` in fp32, fp16 or bf16, as are the others.
        weight, bias: `[C, W]`, whose last column meets the token itself, and `[C]`.
        state: contiguous `[slots, W - 1, C]`, a row's last firm inputs. A row starts with zeros.
        journal: contiguous `[slots, depth, C]`.

    Returns:
        `[T, C]`, with zeros for tokens that belong to no row.
    """
    _check_batch(batch, x, state, journal)
    result: Tensor = _conv_op(x, weight, bias, state, journal, batch.table, backend)
    return result


def gated_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    journal: Tensor,
    batch: StateBatch,
    backend: str = "auto",
) -> Tensor:
    """For each token and head, `S = S * decay + outer(key, write)`, with the result `query @ S`.

    Without `beta` the write is `value`, as in Mamba-2. With it, it is `beta * (value - key @ S * decay)`, the
    gated delta rule. All tensors are fp32.

    Args:
        query, key: `[T, G, K]`. Each of the G serves H / G heads in a row.
        value: `[T, H, V]`.
        decay, beta: `[T, H]`.
        state: contiguous `[slots, H, K, V]`. A row starts with zeros.
        journal: contiguous `[slots, depth, entry_size(G, H, K, V)]`.

    Returns:
        `[T, H, V]`, with zeros for tokens that belong to no row.
    """
    _check_batch(batch, value, state, journal)
    result: Tensor = _scan_op(query, key, value, decay, beta, state, journal, batch.table, backend)
    return result


def roll_back_state(
    states: Sequence[Tensor],
    journals: Sequence[Tensor],
    slots: Sequence[int],
    counts: Sequence[int],
    backend: str = "auto",
) -> None:
    """Apply the first `counts[i]` entries of the journal of `slots[i]` to its state, in place, in all layers.

    `states[j]` and `journals[j]` stack the tensors of like layers along a new first dimension, whether those
    are of `causal_conv` or of `gated_scan`. Every backend gives the same bits.
    """
    _roll_back_op(list(states), list(journals), list(slots), list(counts), backend)


def _check_batch(batch: StateBatch, tokens: Tensor, state: Tensor, journal: Tensor) -> None:
    check_tensor("journal", journal, "slots, depth, E")
    needed = batch.num_tokens, batch.num_slots, batch.depth
    held = tokens.shape[0], state.shape[0], journal.shape[1]
    if any(need > have for need, have in zip(needed, held, strict=True)):
        raise ValueError(f"the batch needs {needed} tokens, slots and entries, but the tensors have {held}")


def _check_together(
    shapes: list[tuple[Tensor | None, tuple[int, ...]]], dtypes: Sequence[torch.dtype]
) -> None:
    """Each tensor has its shape, and all share a device and one of the dtypes."""
    given = [(tensor, shape) for tensor, shape in shapes if tensor is not None]
    if any(tensor.shape != shape for tensor, shape in given):
        raise ValueError(f"the shapes do not match: {[list(tensor.shape) for tensor, _ in given]}")
    first = given[0][0]
    if first.dtype not in dtypes or any(tensor.dtype != first.dtype for tensor, _ in given):
        raise TypeError(f"the tensors must share one of {dtypes}, not {[t.dtype for t, _ in given]}")
    if any(tensor.device != first.device for tensor, _ in given):
        raise ValueError(f"all tensors must be on {first.device}")


def _check_written(tensors: list[Tensor]) -> None:
    if not all(tensor.is_contiguous() for tensor in tensors):
        raise ValueError("states and journals must be contiguous")
    for device in {tensor.device for tensor in tensors}:
        held = (t for t in tensors if t.device == device and t.numel())
        if find_overlap(tuple((t.data_ptr(), t.shape, t.stride(), t.itemsize) for t in held)):
            raise ValueError("states and journals share memory")


def _checked_table(table: Tensor, device: torch.device) -> Tensor:
    if table.dtype != torch.int32 or table.shape[1:] != (len(StateRow._fields),) or table.device != device:
        raise ValueError(f"the batch's table must be int32 [R, 5] on {device}")
    return table.contiguous()


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    journal: Tensor,
    table: Tensor,
    backend: str,
) -> Tensor:
    check_tensor("weight", weight, "C, W")
    (channels, width), (slots, depth, _) = weight.shape, journal.shape
    shapes: list[tuple[Tensor | None, tuple[int, ...]]] = [(x, (len(x), channels)), (bias, (channels,))]
    shapes += [(weight, (channels, width)), (state, (slots, width - 1, channels))]
    _check_together([*shapes, (journal, (slots, depth, channels))], DTYPES)
    _check_written([state, journal])
    bias, table = None if bias is None else bias.contiguous(), _checked_table(table, x.device)
    kernels = select(backend, "state", x.device)
    result: Tensor = kernels.convolve(x.contiguous(), weight.contiguous(), bias, state, journal, table)
    torch.autograd.graph.increment_version((state, journal))
    return result


def _scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    journal: Tensor,
    table: Tensor,
    backend: str,
) -> Tensor:
    check_tensor("key", key, "T, G, K")
    check_tensor("state", state, "slots, H, K, V")
    (tokens, key_heads, _), (slots, heads, key_dim, value_dim) = key.shape, state.shape
    if 0 in (key_heads, heads, key_dim, value_dim) or heads % key_heads:
        raise ValueError(f"key {list(key.shape)} and state {list(state.shape)} do not match")
    shapes: list[tuple[Tensor | None, tuple[int, ...]]] = [
        *((tensor, (tokens, key_heads, key_dim)) for tensor in (query, key)),
        *((tensor, (tokens, heads)) for tensor in (decay, beta)),
        (value, (tokens, heads, value_dim)),
        (state, state.shape),
        (journal, (slots, journal.shape[1], entry_size(key_heads, heads, key_dim, value_dim))),
    ]
    _check_together(shapes, [torch.float32])
    _check_written([state, journal])
    inputs = [None if tensor is None else tensor.contiguous() for tensor in (query, key, value, decay, beta)]
    table = _checked_table(table, value.device)
    result: Tensor = select(backend, "state", value.device).scan(*inputs, state, journal, table)
    torch.autograd.graph.increment_version((state, journal))
    return result


def _key_heads(state: Tensor, journal: Tensor) -> int:
    """Checks a pair of stacks. Returns the G of a scan's, or 0 for a convolution's."""
    check_tensor("a journal", journal, "L, slots, depth, E")
    layers, slots, _, size = journal.shape
    if state.dim() == 4:
        _check_together([(state, (layers, slots, state.shape[2], size)), (journal, journal.shape)], DTYPES)
        return 0
    check_tensor("a state that is not a convolution's", state, "L, slots, H, K, V")
    heads, key_dim, value_dim = state.shape[2:]
    key_heads, rest = divmod(size - entry_size(0, heads, key_dim, value_dim), max(key_dim, 1))
    if 0 in state.shape[2:] or rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"a journal of {list(journal.shape)} does not suit a state of {list(state.shape)}")
    _check_together([(state, (layers, slots, *state.shape[2:])), (journal, journal.shape)], [torch.float32])
    return key_heads


def _roll_back(
    states: list[Tensor], journals: list[Tensor], slots: list[int], counts: list[int], backend: str
) -> None:
    if len(states) != len(journals) or len(slots) != len(counts):
        raise ValueError("each state needs a journal, and each slot a count")
    if len(set(slots)) != len(slots) or min(slots + counts, default=0) < 0:
        raise ValueError("slots must be distinct, and neither they nor counts negative")
    stacks = [(*pair, _key_heads(*pair)) for pair in zip(states, journals, strict=True)]
    _check_written(states + journals)
    for journal in journals:
        if max(slots, default=-1) >= journal.shape[1] or max(counts, default=0) > journal.shape[2]:
            raise ValueError(f"a slot or count is out of range for a journal of {list(journal.shape)}")
    backends = {state.device: select(backend, "state", state.device) for state in states}
    if not (kept := [pair for pair in zip(slots, counts, strict=True) if pair[1]]):
        return
    table = torch.tensor(kept, dtype=torch.int32, device="cpu")
    tables = {device: upload(table, device) for device in backends}
    for state, journal, key_heads in stacks:
        if key_heads:
            backends[state.device].replay(state, journal, key_heads, tables[state.device])
        else:
            backends[state.device].shift(state, journal, tables[state.device])
    torch.autograd.graph.increment_version(states)


_conv_op = define(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, Tensor(a!) state, Tensor(b!) journal, Tensor table,"
    " str backend) -> Tensor",
    _conv,
    lambda x, *_: x.new_empty(x.shape),
)
_scan_op = define(
    "gated_scan(Tensor query, Tensor key, Tensor value, Tensor decay, Tensor? beta, Tensor(a!) state,"
    " Tensor(b!) journal, Tensor table, str backend) -> Tensor",
    _scan,
    lambda query, key, value, *_: value.new_empty(value.shape),
)
_roll_back_op = define(
    "roll_back_state_(Tensor(a!)[] states, Tensor[] journals, int[] slots, int[] counts, str backend) -> ()",
    _roll_back,
    lambda *_: None,
)
