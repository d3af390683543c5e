"""What the heads' proposers share: a paged cache with an entry for each position that the target has read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.base import Batch, Row, Span
from batchspec.cache.packing import Packed
from batchspec.cache.pages import SIZE, Page
from batchspec.cache.queue import Input, Later
from batchspec.cache.ragged import RaggedCache
from batchspec.drafters.proposer import Draft, Proposer
from batchspec.model.forward.packed import Attending
from batchspec.runtime.graphs import Eager, Step
from batchspec.runtime.runner import Output
from specdec_kernels import ragged_attention

# `Sampler.guess`: from rows, the tokens so far, a padded size and a width to a step from logits to tokens.
Guess = Callable[[Any, int, int, int], Step]


@dataclass(eq=False)
class HeadCache(RaggedCache):
    """A row needs one page more than the target's: a draft may run past its end."""

    lookahead: int = field(kw_only=True)  # the later tokens that an entry depends on

    def _page_key(self, row: Row, index: int, end: int) -> tuple[Page, tuple[int, ...]]:
        parent, tokens = super()._page_key(row, index, end)
        if self.lookahead:
            following = row.tokens[index * SIZE + 1 : (index + 1) * SIZE + 1]
            tokens = tuple(token << 32 | after for token, after in zip(tokens, following, strict=False))
        return parent, tokens

    def _full_length(self, row: Row) -> int:
        return row.max_length - 1 + SIZE


class Paged(Attending):
    """One forward's pages, for our own layers as well as transformers'."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, causal: bool = True) -> Tensor:
        keys, values, window = self.layers[self.calls]
        self.calls += 1
        batch = self.batches[query.device]
        return ragged_attention(
            query, key, value, keys, values, batch, self.backend, window=window, causal=causal
        )


class HeadProposer(Proposer):
    """It caches the target's states as they come, so it never has a backlog, and keeps none of them.

    A row gets no draft in its first round, in which the target has yet to read its prompt.
    """

    def __init__(self, network: Any, cache: HeadCache, graphs: Eager, guess: Guess, backend: str) -> None:
        self.caches = [cache]
        self._network, self._cache, self._graphs, self._guess = network, cache, graphs, guess
        self._backend, self._windows = backend, [layer.window for layer in network.attention]
        self._unverified: tuple[Batch, Later[Tensor]] | None = None

    def propose(self, rows: Sequence[Row], counts: list[int]) -> Draft:
        counts = [min(count, self._most(row)) for row, count in zip(rows, counts, strict=True)]
        if not (able := [i for i, count in enumerate(counts) if count]):
            return Draft.empty(len(rows))
        going, size = [rows[i] for i in able], self._padded(len(rows))
        step, *inputs = self._drafting(going, max(counts))
        self._cache.roll_back(going)  # even accepted tokens get their entries from the target's states
        places = np.zeros((2, size), dtype=np.int64)  # of each row among those that draft, and its count
        places[0, able], places[1, : len(rows)] = range(len(able)), counts

        def spread(plan: Tensor, tokens: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            unasked = torch.arange(tokens.shape[1], device=plan.device) >= plan[size:, None]
            return (tokens[plan[:size]].masked_fill_(unasked, -1),)

        tokens = self._defer(step.then(Step(step.name, size, spread, places.ravel())), *inputs)
        return Draft(tokens.then(lambda padded: padded[: len(counts)]), counts)

    def read(self, batch: Batch, output: Output) -> None:
        hidden = output.hidden.then(lambda states: states[0])
        if any(span.position + span.length >= len(span.row.tokens) for span in batch.spans):
            self._unverified = batch, hidden
        else:
            self._take_in(batch, hidden)

    def observe(self, rows: Sequence[Row], accepted: list[int]) -> None:
        unverified, self._unverified = self._unverified, None
        if unverified:
            self._take_in(*unverified)

    def shareable(self, row: Row) -> int:
        self._cache.adopt(row)
        return self._cache.num_cached(row)

    def _most(self, row: Row) -> int:
        """The tokens that it can draft for the row now."""
        raise NotImplementedError

    def _drafting(self, rows: list[Row], width: int) -> tuple[Any, ...]:
        """A step whose result is `width` tokens for each row, and its inputs."""
        raise NotImplementedError

    def _append(self, spans: list[Span], hidden: Later[Tensor], steady: bool) -> None:
        """Give the cache entries for these spans of the target's states."""
        raise NotImplementedError

    def _take_in(self, batch: Batch, hidden: Later[Tensor]) -> None:
        """Leaves out rejected drafts, and what the row already has from another."""
        spans = []
        for row, position, length, offset in batch.spans:
            first, end = self._cache.num_cached(row), min(position + length, len(row.tokens) - 1)
            if position <= first < end:
                spans.append(Span(row, first, end - first, offset + first - position))
        if spans:
            self._append(spans, hidden, batch.steady)
            self._cache.roll_back([span.row for span in spans])  # which lets other rows find the entries

    def _is_current(self, row: Row) -> bool:
        """A prompt of one token has no entry to wait for, but a head is not trained without any."""
        return 0 < self._cache.num_cached(row) == len(row.tokens) - 1

    def _padded(self, size: int) -> int:
        return self._cache.pad(size) if self._cache.pad else size

    def _pages(self, inputs: Packed) -> Paged:
        layers = list(zip(inputs.pages[::2], inputs.pages[1::2], self._windows, strict=True))
        return Paged(layers, {inputs.ids.device: inputs.batch}, self._backend, drops_softcap=False)

    def _defer(self, step: Step, *inputs: Input) -> Later[Tensor]:
        uncast = torch.autocast(self._graphs.device.type, enabled=False)  # the pages have one dtype
        return self._graphs.defer(step._replace(function=uncast(step.function)), *inputs)


def joined(name: str, key: Any, function: Any, parts: list[Any], addresses: object) -> Step:
    """A step whose function gets the plans of these parts, which are arrays, batches and steps, as a list."""
    plans = [np.asarray(getattr(part, "plan", part), dtype=np.int64) for part in parts]
    keys = [part.shape if isinstance(part, Batch) else part.key for part in parts if hasattr(part, "plan")]
    sizes = tuple(map(len, plans))

    def whole(plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = function(plan.split(sizes), *inputs)
        return results

    key = None if key is None or None in keys else (key, sizes, *keys)
    return Step(name, key, whole, np.concatenate(plans), addresses)


def padded(values: Sequence[int], size: int) -> list[int]:
    """Padding repeats the first value."""
    return [*values, *[values[0]] * (size - len(values))]
