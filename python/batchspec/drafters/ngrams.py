"""What followed the n-grams of some texts, and how often a guess from each kind of match was right.

The idea of learning from all of a job's rows is that of SuffixDecoding (arXiv 2411.04975).
"""

import functools
from collections.abc import Iterable, MutableMapping
from itertools import islice
from typing import NamedTuple, TypeVar

# The n-grams that are noted, the strongest evidence first: their size, whether each author has them apart,
# and the misses that a match is expected to have until that is measured.
_ORDERS = ((8, False, 0.4), (4, False, 1), (2, True, 2), (2, False, 3), (1, True, 5), (1, False, 8))
_LONGEST = _ORDERS[0][0]
CAPACITY = 2**17  # entries of a table. Past that, the quarter that has not come up for longest is dropped.
_MOST_SEEN = 255  # past which an n-gram's counts are halved
_PRIOR, _MEMORY = 4, 400  # guesses: what a first estimate counts as, and the most that an estimate rests on
_SURE = 0.7  # a chance that no weaker match is likely to beat

# A kind of match is a number. It tells the counts in coarse steps, whether the guess was also the latest to
# follow, and what the match before it suggested: nothing, another token or the same.
_STEPS = 7
_LATEST = _STEPS * (_MOST_SEEN.bit_length() + 1)
_FIRST, _DIFFERS, _AGREES, _NUM_KINDS = (2 * _LATEST * i for i in range(4))
_ONCE = _STEPS + (_STEPS - 1) + _LATEST

# The most frequent follower, the kind, how often that token followed, and how often any did.
Entry = tuple[int, int, int, int]
_T = TypeVar("_T")


class _Order(NamedTuple):
    size: int
    own: bool
    table: dict[int, Entry]
    chances: list[float]  # by kind
    trials: list[int]


class Ngrams:
    """Its memory is bounded, and its time for a token is constant.

    An author is any number that stands for a text. N-grams are held by their hashes, since a collision is
    only a miss. A table is kept in the order of use, by taking out each entry that is to be changed.
    """

    def __init__(self) -> None:
        self._orders = [
            _Order(size, own, {}, [*_priors(doubt)], [_PRIOR] * _NUM_KINDS) for size, own, doubt in _ORDERS
        ]
        self._rivals: dict[int, int] = {}  # the counts of the other followers

    def __len__(self) -> int:
        return len(self._rivals) + sum(len(order.table) for order in self._orders)

    def add(self, tokens: list[int], places: Iterable[int], author: int, learn: bool) -> None:
        """Notes the tokens at these places. With `learn` it first sees which matches were right."""
        for place in places:
            context, token, before = tuple(tokens[max(place - _LONGEST, 0) : place]), tokens[place], -1
            once = token, _ONCE, 1, 1
            for size, own, table, chances, trials in self._orders:
                key = hash(context[-size:]) ^ author if own else hash(context[-size:])
                if (entry := table.pop(key, None)) is None:
                    table[key] = once
                    if len(table) > CAPACITY:
                        _drop_oldest(table)
                    continue
                if learn:
                    guess = entry[0]
                    kind = entry[1] + (_AGREES if guess == before else _FIRST if before < 0 else _DIFFERS)
                    trials[kind] += trials[kind] < _MEMORY
                    chances[kind] += ((guess == token) - chances[kind]) / trials[kind]
                    before = guess
                table[key] = self._followed(key, entry, token)

    def guess(self, tokens: list[int], author: int, most: int, least: float) -> tuple[list[int], list[float]]:
        """Up to `most` next tokens, each with the chance, above `least`, that it and all before are right."""
        context, so_far = tuple(tokens[-_LONGEST:]), 1.0
        guesses: list[int] = []
        found: list[float] = []
        for _ in range(most):
            best, token, before = 0.0, 0, -1
            for size, own, table, chances, _trials in self._orders:
                if entry := table.get(hash(context[-size:]) ^ author if own else hash(context[-size:])):
                    guess = entry[0]
                    kind = entry[1] + (_AGREES if guess == before else _FIRST if before < 0 else _DIFFERS)
                    if chances[kind] > best:
                        best, token = chances[kind], guess
                        if best > _SURE:
                            break
                    before = guess
            if (so_far := so_far * best) <= least:
                break
            guesses.append(token)
            found.append(so_far)
            context = (*context[1 - _LONGEST :], token)
        return guesses, found

    def _followed(self, key: int, entry: Entry, token: int) -> Entry:
        """An n-gram's entry once this token has followed it too. The latest follower wins a tie."""
        guess, _, count, seen = entry
        if seen == _MOST_SEEN:
            count, seen = (count + 1) // 2, (seen + 1) // 2
        seen += 1
        if token == guess:
            count += 1
        else:
            rival, times = token, min(self._rivals.pop(key + token, 0) + 1, seen)
            if times >= count:
                rival, times, guess, count = guess, count, token, times
            self._rivals[key + rival] = times
            if len(self._rivals) > CAPACITY:
                _drop_oldest(self._rivals)
        kind = _STEPS * seen.bit_length() + (_STEPS - 1) * count // seen + _LATEST * (token == guess)
        return guess, kind, count, seen


@functools.cache
def _priors(doubt: float) -> tuple[float, ...]:
    """The chance of each kind of match, until it is measured."""
    counts = [(2 ** (kind % _LATEST // _STEPS - 1), kind % _STEPS) for kind in range(_NUM_KINDS)]
    return tuple(min(1, (step + 0.4) / (_STEPS - 1)) * seen / (seen + doubt) for seen, step in counts)


def _drop_oldest(table: MutableMapping[int, _T]) -> None:
    for key in list(islice(table, len(table) // 4)):
        del table[key]
