"""One forward: the `Batch` that the host plans, and the `Inputs` that the device makes of it."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from batchspec.cache.row import Row
from specdec_kernels import RaggedBatch
from specdec_kernels.ops.state import StateBatch

MAX_DECODE_TOKENS = 16  # the most new tokens of a row in a decode batch


class Packed(NamedTuple):
    """The ragged layout: all rows' tokens lie one after another. Padding belongs to no row."""

    pages: list[Tensor]  # each attention's keys, then its values
    batch: RaggedBatch
    logits_indices: Tensor  # the tokens whose logits are wanted


class LeftPadded(NamedTuple):
    """The aligned layout: N new columns of a rectangle. Shorter rows end in filler, which causality hides."""

    kv: list[Tensor]  # [B, H, W, D]: each layer's keys, then its values
    mask: Tensor  # [B, W]
    cursor: int | Tensor  # the column of the first new token. Unless it is a tensor, it is W - N.
    num_logits: int  # the last columns, whose logits are wanted
    num_drafts: int  # the last columns, which may be rejected
    order: Tensor | None  # the rows that logits are wanted for, unless that is all in order


class States(NamedTuple):
    """What the convolutions and scans of a hybrid model read and write."""

    layers: list[tuple[Tensor, Tensor]]  # each state and its journal, in calling order
    batch: StateBatch
    prompts: Tensor  # for each row of the batch, how many of its new tokens belong to its prompt


class Residuals(NamedTuple):
    """What some tokens add to the outputs of the first L layers."""

    mask: Tensor  # of the ids' shape: which tokens
    values: Tensor  # [L, those tokens, D]


class Inputs(NamedTuple):
    ids: Tensor  # [1, T] if packed, [B, N] if left-padded
    positions: Tensor  # of the same shape, after any axes that the model's positions have
    layout: Packed | LeftPadded
    is_decode: bool = False
    states: States | None = None
    embeddings: Tensor | None = None  # [*ids.shape, D]. If given, the model reads these and not the ids.
    residuals: Residuals | None = None
    bidirectional: bool = False  # each new token also sees the later ones


class Span(NamedTuple):
    """The tokens that one row brings to a forward, drafts included."""

    row: Row
    position: int  # of the first, in the row
    length: int
    offset: int  # of the first, among all the tokens of the forward


class Batch(NamedTuple):
    rows: Sequence[Row]
    extents: np.ndarray  # [3, rows]: the other fields of their spans
    plan: np.ndarray  # int64: all that the device must be told
    unpack: Callable[[Tensor, Tensor], Inputs]  # from the plan on the device, and the flat draft
    scored: tuple[int, int]  # the rows, and the positions of each, whose logits are wanted
    num_logits: int  # those and their padding
    shape: Hashable = None  # equal for padded batches that differ only in `plan`; None for the others
    addresses: Hashable = None  # of the memory that `unpack` points into
    is_decode: bool = False  # it is padded, and no row brings more than `MAX_DECODE_TOKENS`

    @property
    def spans(self) -> list[Span]:
        return list(map(Span, self.rows, *self.extents.tolist()))

    @property
    def logits_offsets(self) -> list[int]:
        """Where each row's logits begin among all. A packed batch that scores every token has no padding."""
        rows, width = self.scored
        return [i * width if rows == len(self.rows) else span.offset for i, span in enumerate(self.spans)]


def resolve(ids: Tensor, draft: Tensor, vocab_size: int) -> Tensor:
    """Replaces each negative id `~i` by the draft's i-th token, clamped to the vocabulary.

    A plan names draft tokens by their place, because they may never have left the device.
    """
    if not len(draft):
        return ids
    return ids.where(ids >= 0, draft.take((~ids).clamp_(min=0))).clamp_(0, vocab_size - 1)
