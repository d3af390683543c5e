"""Drafts that are looked up in an engine's rows, alone and beside a model."""

import gc
import random
import weakref
from types import SimpleNamespace

import pytest

from batchspec.cache.row import Run
from batchspec.drafters import ngrams
from batchspec.drafters.lookup import LookupProposer
from batchspec.drafters.mixed import MixedProposer
from batchspec.engine.draft_length import Plan
from batchspec.sampling.sequence import Sequence
from tests.decoding.models import draft, prompts, target
from tests.decoding.support import PROMPTS, assert_stock, every_layout, every_mode, expected, make


def row_of(prompt, **fields):
    return Sequence(0, list(prompt), len(prompt), 10**6, **fields)


def finish(lookup, prompt, answer):
    row = row_of(prompt)
    row.tokens += answer
    lookup.note([row])
    lookup.release(row)


def proposal(lookup, prompt, count=4, **fields):
    return lookup.propose([row_of(prompt, **fields)], [count]).lists()[0]


@every_mode
def test_lookup_leaves_the_output_alone(mode):
    decoder = make(drafter="ngram", **mode)
    assert_stock(decoder, max_new_tokens=30)
    assert 0 < decoder.stats.draft_acceptance_rate < 1


@pytest.mark.parametrize(
    ("text", "count", "wanted"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 9, 4, 8, 1, 2, 3, 4], 3, [5, 6, 7]),  # the longest match beats a later one
        ([9, 1, 2, 4, 8, 1, 2, 5, 7, 1, 2], 1, [5]),  # of equals, the latest
        ([9, 1, 2, 4, 8, 1, 2, 4, 7, 1, 2, 5, 6, 1, 2], 1, [4]),  # but first the most frequent
        ([1, 2] * 8, 5, [1, 2, 1, 2, 1]),
        ([7, 8, 9, 5, 7], 4, [8, 9]),  # a weak match is not followed far
        ([1, 2, 3], 4, []),
        ([0], 4, []),
        ([1, 1, 1, 1], 0, []),
    ],
)
def test_what_a_prompt_suggests(text, count, wanted):
    assert proposal(LookupProposer(True), text, count) == wanted


@pytest.mark.parametrize("shared", [True, False])
def test_the_prompts_and_answers_of_finished_rows_serve_the_others(shared):
    lookup = LookupProposer(shared)
    finish(lookup, range(100, 120), [*range(200, 220)])
    for first in (100, 200):
        wanted = [*range(first + 10, first + 14)]
        assert proposal(lookup, [5, *range(first, first + 10)]) == (wanted if shared else [])


def test_placeholders_are_never_proposed():
    text, image = [*range(10, 20), 7, 7, 7, *range(10, 18)], SimpleNamespace(runs=[Run(range(10, 13), -2)])
    assert proposal(LookupProposer(True), text) == [18, 19, 7, 7]
    assert proposal(LookupProposer(True), text, media=image) == [18, 19]


@pytest.mark.parametrize("truth", [0.1, 0.9])
def test_it_learns_how_often_a_kind_of_match_is_right_without_drafting(truth):
    """Each passage comes twice, and the second time it ends as before only so often."""
    rng, lookup = random.Random(0), LookupProposer(True)
    for first in range(0, 20_000, 100):
        passage = [*range(first, first + 9)]
        finish(lookup, passage, [])
        finish(lookup, [first + 50, *passage[:-1]], [passage[-1] if rng.random() < truth else first + 51])
    finish(lookup, range(30_000, 30_009), [])
    (offer,) = lookup.offers([row_of([99, *range(30_000, 30_008)])])
    assert offer == pytest.approx([truth], abs=0.06)


def test_its_memory_is_bounded_and_keeps_what_recurs(monkeypatch):
    monkeypatch.setattr(ngrams, "CAPACITY", 200)
    rng, index, refrain = random.Random(0), ngrams.Ngrams(), [*range(5000, 5012)]
    for author in range(60):
        text = [*rng.choices(range(40), k=60), *refrain]
        index.add(text, range(1, len(text)), author, learn=True)
        assert len(index) <= 7 * 200
    assert index.guess(refrain[:8], 99, 4, 0.5)[0] == refrain[8:]


@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_a_row_copies_an_earlier_one_within_a_call_only(drafter):
    """The model is never right, so under the automatic k all that is accepted was looked up."""
    (prompt,), draft = prompts([12]), target(seed=5) if drafter == "model" else drafter

    def accepted(decoder, rows):
        assert_stock(decoder, rows, max_new_tokens=32)
        return decoder.stats.num_accepted_draft_tokens

    decoder, apart = (
        make(drafter=draft, batch_size=1, num_draft_tokens="auto", prefix_sharing=sharing)
        for sharing in (True, False)
    )
    for each in (decoder, apart):  # whose choices then rest on no clock
        each._parts.lengths.observe = lambda done: None
    alone = accepted(decoder, [prompt])
    assert accepted(decoder, [prompt] * 2) > alone + 20
    assert accepted(decoder, [prompt]) == alone and accepted(apart, [prompt] * 2) == 2 * alone < 20


def test_nothing_outlives_an_engine():
    decoder = make(num_draft_tokens="auto")
    with decoder.engine(max_new_tokens=4) as engine:
        engine.add(PROMPTS[1])
        engine.step()
        index = weakref.ref(engine._core._loop.proposer._lookup._shared)
    gc.collect()
    assert index() is None


@every_layout
def test_rows_of_one_round_draft_from_either_source(layout, monkeypatch):
    """Each row's draft is whole that of its source, and the model catches up with what was looked up."""
    rng, propose, seen = random.Random(0), MixedProposer.propose, set()
    decoder = make(layout=layout, num_draft_tokens="auto", draft_quantization=None)

    def choose(rows, refills, padding):
        taken = [bool(row.offer) and rng.random() < 0.6 for row in rows]
        return Plan([rng.randrange(min(5, row.remaining)) for row in rows], taken)

    def checked(self, rows, counts):
        proposed = propose(self, rows, counts)
        for row, count, taken, tokens in zip(rows, counts, self._taken, proposed.lists(), strict=True):
            if taken or not count:
                assert tokens == self._lookup._offered[rows.index(row)][:count]
            else:
                assert [tokens] == expected(draft(), [row.tokens], max_new_tokens=count)
        seen.add(frozenset(taken for taken, count in zip(self._taken, counts, strict=True) if count))
        return proposed

    decoder._parts.lengths.choose = choose
    monkeypatch.setattr(MixedProposer, "propose", checked)
    assert_stock(decoder, [*PROMPTS[:3], *PROMPTS[:2]])
    assert len(seen) == 3
