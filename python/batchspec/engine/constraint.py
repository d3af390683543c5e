"""Which tokens a grammar allows a row next, after its own tokens and any draft."""

from itertools import takewhile
from typing import Any

import numpy as np


class Grammar:
    """An llguidance matcher at its start, which every row with this grammar copies."""

    def __init__(self, matcher: Any, vocabulary: Any) -> None:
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
        self._grammar, self._start, self._eos, self._vocab_size = grammar, num_prompt_tokens, eos, vocab_size
        self._matcher: Any = None
        self._num_read = num_prompt_tokens  # the matcher has read this many of the row's tokens...
        self._ahead: list[int] = []  # ...and then these
        self.error = ""  # why the last mask that llguidance failed to compute is empty

    def allowed(self, tokens: list[int], draft: list[int]) -> np.ndarray:
        """uint8, with bit `t % 8` of byte `t // 8` set if t may come next. Empty after a bad draft."""
        bits = np.zeros(-(-max(self._vocab_size, self._grammar.vocab_size) // 32) * 4, np.uint8)
        if self._seek(tokens, draft) == len(draft):
            found = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            if self._matcher.is_error():
                self.error = _error_of(self._matcher)
            else:
                size = min(len(found), len(bits))
                bits[:size] = found[:size]
                for token in (*self._grammar.eos, *self._eos):
                    bits[token // 8] &= 0xFF ^ 1 << token % 8
                for token in self._eos if self._matcher.is_accepting() else ():
                    bits[token // 8] |= 1 << token % 8
        return bits[: -(-self._vocab_size // 8)]

    def extend(self, tokens: list[int], draft: list[int]) -> list[int]:
        """The draft up to its first token that the grammar forbids, and then what the grammar forces."""
        draft = draft[: self._seek(tokens, draft)]
        return draft + self._ordinary(self._matcher.compute_ff_tokens())

    def _seek(self, tokens: list[int], draft: list[int]) -> int:
        """Moves the matcher past the tokens and the valid start of the draft, whose length it returns."""
        if self._matcher is None or self._matcher.is_error():  # an error is for good, even a draft's
            self._matcher, self._num_read, self._ahead = self._grammar.matcher.deep_copy(), self._start, []
        new = tokens[self._num_read :]
        wanted = new + self._ordinary(draft)
        same = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(wanted, self._ahead)))  # noqa: B905
        if same < len(self._ahead):
            self._matcher.rollback(len(self._ahead) - same)
        if same < len(new):
            self._matcher.consume_tokens(new[same:])
            same = len(new)
        if same < len(wanted):
            same += self._matcher.try_consume_tokens(wanted[same:])
        self._num_read, self._ahead = len(tokens), wanted[len(new) : same]
        return len(self._ahead)

    def _ordinary(self, draft: list[int]) -> list[int]:
        """Up to the first token that ends the row, or that the grammar's tokenizer or the model lacks."""
        size, ends = min(self._vocab_size, self._grammar.vocab_size), self._eos.union(self._grammar.eos)
        return list(takewhile(lambda token: 0 <= token < size and token not in ends, draft))


def _error_of(matcher: Any) -> str:
    text: str = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return "no text satisfies it" if text.startswith("NoExtension") else text[:300]
