"""What the heads' proposers share: a paged cache with an entry for each position that the target has read."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.batch import Batch, Inputs, Packed, Span
from batchspec.cache.pages import SIZE, Keys, Page
from batchspec.cache.ragged import RaggedCache
from batchspec.cache.row import Row, prefix_keys
from batchspec.drafters.proposer import Proposer
from batchspec.model.forward.packed import Attending
from batchspec.model.forward.protocol import Output
from batchspec.runtime.step import Executor, Step
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence
from specdec_kernels import ragged_attention


@dataclass(eq=False)
class HeadCache(RaggedCache):
    """A head's pages. A row needs one more than the target's, since a draft may run past its end."""

    lookahead: int = field(kw_only=True)  # the later tokens that an entry depends on

    def _page_key(self, row: Row, index: int, end: int) -> tuple[Page, Keys]:
        parent, keys = super()._page_key(row, index, end)
        if self.lookahead:
            following = prefix_keys(row, index * SIZE + 1, index * SIZE + len(keys) + 1)
            keys = tuple((key << 32) + after for key, after in zip(keys, following, strict=True))
        return parent, keys

    def _shifts(self, rows: Iterable[Row]) -> list[int]:
        """None: a head counts an image's tokens like any others."""
        return []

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

    def __init__(
        self, network: Any, cache: HeadCache, executor: Executor, sampler: Sampler, backend: str
    ) -> None:
        self.caches = (cache,)
        self._network, self._cache, self._executor, self._guess = network, cache, executor, sampler.guess
        self._backend, self._windows = backend, [layer.window for layer in network.attention]
        self._unverified: tuple[Batch, Tensor] | None = None

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        counts = [min(count, self._most(row)) for row, count in zip(rows, counts, strict=True)]
        if not (able := [i for i, count in enumerate(counts) if count]):
            return Draft.empty(len(rows))
        going, size = [rows[i] for i in able], self._padded(len(rows))
        step, inputs = self._drafting(going, max(counts))
        self._cache.roll_back(going)  # even accepted tokens get their entries from the target's states
        places = np.zeros((2, size), dtype=np.int64)  # of each row among those that draft, and its count
        places[0, able], places[1, : len(rows)] = range(len(able)), counts

        def spread(plan: Tensor, tokens: Tensor, *_: Tensor) -> tuple[Tensor, ...]:
            unasked = torch.arange(tokens.shape[1], device=plan.device) >= plan[size:, None]
            return (tokens[plan[:size]].masked_fill_(unasked, -1),)

        tokens = self._run(step.then(Step(step.name, size, spread, places.ravel())), *inputs)
        return Draft(tokens[: len(counts)], counts)

    def read(self, batch: Batch, output: Output) -> None:
        hidden = output.hidden
        assert hidden is not None
        if any(span.position + span.length >= len(span.row.tokens) for span in batch.spans):
            self._unverified = batch, hidden
        else:
            self._take_in(batch, hidden)

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        unverified, self._unverified = self._unverified, None
        if unverified:
            self._take_in(*unverified)

    def shareable(self, rows: list[Sequence]) -> Mapping[Row, int]:
        for row in rows:
            self._cache.match_prefix(row, row.max_length)
        return {row: self._cache.num_cached(row) for row in rows}

    def _most(self, row: Row) -> int:
        """The tokens that it can draft for the row now."""
        raise NotImplementedError

    def _drafting(self, rows: list[Sequence], width: int) -> tuple[Step, list[Tensor]]:
        """A step whose result is `width` tokens for each row, and its inputs."""
        raise NotImplementedError

    def _append(self, spans: list[Span], hidden: Tensor, is_decode: bool) -> None:
        """Gives the cache entries for these spans of the target's states."""
        raise NotImplementedError

    def _take_in(self, batch: Batch, hidden: Tensor) -> None:
        """Caches a forward's states, but for rejected drafts and what the row already has from another."""
        spans = []
        for row, position, length, offset in batch.spans:
            first, end = self._cache.num_cached(row), min(position + length, len(row.tokens) - 1)
            if position <= first < end:
                spans.append(Span(row, first, end - first, offset + first - position))
        if spans:
            self._append(spans, hidden, batch.is_decode)
            self._cache.roll_back([span.row for span in spans])  # which lets other rows find the entries

    def _is_current(self, row: Row) -> bool:
        """Whether the cache has all the row's entries, and at least one: no head is trained without any."""
        return 0 < self._cache.num_cached(row) == len(row.tokens) - 1

    def _padded(self, size: int) -> int:
        return self._cache.bucket(size) if self._cache.bucket else size

    def _pages(self, inputs: Inputs) -> Paged:
        pages, batch, _ = packed(inputs)
        layers = list(zip(pages[::2], pages[1::2], self._windows, strict=True))
        return Paged(layers, {inputs.ids.device: batch}, self._backend, drops_softcap=False)

    def _run(self, step: Step, *inputs: Tensor) -> Tensor:
        with torch.autocast(self._executor.device.type, enabled=False):  # the pages have one dtype
            return self._executor.run(step, *inputs)[0]


def packed(inputs: Inputs) -> Packed:
    assert isinstance(inputs.layout, Packed)
    return inputs.layout


def joined(
    name: str,
    key: Hashable,
    function: Callable[..., tuple[Tensor, ...]],
    parts: list[Batch | Step | list[int]],
    addresses: Hashable,
) -> Step:
    """A step whose function gets the plans of these parts as a list."""
    plans = [np.asarray(part if isinstance(part, list) else part.plan, dtype=np.int64) for part in parts]
    keys = [
        part.shape if isinstance(part, Batch) else part.key for part in parts if not isinstance(part, list)
    ]
    sizes = tuple(map(len, plans))

    def whole(plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        return function(plan.split(sizes), *inputs)

    key = None if key is None or None in keys else (key, sizes, *keys)
    return Step(name, key, whole, np.concatenate(plans), addresses)


def padded(values: list[int], size: int) -> list[int]:
    """The values, and then the first again up to this size."""
    return [*values, *[values[0]] * (size - len(values))]
