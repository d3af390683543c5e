"""Drafts a whole block in one forward, for DFlash. Entry i of the cache comes from the target's state i."""

from torch import Tensor

from batchspec.cache.batch import Batch, Span
from batchspec.cache.pages import SIZE
from batchspec.cache.row import Row
from batchspec.drafters.heads.proposer import HeadProposer, joined, packed, padded
from batchspec.runtime.step import Step
from batchspec.sampling.sequence import Sequence


class BlockProposer(HeadProposer):
    lookahead = 0

    def _most(self, row: Row) -> int:
        return self._network.block_size - 1 if self._is_current(row) else 0

    def _append(self, spans: list[Span], hidden: Tensor, is_decode: bool) -> None:
        """Writes the keys and values straight to their pages, since the context attends to nothing."""
        batch = self._cache.batch({span.row: [0] * span.length for span in spans})
        tokens = [
            (span.offset + i, span.position + i, n)
            for n, span in enumerate(spans)
            for i in range(span.length)
        ]

        def function(plans: list[Tensor], hidden: Tensor) -> tuple[Tensor, ...]:
            layout, (sources, positions, rows) = packed(batch.unpack(plans[0], hidden[:0])), plans[1:]
            numbers, slots = layout.batch.table[:, 3:][rows, positions // SIZE].long(), positions % SIZE
            for pages, entries in zip(
                layout.pages, self._network.context(hidden[sources], positions), strict=True
            ):
                pages[numbers, :, slots] = entries
            return (entries,)  # something to check a graph by

        parts: list[Batch | Step | list[int]] = [
            batch,
            *(padded([*column], batch.num_logits) for column in zip(*tokens, strict=True)),
        ]
        self._run(joined("draft's context", is_decode or None, function, parts, batch.addresses), hidden)

    def _drafting(self, rows: list[Sequence], width: int) -> tuple[Step, list[Tensor]]:
        """Runs the whole block, as in training, and scores only the wanted positions."""
        block, size = self._network.block_size, self._padded(len(rows))
        batch = self._cache.batch(
            {row: [row.tokens[-1], *[self._network.mask_token_id] * (block - 1)] for row in rows}
        )
        guess = self._guess(rows, 0, size, width)
        logits_indices = [i * block + 1 + ahead for i in range(len(rows)) for ahead in range(width)]

        def function(plans: list[Tensor]) -> tuple[Tensor, ...]:
            inputs = batch.unpack(plans[0], plans[0][:0])
            logits = self._network(inputs.ids[0], inputs.positions[0], self._pages(inputs), plans[1])
            return (guess.function(plans[2], logits)[0].view(size, width),)

        parts: list[Batch | Step | list[int]] = [batch, padded(logits_indices, size * width), guess]
        return joined("draft", width, function, parts, batch.addresses), []
