"""Sampling settings are data to a graph: real ones on a GPU, and their stand-in on the CPU."""

import copy
from collections import Counter

import pytest

from batchspec import Request
from tests.decoding.models import draft, target, tokens
from tests.decoding.support import PROMPTS, every_layout, make
from tests.host_work import counting_replays, one_round

pytestmark = pytest.mark.filterwarnings("error:.*without CUDA graphs")
MIXED = [
    {"do_sample": False},
    {"temperature": 0.6, "top_k": 5, "top_p": 0.95},
    {"temperature": 1.7, "top_k": 0, "top_p": 0.6},
    {"top_k": 30, "min_p": 0.2},
    {"top_k": 0, "epsilon_cutoff": 0.05, "eta_cutoff": 0.1},
]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def decoder(device, drafts=True, **options):
    models = [copy.deepcopy(model).to(device) for model in (target(), draft())]
    return make(models[0], models[1] if drafts else None, **{"exact": True} | options)


def test_new_values_capture_nothing(device):
    """One row has so few shapes that the first call meets them all."""
    with counting_replays(counts := Counter(), device):
        graphed, answers = decoder(device, cuda_graphs=True, num_draft_tokens=1), []
        alone = decoder(device, drafts=False, cuda_graphs=False)
        for values in [(0.7, 50, 0.9, 0.01), (1.0, 3, 0.99, 0.1), (4.0, 40, 0.8, 0.0)]:
            settings = dict(zip(("temperature", "top_k", "top_p", "min_p"), values, strict=True))
            settings |= {"do_sample": True, "seed": 1, "max_new_tokens": 6 if answers else 16}
            counts.clear()
            answers.append(tokens(graphed.generate(PROMPTS[:1], **settings)))
            assert answers[-1] == tokens(alone.generate(PROMPTS[:1], **settings))
            assert counts["replays"] and bool(counts["captures"]) == (len(answers) == 1)
    assert len({tuple(row[:6]) for (row,) in answers}) == 3


@every_layout
def test_a_mixed_batch_replays_and_equals_each_row_alone(device, layout):
    rows = [Request(prompt, seed=4, **own) for prompt, own in zip(PROMPTS, MIXED, strict=True)]
    settings = {"do_sample": True, "max_new_tokens": 8}
    options = {"layout": layout, "exact": layout == "ragged"}
    with counting_replays(counts := Counter(), device):
        graphed = decoder(device, cuda_graphs=True, batch_size=5, num_draft_tokens=1, **options)
        found = graphed.generate(rows, **settings)
        with graphed.engine(**settings) as engine:
            for row in rows:
                engine.add(row)
            engine.step()
            work = one_round(engine, counts)
    assert work["replays"] >= 3 and work["ops"] <= 100 and not work["captures"]
    alone = decoder(device, drafts=False, cuda_graphs=False, batch_size=1, **options)
    assert tokens(found) == tokens(alone.generate(rows, **settings))
