"""What a forward costs by its tokens, learnt from the few noisy timings that decoding gives."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from batchspec.cache.base import KVCache

Array = NDArray[np.float64]
LOGITS = 0.15  # of a token's cost. A prompt's tokens need none, and padding that is packed away only those.

# Costs are held as logarithms, so every spread below is relative: 0.1 is about a tenth.
# A curve is held at each size at which one more token can begin a kernel's tile, and then at a few.
_SIZES: Array = np.append(np.arange(1, 49), 48 * 2 ** (np.arange(1, 35) / 3))
_TILES = (1, 1, 1, 1, 4, 4, 8, 16)  # the tokens that a kernel may work on at once, each as often as is likely
_LOG_SIZES = np.log(_SIZES)
_BETWEEN = np.sqrt(_SIZES[1:] * _SIZES[:-1])
_OCTAVES_APART = np.abs(np.log2(_SIZES[:, None] / _SIZES))
_NOISE = 0.1  # of one timing
_MEMORY = 500  # rounds in which what was learnt of a curve's shape fades
_EARLY = 8  # timings, each of which weighs so much that another may revoke it


def bend(device_type: str) -> tuple[int, int]:
    """The range of tokens from which arithmetic bounds a forward. Timings soon say where."""
    return (5, 100) if device_type == "cpu" else (64, 512)


def padding_of(cache: KVCache) -> float:
    """The share of a verification in which all rows are as long as the longest: its logits, or all of it."""
    return LOGITS if cache.packs_tightly else 1


class CostCurve:
    """A Kalman filter over the logarithm of the cost at each size.

    Sizes are correlated: one timing tells of its neighbours, and two far apart tell where the curve bends.
    A step at the edge of one tile tells of the other edges.
    A change in the machine's speed moves all sizes alike, and so changes no comparison between them.

    Args:
        shapes: curves that it may resemble, one in each row.
        local: the covariance of its departures from them.
        level, drift: the spread of all sizes together, at first and from round to round.
    """

    _covariance: Array

    def __init__(self, shapes: Array, local: Array, level: float, drift: float) -> None:
        self._shapes, self._local = shapes, local + level**2
        self._start([])
        self._ageing = (self._covariance - level**2) / _MEMORY + drift**2
        self._used: set[int] = set()  # the sizes that have run, in thirds of an octave
        self._early: list[tuple[float, float]] = []
        self.num_timings = 0
        self.is_warm = False  # some size has run twice, so not every timing is a compilation's

    @classmethod
    def of_seconds(cls, low: int, high: int, rough: float = 0.06) -> "CostCurve":
        """Flat while reading the weights takes longer than the arithmetic, then in proportion to the tokens.

        One is expected to give way to the other between `low` and `high` tokens.
        """
        tiles = np.array(_TILES)[:, None]
        worked = np.where(_SIZES <= 48, np.ceil(_SIZES / tiles) * tiles, _SIZES)
        worked = np.where(tiles > _SIZES, _SIZES, worked)  # fewer than a tile have a kernel of their own
        shapes = [np.log(at**p + worked**p) / p for at in np.geomspace(low, high, 16) for p in (1.7, 2.5, 4)]
        return cls(np.vstack(shapes), rough**2 * np.exp(-_OCTAVES_APART), 20, 0.03)

    @classmethod
    def of_share(cls, guess: float) -> "CostCurve":
        """One model's time over another's."""
        flat = np.full((1, len(_SIZES)), math.log(guess))
        return cls(flat, 0.5**2 * np.exp(-_OCTAVES_APART / 4), 0.5, 0.01)

    def __call__(self, tokens: ArrayLike) -> Array:
        return np.exp(np.interp(np.log(tokens), _LOG_SIZES, self._mean))

    def shifted(self, deviations: float, over: float | None = None) -> Callable[[ArrayLike], Array]:
        """The curve moved by its uncertainty: that of each cost, or of its ratio to that of `over` tokens."""
        variance = self._covariance.diagonal()
        if over:
            variance = variance + variance[at := _nearest(over)] - 2 * self._covariance[at]
        costs = np.maximum.accumulate(np.exp(self._mean + deviations * np.sqrt(np.maximum(variance, 0))))
        return lambda tokens: np.interp(np.asarray(tokens), _SIZES, costs)

    def age(self) -> None:
        """Grows less certain by what a round may have changed."""
        self._covariance = self._covariance + self._ageing

    def add(self, tokens: float, cost: float) -> None:
        """Learns from a timing. It distrusts slow ones: stalls make those, and nothing makes quick ones."""
        at, size = int(_nearest(tokens)), round(3 * math.log2(tokens))
        if size in self._used:
            self.is_warm = True
        else:
            self._used.add(size)
            if math.log(cost / self(tokens)) > 1.5 * math.sqrt(self._variance(at)):
                return
        self.num_timings += 1
        timings = [(tokens, cost)]
        if self.num_timings <= _EARLY:
            self._early += timings
            # Twice the tokens cost at most twice as much, so a timing far above that was a stall.
            timings = [
                (n, slow)
                for n, slow in self._early
                if all(slow < 1.4 * other * max(1, n / m) for m, other in self._early)
            ]
            self._start(timings)
        for timing in timings:
            self._update(*timing)

    def _start(self, timings: list[tuple[float, float]]) -> None:
        """Starts from the shapes that suit these timings, since the filter is linear and a bend is not."""
        weights = np.ones(len(self._shapes))
        if timings:
            tokens, costs = zip(*timings, strict=True)
            misfit = (np.log(costs) - self._shapes[:, _nearest(tokens)]).var(1) * len(timings)
            weights = np.exp((misfit.min() - misfit) / (2 * (2 * _NOISE) ** 2))
        self._stalled = False
        self._mean: Array = np.average(self._shapes, 0, weights)
        apart = self._shapes - self._mean
        # A matrix product would wake BLAS's threads, which then spin on the cores of the next forward.
        spread = np.einsum("si,sj->ij", apart * (weights / weights.sum())[:, None], apart)
        self._covariance = self._local + spread

    def _update(self, tokens: float, cost: float) -> None:
        at = int(_nearest(tokens))
        error, most = math.log(cost / self(tokens)), 2 * math.sqrt(self._variance(at))
        changed, self._stalled = self._stalled and error > most, error > most
        if changed:  # stalls seldom come in pairs
            self._covariance = self._covariance + error**2
        else:
            error = min(error, most)
        shared, variance = self._covariance[at], self._variance(at)
        self._mean = self._mean + shared * (error / variance)
        self._covariance = self._covariance - np.outer(shared, shared / variance)

    def _variance(self, at: int) -> float:
        """The variance of the next timing of that size."""
        return float(self._covariance[at, at]) + _NOISE**2


def _nearest(tokens: ArrayLike) -> NDArray[np.intp]:
    return np.asarray(_BETWEEN.searchsorted(tokens))
