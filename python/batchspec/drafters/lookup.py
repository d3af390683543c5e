"""Drafts without a model: the texts of an engine's rows predict how each goes on."""

from dataclasses import dataclass

from batchspec.cache.batch import MAX_DECODE_TOKENS
from batchspec.cache.pages import common_length
from batchspec.cache.row import prefix_keys
from batchspec.drafters.ngrams import Ngrams
from batchspec.drafters.proposer import DraftCost, Lent, Proposer
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence

_LEAST_CHANCE = 0.05  # of a token that is worth the time to look it up
_MOST_SKIPS = 64  # prompts, after which a start that they all have in common is noted again


@dataclass
class LookupSource:
    shared: bool
    cost = DraftCost(max_tokens=0)  # all that it has are offers

    def open(self, lent: Lent) -> "LookupProposer":
        return LookupProposer(self.shared)


@dataclass
class _Text:
    ngrams: Ngrams
    author: int  # the samples of a prompt are one
    num_noted: int


class LookupProposer(Proposer):
    """Looks up in the prompts and answers of all rows, finished ones too. Unless `shared`, in a row's own."""

    def __init__(self, shared: bool) -> None:
        self._shared = Ngrams() if shared else None
        self._texts: dict[Sequence, _Text] = {}
        self._offered: list[list[int]] = []  # to the rows of this round
        self._last_prompt: tuple[int, ...] = ()
        self._num_prompts = 0

    def offers(self, rows: list[Sequence]) -> list[list[float]]:
        self.note(rows)
        return self.offers_as_noted(rows)

    def offers_as_noted(self, rows: list[Sequence]) -> list[list[float]]:
        """The offers from the text that has been noted so far. A row that never was gets none."""
        found = [self._look_up(row, min(MAX_DECODE_TOKENS, row.remaining) - 1) for row in rows]
        self._offered = [tokens for tokens, _ in found]
        return [chances for _, chances in found]

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        if not self._offered:  # as under a fixed k
            self.note(rows)
            return Draft.of([self._look_up(row, count)[0] for row, count in zip(rows, counts, strict=True)])
        return Draft.of([tokens[:count] for tokens, count in zip(self._offered, counts, strict=True)])

    def release(self, row: Sequence) -> None:
        if row in self._texts and self._shared is not None:
            self.note([row])
        self._texts.pop(row, None)

    def note(self, rows: list[Sequence]) -> None:
        """Adds the rows' new text to the tables."""
        for row in rows:
            text = self._texts.get(row) or self._begin(row)
            text.ngrams.add(row.tokens, range(text.num_noted, len(row.tokens)), text.author, learn=True)
            text.num_noted = len(row.tokens)

    def _look_up(self, row: Sequence, most: int) -> tuple[list[int], list[float]]:
        text = self._texts.get(row)
        return text.ngrams.guess(row.tokens, text.author, most, _LEAST_CHANCE) if text else ([], [])

    def _begin(self, row: Sequence) -> _Text:
        """Notes a row's prompt, but for its media and for a start that the last prompt had too.

        The target may not read that start again either, and then noting it would take the longer.
        """
        prompt, first = prefix_keys(row, 0, row.num_prompt_tokens), 1
        if self._shared is not None:
            if self._num_prompts % _MOST_SKIPS:
                first = max(1, common_length(prompt, self._last_prompt))
            self._last_prompt, self._num_prompts = prompt, self._num_prompts + 1
        ngrams = Ngrams() if self._shared is None else self._shared
        places = (place for place in range(first, len(prompt)) if prompt[place] >= 0)  # media's keys are not
        self._texts[row] = text = _Text(ngrams, hash(prompt), len(prompt))
        ngrams.add(row.tokens, places, text.author, learn=False)
        return text
