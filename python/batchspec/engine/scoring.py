"""Log-probabilities of given tokens, made while they are fed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from batchspec import signals
from batchspec.cache.base import KVCache
from batchspec.cache.batch import Batch
from batchspec.cache.row import Row, next_block
from batchspec.model.forward.protocol import Output
from batchspec.sampling import logprobs
from batchspec.sampling.continuations import Continuation
from batchspec.sampling.sequence import Sequence

_MOST_TOKENS, _MOST_SCORES = 512, 2**25  # the tokens and the logits of one forward


class Scorer(NamedTuple):
    """Feeds rows, and fills in the continuations that lie along their tokens."""

    cache: KVCache
    run: Callable[[Batch], Output]
    exact: bool
    top: int = 0  # how many of the likeliest tokens to note in each place

    def decode(self, along: Mapping[Row, list[Continuation]]) -> None:
        """Feeds the rows all their tokens, and scores only what follows the last."""
        rows = list(along)
        while self.cache.is_behind(rows) and (batch := self.cache.prefill(rows, {})):
            self.run(batch)
            signals.deliver()
        logits = self.run(self.cache.decode(rows, [range(0)] * len(rows))).logits
        self._note(logits, [(along[row], len(row.tokens) - 1, 1, i) for i, row in enumerate(rows)])

    def extend(self, along: Mapping[Row, list[Continuation]], ends: Mapping[Row, int]) -> None:
        """Feeds each row up to its end, which is short of its last token, and scores every position."""
        cache, room = self.cache, min(_MOST_SCORES // self.cache.model.vocab_size, _MOST_TOKENS)
        while left := {row: ends[row] - n for row in along if (n := cache.num_cached(row)) < ends[row]}:
            signals.deliver()
            batch = cache.extend(counts := self._next_counts(left, room))
            placed = zip(batch.spans, batch.logits_offsets, strict=True)
            self._note(self.run(batch).logits, [(along[s.row], s.position, s.length, at) for s, at in placed])
            cache.roll_back(list(counts))  # which lets other rows find the tokens

    def _next_counts(self, left: dict[Row, int], room: int) -> dict[Row, int]:
        """How many of the tokens that are left each row is fed next. A bidirectional run goes alone."""
        for row, count in left.items():
            if block := next_block(row, self.cache.num_cached(row), room):
                return {row: min(count, block)}
        most = room if sum(left.values()) <= room else max(1, room // len(left))
        return {row: min(count, most) for row, count in left.items()}

    def _note(self, logits: Tensor, spans: list[tuple[list[Continuation], int, int, int]]) -> None:
        """Each span is its continuations, its first position, its length, and its offset among the logits."""
        owners, places, tokens = [], [], []
        for continuations, first, length, offset in spans:
            for each in continuations:
                for position in range(max(first + 1, each.start), min(first + length + 1, each.end)):
                    owners.append(each)
                    places.append(offset + position - 1 - first)
                    tokens.append(each.tokens[position - each.start])
        if owners:
            found = logprobs.of_tokens(logits.flatten(0, 1), places, tokens, self.top, self.exact)
            for each, logprob, best, top in zip(owners, *found, strict=True):
                each.logprobs.append(logprob)
                each.greedy.append(best)
                each.top_logprobs += [top] if self.top else []


def score_prompts(rows: list[Sequence], cache: KVCache, run: Callable[[Batch], Output], exact: bool) -> None:
    """Prefills the prompts whose log-probabilities are wanted, and fills those in.

    The samples of a prompt share one list, which the first to arrive fills.
    """
    unscored = {id(row.prompt_logprobs): row for row in rows[::-1] if row.awaits_prompt_logprobs}
    if not unscored:
        return
    prompts = {row: Continuation(1, row.tokens[1 : row.num_prompt_tokens]) for row in unscored.values()}
    with cache.meter.stage("prefill"):
        ends: dict[Row, int] = {row: prompt.end - 1 for row, prompt in prompts.items()}
        Scorer(cache, run, exact).extend({row: [prompt] for row, prompt in prompts.items()}, ends)
    for row, prompt in prompts.items():
        row.set_prompt_logprobs(prompt.logprobs)
