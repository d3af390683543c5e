"""The aligned layout: a left-padded rectangle under the model's own attention, realigned in place."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from batchspec.cache.base import KVCache
from batchspec.cache.rectangle import Rectangle
from batchspec.engine.sequence import Sequence
from batchspec.model.facts import ModelFacts
from batchspec.stats import Meter
from specdec_kernels.transfer import upload

_SLACK = 64  # spare columns, which let the rectangle drift right for a while before it must move back
_WASTE = 0.125  # the share of a prefill forward that may be filler


class AlignedCache(KVCache):
    def __init__(self, model: ModelFacts, module: nn.Module, backend: str, meter: Meter) -> None:
        super().__init__(model, meter)
        self._module = module
        self._rectangle = Rectangle(model, self._cached, backend, meter.stats)

    def release(self, row: Sequence) -> None:
        super().release(row)
        self._rectangle.places.pop(row, None)

    def close(self) -> None:
        self._rectangle.buffers.clear()

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for buffer in self._rectangle.buffers.values())

    def bytes_needed(self, rows: list[Sequence]) -> int:
        return len(rows) * self._columns(rows) * self._rectangle.token_bytes

    def _columns(self, rows: list[Sequence]) -> int:
        return (max(map(self._full_length, rows)) // _SLACK + 2) * _SLACK

    def _forward(self, feeds: dict[Sequence, list[int]], wanted: list[int], draft: Tensor | None) -> Tensor:
        # All rows must begin their wanted tokens in one column. A draft model often lacks one more token in
        # some rows; feeding the others a cached token again spares it a forward.
        extra = {row: len(feed) - count for (row, feed), count in zip(feeds.items(), wanted, strict=True)}
        lead = int(
            1 in extra.values() and all(0 < self.num_cached(r) + extra[r] < len(r.tokens) for r in feeds)
        )
        if backlog := {row: feeds[row][: count - lead] for row, count in extra.items() if count > lead}:
            with self._meter.stage("prefill"):
                self._prefill(backlog)
        for row, count in extra.items():
            if count < lead:
                self._cached[row] -= 1
                feeds[row].insert(0, min(row.tokens[self._cached[row]], self.model.vocab_size - 1))
            else:
                del feeds[row][: count - lead]
        return self._run(feeds, draft, max(wanted))

    def _prefill(self, backlog: dict[Sequence, list[int]]) -> None:
        """Feed the longest backlog with those others that are nearly as long, a chunk at a time."""
        while backlog:
            order = sorted(backlog, key=lambda row: -len(backlog[row]))
            longest, real = len(backlog[order[0]]), 0
            group: list[Sequence] = []
            for row in order:
                real += len(backlog[row])
                if group and real < (1 - _WASTE) * longest * (len(group) + 1):
                    break
                group.append(row)
            step = max(1, self._chunk // len(group))
            while feeds := {row: backlog[row][:step] for row in group if row in backlog}:
                self._run(feeds, None, 1)
                for row in feeds:
                    del backlog[row][:step]
                    if not backlog[row]:
                        del backlog[row]

    def _run(self, feeds: dict[Sequence, list[int]], draft: Tensor | None, num_logits: int) -> Tensor:
        """One forward. Shorter feeds end in filler, which causality hides and the next round drops."""
        rectangle, room = self._rectangle, max(map(len, feeds.values()))
        if len(feeds) > 1 and max(map(self.num_cached, feeds)) + room >= self.model.max_length:
            return self._run_apart(feeds, draft, num_logits)
        with self._meter.stage("realign"):
            columns = max(self._columns(self._live), max(map(self.num_cached, feeds)) + room)
            if rectangle.slots < len(self._live) or rectangle.columns < columns:
                rectangle.resize(len(self._live), columns)
            rows, windows, mask = rectangle.arrange(list(feeds), room)

        ids, positions = [], []
        for row in rows:
            feed, cached = feeds[row], self.num_cached(row)
            ids.append(feed + [0] * (room - len(feed)))
            # Filler repeats the last position, since the next may lie past the model's context.
            positions.append([cached + min(j, len(feed) - 1) for j in range(room)])
            self._cached[row] = cached + len(feed)
        inputs = torch.cat(
            [torch.tensor(ids), torch.tensor(positions), mask, mask.new_ones(len(rows), room)], 1
        )
        inputs = upload(inputs, self.model.device)

        layers = [_Window(*pair, mask.shape[1]) for pair in zip(windows[::2], windows[1::2], strict=True)]
        logits = self.model.logits(
            self._module,
            input_ids=self._resolve(inputs[:, :room].contiguous(), draft),
            position_ids=inputs[:, room : 2 * room].contiguous(),
            attention_mask=inputs[:, 2 * room :].contiguous(),
            logits_to_keep=num_logits,
            cache=Cache(layers=layers),
        )[:, -num_logits:]
        if rows != list(feeds):
            logits = logits[upload(torch.tensor([rows.index(row) for row in feeds]), logits.device)]
        return logits

    def _run_apart(self, feeds: dict[Sequence, list[int]], draft: Tensor | None, num_logits: int) -> Tensor:
        """For a rectangle that filler would make wider than the context, where some models' masks end."""
        skipped = max(map(len, feeds.values())) - num_logits
        parts = [self._run({row: feed}, draft, max(len(feed) - skipped, 1))[0] for row, feed in feeds.items()]
        return nn.utils.rnn.pad_sequence(parts, batch_first=True)


class _Window(CacheLayerMixin):
    """One layer's view of the rectangle for one forward. It never slides: the mask applies any window."""

    is_sliding = False

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._length = length

    def lazy_initialization(self, *args: Any) -> None:
        """The buffers already exist."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self._length :] = keys
        self.values[:, :, self._length :] = values
        self._length = self.keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return -1
