"""Random combinations of targets, drafts, options, settings and ways in, against stock on each prompt alone.

`--combinations N` draws more cases than the default.
"""

import contextlib
import random
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch

from batchspec import Decoder
from batchspec.jobs.answers import Answerer
from batchspec.jobs.records import InputRow, RecordFormat
from tests.combinations import asks, drafts, targets
from tests.decoding.models import tokenizer
from tests.decoding.support import left_padded, poison_new_memory
from tests.stand_in import graphs_on_cpu

pytestmark = [pytest.mark.eager, pytest.mark.filterwarnings("error:.*without CUDA graphs")]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--combinations")))


def through_generate(decoder, rows, draft, rng):
    return decoder.generate([ask.request for ask in rows])


def through_stream(decoder, rows, draft, rng):
    return gathered(decoder.stream(ask.request for ask in rows))


def through_engine(decoder, rows, draft, rng):
    """Requests come at any time, callbacks raise, and the caches are reset."""
    for flaky in (flaky for ask in rows for flaky in ask.faults):
        flaky.countdown = rng.randint(1, 5)
    if isinstance(draft, drafts.Hostile):
        draft.faults = 2
    waiting, updates = list(rows), []
    with decoder.engine() as engine:
        for _ in range(200):
            if waiting and rng.random() < 0.6:
                engine.add(waiting.pop(0).request)
            elif rng.random() < 0.05:
                engine.reset_prefix_cache()
            else:
                with contextlib.suppress(InterruptedError):
                    updates += engine.step()
        assert not (waiting or engine.num_unfinished)
    return gathered(updates)


def through_job(decoder, rows, draft, rng):
    results = {}
    failed = SimpleNamespace(token_ids=None)
    whole = RecordFormat((), lambda answer, *_: {answer.row.number: [*answer.results, failed][0]}, None, None)
    inputs = [InputRow(i, turns=[ask.prompt], settings=ask.ours) for i, ask in enumerate(rows)]
    Answerer(decoder, {}, raw=False, format=whole).answer(inputs, results.update)
    return [results[i] for i in range(len(rows))]


def through_hook(decoder, rows, draft, rng):
    """It has one set of settings for all rows. With a callback, they go in lockstep."""
    inputs, callback = left_padded([ask.ids for ask in rows]), rng.choice([[], [lambda ids, scores: scores]])
    out = decoder.target.generate(
        **inputs, max_new_tokens=7, logits_processor=callback, custom_generate=decoder
    )
    new = out[:, inputs["input_ids"].shape[1] :].tolist()
    return [
        SimpleNamespace(token_ids=row[: ask.ours["max_new_tokens"]])
        for row, ask in zip(new, rows, strict=True)
    ]


def gathered(updates):
    said, results = defaultdict(list), {}
    for update in updates:
        assert update.index not in results
        said[update.index] += update.token_ids
        if update.result:
            results[update.index] = update.result
            assert update.result.token_ids == said[update.index]
    return [results[index] for index in range(len(results))]


WAYS = [through_engine, through_generate, through_engine, through_stream, through_job, through_hook]


def draw_options(rng):
    options = {
        "layout": rng.choice(["aligned", "ragged"]),
        "schedule": rng.choice(["eqspec", "exspec"]),
        "batch_size": rng.choice([1, 2, 3, 5]),
        "num_draft_tokens": rng.choice([1, 3, 5, "auto"]),
        "prefix_sharing": rng.random() < 0.8,
        "sort_by_length": rng.random() < 0.2,
        "cuda_graphs": rng.choice([False, False, "auto"]),
    }
    return options | {"exact": options["layout"] == "ragged" and rng.random() < 0.3}


def test_every_row_gets_what_stock_gives_it_alone(seed, monkeypatch):
    """The draft and the way in go by the seed, so that a few cases meet each pair of them."""
    rng, way = random.Random(seed), WAYS[seed % len(WAYS)]
    kind, answers, drafted = list(drafts.DRAFTS)[(seed + seed // len(WAYS)) % len(drafts.DRAFTS)], [], None
    while not drafted:
        target = targets.target(name := rng.choice(list(targets.TARGETS)))
        drafted = drafts.DRAFTS[kind](target, answers, rng)
    draft, options = drafted[0], draw_options(rng) | drafted[1] | target.lacks
    with torch.no_grad():
        rows = [asks.draw(rng, target, [] if way is through_hook else asks.FEATURES) for _ in range(5)]
    if way in (through_generate, through_stream):  # which raise if any row cannot be sampled
        rows = [ask for ask in rows if ask.whole or not ask.features & {"sampling", "grammar"}]
    answers += [ask.answer for ask in rows]
    print(name, kind, way.__name__, options, *rows, sep="\n")

    poison_new_memory(monkeypatch)
    with graphs_on_cpu() if options["cuda_graphs"] else contextlib.nullcontext():
        results = way(Decoder(target.model, draft, tokenizer(), **options), rows, draft, rng)
    for ask, result in zip(rows, results, strict=True):
        if ask.whole:
            assert result.token_ids == ask.answer
            for check in ask.checks:
                check(result, target)
        elif result.token_ids is not None:  # a job keeps nothing of a row that failed
            assert result.token_ids[: len(ask.answer)] == ask.answer
