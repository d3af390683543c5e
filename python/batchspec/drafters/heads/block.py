"""Drafts a whole block in one forward, for DFlash. Entry i of the cache comes from the target's state i."""

from typing import Any

from torch import Tensor

from batchspec.cache.base import Row, Span
from batchspec.cache.pages import SIZE
from batchspec.cache.queue import Later
from batchspec.drafters.heads.proposer import HeadProposer, joined, padded


class BlockProposer(HeadProposer):
    lookahead = 0

    def _most(self, row: Row) -> int:
        return self._network.block_size - 1 if self._is_current(row) else 0

    def _append(self, spans: list[Span], hidden: Later[Tensor], steady: bool) -> None:
        """The context attends to nothing, so its keys and values go straight to their pages."""
        batch = self._cache.batch({span.row: [0] * span.length for span in spans})
        tokens = [
            (span.offset + i, span.position + i, n)
            for n, span in enumerate(spans)
            for i in range(span.length)
        ]

        def function(plans: list[Tensor], hidden: Tensor) -> tuple[Tensor, ...]:
            inputs, (sources, positions, owners) = batch.unpack(plans[0], hidden[:0]), plans[1:]
            numbers, slots = inputs.batch.table[:, 3:][owners, positions // SIZE].long(), positions % SIZE
            for pages, entries in zip(
                inputs.pages, self._network.context(hidden[sources], positions), strict=True
            ):
                pages[numbers, :, slots] = entries
            return (entries,)  # something to check a graph by

        parts = [batch, *(padded(column, batch.num_logits) for column in zip(*tokens, strict=True))]
        self._defer(joined("draft's context", steady or None, function, parts, batch.addresses), hidden)

    def _drafting(self, rows: list[Row], width: int) -> tuple[Any, ...]:
        """The block is always whole, as in training. Only the wanted positions are scored."""
        block, size = self._network.block_size, self._padded(len(rows))
        batch = self._cache.batch(
            {row: [row.tokens[-1], *[self._network.mask_token_id] * (block - 1)] for row in rows}
        )
        guess = self._guess(rows, 0, size, width)
        picks = [i * block + 1 + ahead for i in range(len(rows)) for ahead in range(width)]

        def function(plans: list[Tensor]) -> tuple[Tensor, ...]:
            inputs = batch.unpack(plans[0], plans[0][:0])
            logits = self._network(inputs.ids, inputs.positions, self._pages(inputs), plans[1])
            return (guess.function(plans[2], logits)[0].view(size, width),)

        return (
            joined("draft", width, function, [batch, padded(picks, size * width), guess], batch.addresses),
        )
