"""Drafts token by token, for EAGLE-3 and MTP. Cache entry i reads the target's state i and token i + 1."""

from typing import Any

import torch
from torch import Tensor

from batchspec.cache.batch import Batch, Span
from batchspec.cache.row import Row
from batchspec.drafters.heads.proposer import HeadProposer, joined, packed, padded
from batchspec.runtime.step import Step
from batchspec.sampling.sequence import Sequence


class ChainProposer(HeadProposer):
    lookahead = 1

    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        # The network's output at each row's last entry, as a batch of them and the row's place in it.
        self._last: dict[Row, tuple[Tensor, int]] = {}

    def release(self, row: Sequence) -> None:
        self._last.pop(row, None)

    def _most(self, row: Row) -> int:
        return row.max_length if row in self._last and self._is_current(row) else 0

    def _append(self, spans: list[Span], hidden: Tensor, is_decode: bool) -> None:
        feeds = {row: row.tokens[first + 1 : first + 1 + length] for row, first, length, _ in spans}
        batch = self._cache.batch(feeds, [1] * len(spans))
        sources = [span.offset + i for span in spans for i in range(span.length)]

        def function(plans: list[Tensor], hidden: Tensor) -> tuple[Tensor, ...]:
            inputs, features = batch.unpack(plans[0], hidden[:0]), self._network.features(hidden[plans[1]])
            outputs = self._network(inputs.ids[0], features, inputs.positions[0], self._pages(inputs))
            return (outputs[packed(inputs).logits_indices],)

        parts: list[Batch | Step | list[int]] = [batch, padded(sources, batch.num_logits)]
        step = joined("draft's context", is_decode or None, function, parts, batch.addresses)
        last = self._run(step, hidden).clone()
        self._last |= {span.row: (last, i) for i, span in enumerate(spans)}

    def _drafting(self, rows: list[Sequence], width: int) -> tuple[Step, list[Tensor]]:
        """Drafts token by token. The first costs only the output layer, since `_append` has run the rest."""
        size, (features, places) = self._padded(len(rows)), self._gathered(rows)
        batches = [self._cache.batch({row: [0] for row in rows}) for _ in range(width - 1)]
        guesses = [self._guess(rows, ahead, size, 1) for ahead in range(width)]

        def function(plans: list[Tensor], features: Tensor) -> tuple[Tensor, ...]:
            features, tokens = features[plans[-1]], list[Tensor]()
            for ahead, guess in enumerate(guesses):
                tokens += guess.function(plans[ahead], self._network.logits(features))
                if ahead < len(batches):
                    inputs = batches[ahead].unpack(plans[width + ahead], features[:0])
                    features = self._network(tokens[-1], features, inputs.positions[0], self._pages(inputs))
            return (torch.stack(tokens, dim=1),)

        parts: list[Batch | Step | list[int]] = [*guesses, *batches, padded(places, size)]
        return joined("draft", width, function, parts, self._cache.memory.addresses), [features]

    def _gathered(self, rows: list[Sequence]) -> tuple[Tensor, list[int]]:
        """One tensor with the last outputs of these rows, and their places. Mostly it is last round's."""
        lasts = [self._last[row] for row in rows]
        if all(batch is lasts[0][0] for batch, _ in lasts):
            return lasts[0][0], [place for _, place in lasts]
        return torch.stack([batch[place] for batch, place in lasts]), list(range(len(rows)))
