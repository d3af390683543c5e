"""How a round's tokens are spent, at prices that are given."""

import functools
import itertools

import numpy as np
import pytest

from batchspec.engine.allocation import Prices, allocate

WIDTH = 4


def table(*rows):
    return np.array([[*row, *[0] * (WIDTH - len(row))] for row in rows], dtype=float)


def line(slope):
    return lambda tokens: 1 + slope * np.asarray(tokens, dtype=float)


def plan(offered, prices, drafted=None):
    found = allocate(offered, 0 * offered if drafted is None else drafted, prices)
    return found.counts.tolist(), found.looked_up.tolist()


@pytest.mark.parametrize(("slope", "counts"), [(0, [3, 2, 0]), (0.3, [2, 0, 0]), (50, [0, 0, 0])])
def test_rows_get_lengths_by_their_odds_and_a_tokens_cost(slope, counts):
    assert plan(table([0.9, 0.8, 0.4], [0.3, 0.1], []), Prices(line(slope), 0))[0] == counts


def test_a_tile_is_filled_and_the_next_is_not_begun():
    offered = table(*[[0.6, 0.3, 0.15, 0.05]] * 3)
    counts, _ = plan(offered, Prices(lambda tokens: 0.2 + np.ceil(np.divide(tokens, 8)), 0))
    assert sorted(counts) == [1, 2, 2]


@pytest.mark.parametrize(("padding", "count"), [(0, 4), (1, 0)])
def test_one_rows_offer_does_not_widen_a_padded_batch(padding, count):
    assert plan(table([0.9, 0.8, 0.7, 0.6], *[[]] * 7), Prices(line(0.1), padding))[0] == [count] + [0] * 7


@pytest.mark.parametrize("padding", [0, 1])
def test_each_row_takes_the_better_buy_and_a_dear_model_is_left_out(padding):
    offered, drafted = table([0.95, 0.9, 0.85, 0.8], [0.2], []), table(*[[0.7, 0.49, 0.34, 0.24]] * 3)
    counts, looked_up = plan(offered, Prices(line(0.01), padding, step=0.1), drafted)
    assert looked_up == [True, False, False] and counts[0] == 4 and counts[1] == counts[2] > 1
    assert plan(offered, Prices(line(0.01), padding, step=2), drafted) == ([4, 1, 0], [True] * 3)


@pytest.mark.parametrize("padding", [0, 0.15, 1])
@pytest.mark.parametrize("source", ["offers", "steps", "block"])
def test_it_is_within_a_fiftieth_of_trying_every_plan(source, padding):
    rng, every = np.random.default_rng(0), np.array([*itertools.product(range(WIDTH + 1), repeat=3)])
    for _ in range(30):
        gains, costs = rng.uniform(0.3, 1, (3, WIDTH)).cumprod(1), 1 + rng.exponential(0.08, 16).cumsum()
        step = 0 if source == "offers" else rng.uniform(0, 0.3)
        sums, widths = np.pad(gains.cumsum(1), ((0, 0), (1, 0))), every.max(1)
        prices = Prices(
            functools.partial(np.interp, xp=range(16), fp=costs), padding, step, 0, source == "steps"
        )
        seconds = prices.verify(3, every.sum(1), widths) + step * (widths if prices.per_token else widths > 0)
        seconds /= 3 + sums[range(3), every].sum(1)
        found = allocate(*((gains, 0 * gains) if source == "offers" else (0 * gains, gains)), prices)
        assert seconds[every.tolist().index(found.counts.tolist())] == pytest.approx(found.seconds)
        assert found.seconds < 1.02 * seconds.min()
