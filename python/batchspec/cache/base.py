"""What the two layouts share."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from batchspec.engine.sequence import Sequence
from batchspec.model.facts import ModelFacts
from batchspec.stats import Meter
from specdec_kernels.transfer import upload


class KVCache(ABC):
    """Between rounds a row's cache trails its tokens by at least one, whose logits the next round needs."""

    def __init__(self, model: ModelFacts, meter: Meter) -> None:
        self.model = model
        self._meter = meter
        self._cached: dict[Sequence, int] = {}
        self._live: list[Sequence] = []
        # The tokens of one forward: enough to reach the arithmetic limit, few enough to bound activations.
        self._chunk = 512 if model.device.type == "cpu" else 2048

    def forward(self, rows: list[Sequence], draft: Tensor, counts: list[int], every_position: bool) -> Tensor:
        """Feed each row the uncached part of its tokens followed by `draft[i, :counts[i]]`.

        Returns the `[B, 1, V]` logits after the last of them, or with `every_position` the
        `[B, max(counts) + 1, V]` logits from the row's last own token on, which are arbitrary past its count.
        """
        feeds, vocab_size = {}, self.model.vocab_size
        for i, (row, count) in enumerate(zip(rows, counts, strict=True)):
            cached, first = self.num_cached(row), i * draft.shape[1]
            # Only a draft model can meet a token that it does not know, and any stand-in will do for it.
            feeds[row] = [token if token < vocab_size else 0 for token in row.tokens[cached:]]
            # Draft tokens may be on the device, so the host names them by their place: see `_resolve`.
            feeds[row] += [~(first + j) for j in range(max(0, cached - len(row.tokens)), count)]
        wanted = [count + 1 if every_position else 1 for count in counts]
        return self._forward(feeds, wanted, draft if any(counts) else None)

    def num_cached(self, row: Sequence) -> int:
        return self._cached.get(row, 0)

    def roll_back(self, row: Sequence) -> None:
        """Forget the rejected drafts. What is left equals the row's tokens, since the accepted drafts do."""
        if row in self._cached:
            self._cached[row] = min(self._cached[row], len(row.tokens) - 1)

    def reserve(self, rows: list[Sequence]) -> None:
        """Learn which rows are live. Memory is taken only once a forward needs it."""
        self._live = rows

    def release(self, row: Sequence) -> None:
        self._cached.pop(row, None)

    @abstractmethod
    def close(self) -> None:
        """Give up the memory."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory held now."""

    @abstractmethod
    def bytes_needed(self, rows: list[Sequence]) -> int:
        """The memory that these rows take together at their full length."""

    @abstractmethod
    def _forward(self, feeds: dict[Sequence, list[int]], wanted: list[int], draft: Tensor | None) -> Tensor:
        """The logits of each feed's last `wanted[i]` tokens, as `[B, max(wanted), V]`."""

    def _full_length(self, row: Sequence) -> int:
        return min(row.max_length, self.model.max_length) - 1

    def _resolve(self, ids: Tensor, draft: Tensor | None) -> Tensor:
        """Replace each negative id `~i` by the draft's i-th token, clamped to the vocabulary."""
        if draft is None:
            return ids
        tokens = upload(draft, ids.device).take((~ids).clamp_(min=0))
        return torch.where(ids < 0, tokens, ids).clamp_(0, self.model.vocab_size - 1)
