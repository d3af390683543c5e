import random

import pytest

from batchspec.engine.scheduler import EqSpec, ExSpec
from batchspec.sampling.sequence import Sequence


def rows_of(*lengths):
    return [Sequence(index, [0] * length, length, 10**6) for index, length in enumerate(lengths)]


def roomy(rows):
    return True


def admitted(kind, rows, batch_size, window, fits=roomy):
    scheduler = kind(batch_size, window)
    scheduler.queue(rows)
    scheduler.admit(fits)
    return scheduler


def test_eqspec_runs_a_batch_to_its_end():
    rows = rows_of(1, 2, 3)
    scheduler = admitted(EqSpec, rows, 2, 2)
    for row, picked in zip(rows, (rows[:2], rows[1:2], rows[2:]), strict=True):
        assert scheduler.pick() == picked
        scheduler.retire(row)
        scheduler.admit(roomy)
    assert not scheduler.waiting and not scheduler.live


def test_exspec_refills_at_once_and_reads_no_further_than_its_window():
    rows = rows_of(1, 2, 3, 4, 5)
    scheduler = admitted(ExSpec, rows[:3], 2, 3)
    assert not scheduler.wants(0)
    scheduler.retire(rows[1])
    assert scheduler.wants(0) and not scheduler.wants(1)
    scheduler.queue(rows[3:])
    scheduler.admit(roomy)
    assert scheduler.live == [rows[0], rows[2], rows[3]]
    assert list(scheduler.waiting) == [rows[4]]


@pytest.mark.parametrize(
    ("lengths", "picked"),
    [
        ((1, 7, 2, 7, 3, 7), [1, 3, 5]),
        ((7, 7, 7, 7), [0, 1, 2]),
        ((1, 2, 3, 7, 7), [0, 1, 2]),
        ((1, 2), [0, 1]),
    ],
)
def test_exspec_prefers_a_full_batch_of_one_length_and_never_runs_a_short_one_for_it(lengths, picked):
    assert [row.index for row in admitted(ExSpec, rows_of(*lengths), 3, 6).pick()] == picked


@pytest.mark.parametrize(("batch_size", "window"), [(1, 1), (1, 8), (2, 3), (3, 32), (8, 16), (4, 100)])
@pytest.mark.parametrize("growth", [(0,), (1, 2, 3)], ids=["a group that never breaks up", "random"])
def test_no_row_waits_longer_than_the_bound(batch_size, window, growth):
    generator = random.Random(0)
    rows = rows_of(*(generator.choice([5, 5, 5, 100 + i]) for i in range(400)))
    scheduler, last_run = admitted(ExSpec, rows, batch_size, window), {}
    for now in range(300):
        scheduler.admit(roomy)
        picked = scheduler.pick()
        assert len(set(picked)) == min(batch_size, len(scheduler.live))
        last_run |= dict.fromkeys(picked, now)
        longest = max(now - last_run.setdefault(row, now - 1) for row in scheduler.live)
        assert longest <= ExSpec.PATIENCE + window / batch_size
        for row in picked:
            row.tokens += [0] * generator.choice(growth)
            if generator.random() < 0.05:
                scheduler.retire(row)


@pytest.mark.parametrize("kind", [EqSpec, ExSpec])
def test_a_row_that_does_not_fit_waits_and_is_not_overtaken(kind):
    def fits(rows):
        return sum(len(row.tokens) for row in rows) <= 10

    rows = rows_of(6, 20, 1)
    scheduler = admitted(kind, rows, 3, 3, fits)
    for row in rows:
        assert scheduler.pick() == [row]
        scheduler.retire(row)
        scheduler.admit(fits)


@pytest.mark.parametrize("kind", [EqSpec, ExSpec])
def test_a_row_that_arrives_after_an_idle_spell_is_admitted(kind):
    (row,) = rows_of(1)
    scheduler = admitted(kind, [], 2, 2)
    assert scheduler.pick() == [] and scheduler.wants(0)
    scheduler.queue([row])
    scheduler.admit(roomy)
    assert scheduler.pick() == [row] and not scheduler.waiting
