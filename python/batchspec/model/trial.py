"""The last check of a model under a cache layout, before it is trusted with a prompt."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.engine.sequence import Sequence
from batchspec.model.clone import clone
from batchspec.model.facts import ModelFacts
from batchspec.model.survey import check_logits


@dataclass
class Trial:
    """Two uneven rows, a rejected draft and a second round, against a plain forward of one row alone."""

    facts: ModelFacts
    module: Any

    @functools.cached_property
    def _tokens(self) -> list[int]:
        count = min(12, self.facts.max_length - 1)
        return [(self.facts.vocab_size // 3 + 7 * i) % self.facts.vocab_size for i in range(count)]

    @functools.cached_property
    def _expected(self) -> Tensor:
        ids = torch.tensor([self._tokens[:-4]], device=self.facts.device)
        return self.facts.logits(clone(self.module), input_ids=ids, attention_mask=torch.ones_like(ids))[0]

    def run(self, cache: KVCache) -> None:
        tokens, limit = self._tokens, self.facts.max_length
        other = Sequence(0, tokens[::-1][:-3], 1, min(limit, 16))
        row = Sequence(1, tokens[:-9] or tokens[:1], 1, min(limit, 16))
        cache.reserve([other, row])
        cache.forward([other, row], torch.tensor([[0, 0], [0, 0]]), [1, 2], every_position=True)
        other.tokens += [0, 0]
        row.tokens.append(tokens[len(row.tokens)])
        cache.roll_back(row)
        first, draft = len(row.tokens) - 1, tokens[len(row.tokens) : -4]
        drafts = torch.tensor([draft, draft], dtype=torch.int64)
        found = cache.forward([other, row], drafts, [0, len(draft)], every_position=True)[1]
        cache.close()
        check_logits("in a batch", found, self._expected[first:], self.facts, self.module)
