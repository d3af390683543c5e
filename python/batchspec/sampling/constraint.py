"""Which tokens a grammar allows a row next, after its own tokens and any draft."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from batchspec.cache.pages import common_length

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Grammar:
    """An llguidance matcher at its start, which every row with this grammar copies."""

    def __init__(self, matcher: LLMatcher, vocabulary: LLTokenizer) -> None:
        self.matcher = matcher
        self.vocab_size: int = vocabulary.vocab_size
        self.eos: list[int] = vocabulary.eos_tokens
        matcher.compute_bitmask()  # shows a grammar that nothing satisfies
        self.error = _error_of(matcher)


class Constraint:
    """One row's place in a grammar. The row's EOS ids are allowed exactly where the grammar may end.

    Each method takes the row's tokens, which only ever grow, and a draft that may differ every time.
    """

    def __init__(
        self, grammar: Grammar, num_prompt_tokens: int, eos: frozenset[int], vocab_size: int
    ) -> None:
        self.guesses: list[int] = []  # a draft model's, so far in this round
        self._grammar, self._start, self._eos, self._vocab_size = grammar, num_prompt_tokens, eos, vocab_size
        self._matcher: LLMatcher | None = None
        self._num_read = num_prompt_tokens  # the matcher has read this many of the row's tokens...
        self._ahead: list[int] = []  # ...and then these
        self._masks: dict[tuple[int, ...], np.ndarray] = {}  # by draft, so that the target reuses them

    def allowed(self, tokens: list[int], draft: list[int]) -> np.ndarray:
        """The tokens that may come next: token t is bit `t % 8` of byte `t // 8`. A bad draft has none."""
        if len(tokens) != self._num_read or tuple(draft) not in self._masks:
            bits = np.zeros(-(-max(self._vocab_size, self._grammar.vocab_size) // 32) * 4, np.uint8)
            matcher = self._seek(tokens, draft)
            if len(self._ahead) == len(draft):
                self._fill(bits, matcher)
            self._masks[tuple(draft)] = bits[: -(-self._vocab_size // 8)]
        return self._masks[tuple(draft)]

    def only(self, tokens: list[int], ahead: int) -> int | None:
        """The one token that may follow this many guesses, 0 if none may, and None if there is a choice."""
        bits = self.allowed(tokens, self.guesses[:ahead])
        place = int(bits.argmax())
        if np.count_nonzero(bits) > 1 or (byte := int(bits[place])).bit_count() > 1:
            return None
        return 8 * place + max(byte.bit_length() - 1, 0)

    def continuation(self, tokens: list[int], draft: list[int]) -> tuple[int, list[int]]:
        """How many of the draft's tokens the grammar allows, and what it forces after those."""
        # The forced tokens come first, since llguidance allows no other spelling of their text.
        for valid, token in enumerate(self._ordinary(draft)):
            if not self.allowed(tokens, draft[:valid])[token // 8] >> token % 8 & 1:
                break
        else:
            valid = len(self._ordinary(draft))
        return valid, self._ordinary(self._seek(tokens, draft[:valid]).compute_ff_tokens())

    def failure(self, tokens: list[int]) -> str | None:
        """Why the grammar allows nothing at all, if it does not."""
        if self.allowed(tokens, []).any():
            return None
        matcher = self._seek(tokens, [])
        matcher.compute_bitmask()
        return f"the grammar cannot go on: {_error_of(matcher) or 'it needs a token that ends the row'}"

    def close(self) -> None:
        """Frees the matcher, which can be large. A finished row is kept until its whole call ends."""
        self._matcher, self._masks = None, {}

    def _fill(self, bits: np.ndarray, matcher: LLMatcher) -> None:
        """Sets the bits of the tokens that the matcher allows, with the row's EOS ids for the tokenizer's."""
        found = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(bits)]
        if not matcher.is_error():
            bits[: len(found)] = found
            for token in (*self._grammar.eos, *self._eos):
                bits[token // 8] &= 0xFF ^ 1 << token % 8
            for token in self._eos if matcher.is_accepting() else ():
                bits[token // 8] |= 1 << token % 8

    def _seek(self, tokens: list[int], draft: list[int]) -> LLMatcher:
        """Moves the matcher past the tokens and the valid start of the draft, which becomes `_ahead`."""
        if len(tokens) != self._num_read:
            self._masks.clear()
        if self._matcher is None or self._matcher.is_error():  # an error is for good, even a draft's
            self._matcher, self._num_read, self._ahead = self._grammar.matcher.deep_copy(), self._start, []
        new = tokens[self._num_read :]
        wanted = new + self._ordinary(draft)
        same = common_length(tuple(wanted), tuple(self._ahead))
        if same < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - same)
        if same < len(new):
            self._matcher.consume_tokens(new[same:])
            same = len(new)
        if same < len(wanted):
            same += self._matcher.try_consume_tokens(wanted[same:])
        self._num_read, self._ahead = len(tokens), wanted[len(new) : same]
        return self._matcher

    def _ordinary(self, draft: list[int]) -> list[int]:
        """The draft up to the first token that ends the row, or that the tokenizer or the model lacks."""
        size, ends = min(self._vocab_size, self._grammar.vocab_size), self._eos.union(self._grammar.eos)
        return list(takewhile(lambda token: 0 <= token < size and token not in ends, draft))


def _error_of(matcher: LLMatcher) -> str:
    text: str = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return "no text satisfies it" if text.startswith("NoExtension") else text[:300]
