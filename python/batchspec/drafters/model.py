"""Drafts from a small model that keeps its KV cache across rounds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from batchspec.cache.base import KVCache, Row
from batchspec.cache.queue import Input
from batchspec.drafters.proposer import Draft, Proposer
from batchspec.runtime.graphs import Step
from batchspec.runtime.runner import Runner

# `Sampler.guess`: from rows, their draft tokens so far and a padded size to a step from logits to tokens.
Guess = Callable[[Any, int, int], Step]
# `Sampler.foregone`: the next token of each row, where that is known without a forward.
Foregone = Callable[[Any, int], list[int] | None]


class ModelProposer(Proposer):
    def __init__(
        self, cache: KVCache, runner: Runner, guess: Guess, foregone: Foregone, target_vocab_size: int
    ) -> None:
        self.caches, self._foregone = [cache], foregone
        self._cache, self._runner, self._guess, self._vocab_size = cache, runner, guess, target_vocab_size

    def propose(self, rows: Sequence[Row], counts: list[int]) -> Draft:
        """The tokens stay on the device from step to step, and the host never waits for them."""
        able = [i for i, row in enumerate(rows) if counts[i] and self._cache.limit([row], [1])[0]]
        limits = self._cache.limit([rows[i] for i in able], [counts[i] for i in able])
        allowed, width = dict(zip(able, limits, strict=True)), max(limits, default=0)
        graphs = self._runner.graphs
        tokens: Input = np.full(len(rows) * width, -1)
        for ahead in range(width):
            members = [i for i in able if allowed[i] > ahead]
            going, drafts = [rows[i] for i in members], [range(i * width, i * width + ahead) for i in members]
            if known := self._foregone(going, ahead):
                tokens = graphs.put(
                    _store, tokens, np.array([places.stop for places in drafts]), np.array(known)
                )
                continue
            for batch in self._cache.plan(going, drafts, every_position=False):
                step = self._runner.step(batch)
                if not batch.scored[0]:
                    graphs.defer(step, tokens)
                    continue
                tail = self._storing(self._guess(going, ahead, batch.num_logits), drafts, batch.num_logits)
                if tail.key is None:  # a grammar must hear it now. The forward can still be replayed.
                    (tokens,) = graphs.run(tail, graphs.defer(step, tokens), tokens)
                else:
                    tokens = graphs.defer(step.then(tail), tokens)
        drafted = graphs.put(lambda flat: flat[: len(rows) * width].view(len(rows), width), tokens)
        return Draft(drafted, [allowed.get(i, 0) for i in range(len(rows))])

    def observe(self, rows: Sequence[Row], accepted: list[int]) -> None:
        self._cache.roll_back(rows)

    def backlog(self, row: Row) -> int:
        return len(row.tokens) - self._cache.num_cached(row)

    def _storing(self, guess: Step, drafts: list[range], size: int) -> Step:
        """A step from logits and the flat draft to that draft with one more token in each of these rows."""
        padding = [0] * (size - len(drafts))  # which stores the first row's token again
        sources = [*range(len(drafts)), *padding]
        plan = np.concatenate([sources, [drafts[i].stop for i in sources], guess.plan], dtype=np.int64)

        def function(plan: Tensor, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
            (guessed,) = guess.function(plan[2 * size :].to(logits.device), logits[:, : self._vocab_size])
            return (_store(tokens, plan[size : 2 * size], guessed.to(plan.device)[plan[:size]]),)

        return Step(self._runner.name, guess.key, function, plan)


def _store(tokens: Tensor, places: Tensor, values: Tensor) -> Tensor:
    return tokens.scatter(0, places, values)
