"""Sampling follows the target's distribution, and a seed fixes it whatever else changes."""

from collections import Counter

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchspec import Request
from batchspec.sampling import choice as sampling
from batchspec.sampling.noise import derive
from specdec_kernels.reference.sampling import gumbel
from tests.decoding.models import draft, target, tokens
from tests.decoding.support import (
    LAYOUTS,
    PROMPTS,
    answers,
    every_layout,
    in_two_modes,
    make,
    sampled,
    two_modes,
)

SAMPLED = {"do_sample": True, "max_new_tokens": 10}
VOCAB, DRAWS = 8, 1000
PROMPT = [3, 4, 5, 6, 7, 3, 4, 6, 5, 4, 7, 3]  # every token has a follower for the n-gram draft to propose
WARPED = {
    "temperature": ({"temperature": 1.6}, [TemperatureLogitsWarper(1.6)]),
    "top_k": ({"top_k": 2, "temperature": 2.0}, [TemperatureLogitsWarper(2.0), TopKLogitsWarper(2)]),
    "top_p": ({"top_p": 0.8, "temperature": 2.0}, [TemperatureLogitsWarper(2.0), TopPLogitsWarper(0.8)]),
    "min_p": ({"min_p": 0.15}, [MinPLogitsWarper(0.15)]),
}


def p_value(counts, probabilities):
    """Of Pearson's chi-square, with the rare outcomes pooled."""
    if counts[probabilities == 0].any():
        return 0.0
    wanted = probabilities.double() * counts.sum()
    rare = wanted < 5
    counts, wanted = (torch.cat([x[~rare], x[rare].sum()[None]]) for x in (counts.double(), wanted))
    counts, wanted = counts[wanted > 0], wanted[wanted > 0]
    statistic = ((counts - wanted) ** 2 / wanted).sum()
    return torch.special.gammaincc(torch.tensor((len(wanted) - 1) / 2), statistic / 2).item()


def fit(decoder, kind):
    """How well the first two tokens of many answers fit the target's joint distribution."""
    settings, warpers = WARPED[kind]
    with torch.no_grad():
        logits = decoder.target(torch.tensor([[*PROMPT, token] for token in range(VOCAB)])).logits
    scores = torch.cat([logits[:1, -2], logits[:, -1]])
    for warper in warpers:
        scores = warper(None, scores)
    joint = scores[0].softmax(-1)[:, None] * scores[1:].softmax(-1)
    results = decoder.generate(
        [PROMPT], do_sample=True, max_new_tokens=2, num_return_sequences=DRAWS, seed=0, **settings
    )
    seen = Counter(answer[0] * VOCAB + answer[1] for answer in tokens(results))
    return p_value(torch.tensor([seen[pair] for pair in range(VOCAB**2)]), joint.flatten())


def wide(drafter, **options):
    drafter = target(vocab_size=VOCAB, seed=1) if drafter == "unrelated" else drafter
    return make(target(vocab_size=VOCAB), drafter, batch_size=250, **options)


@pytest.mark.parametrize(
    ("kind", "drafter", "layout"),
    [
        ("temperature", "ngram", "aligned"),
        ("temperature", "unrelated", "ragged"),
        ("top_k", "unrelated", "aligned"),
        ("top_p", "ngram", "ragged"),
        ("min_p", None, "ragged"),
    ],
)
def test_samples_follow_the_targets_distribution(kind, drafter, layout):
    decoder = wide(drafter, layout=layout, schedule="eqspec")
    assert fit(decoder, kind) > 0.001
    assert drafter is None or 0 < decoder.stats.draft_acceptance_rate < 1


@pytest.mark.parametrize("fault", ["negated noise", "the same noise at every position"])
def test_a_wrong_sampler_fails_that_test(fault, monkeypatch):
    if fault == "negated noise":

        def negated(scores, keys, *_):
            return (scores - gumbel(keys.flatten(), scores.shape[-1]).view(scores.shape)).argmax(-1)

        monkeypatch.setattr(sampling, "gumbel_argmax", negated)
    else:

        def unmoving(seeds, positions, width):
            return [[derive(seed, 0)] * width for seed in seeds]

        monkeypatch.setattr(sampling, "derive_many", unmoving)
    assert fit(wide(None), "temperature") < 1e-6


def test_the_noise_is_gumbel_and_independent_across_seeds_positions_and_tokens():
    keys = [derive(seed, position) for seed in range(40) for position in range(40)]
    noise = gumbel(torch.tensor(keys), 100).view(40, 40, 100)
    eighths = (noise.neg().exp().neg().exp() * 8).long().clamp(max=7)
    for axis in range(3):
        first, second = eighths.unflatten(axis, (-1, 2)).unbind(axis + 1)
        assert p_value((first * 8 + second).flatten().bincount(), torch.full((64,), 1 / 64)) > 0.001
    assert torch.equal(gumbel(torch.tensor(keys[5:6]), 30)[0], noise[0, 5, :30])


@sampled(mode=two_modes, extra=[{"top_p": 0.9}, {"repetition_penalty": 1.3}])
def test_a_seeded_output_depends_on_nothing_else(mode, extra):
    settings = SAMPLED | extra | {"seed": [11, -2, 2**70, 0, 11]}
    wanted = tokens(make(drafter=None, batch_size=1, layout="aligned").generate(PROMPTS, **settings))
    assert wanted != [row[:10] for row in answers()]
    for drafter, k, batch_size in ((draft(), 4, 2), ("ngram", 2, 5), (target("gpt2"), "auto", 3)):
        decoder = make(drafter=drafter, num_draft_tokens=k, batch_size=batch_size, **mode)
        assert tokens(decoder.generate(PROMPTS, **settings)) == wanted
    settings["seed"] = settings["seed"][::-1]
    assert tokens(decoder.generate(PROMPTS[::-1], **settings)) == wanted[::-1]


@every_layout
def test_the_draft_shares_the_targets_noise(layout):
    decoder = make(drafter=target(), layout=layout)
    decoder.generate(PROMPTS, **SAMPLED, temperature=1.5, top_k=10, seed=0)
    assert decoder.stats.draft_acceptance_rate == 1


@in_two_modes
def test_seeded_unseeded_and_greedy_rows_together(mode):
    decoder, prompt = make(batch_size=5, **mode), PROMPTS[1]
    rows = [
        Request(prompt, seed=7),
        prompt,
        Request(prompt, do_sample=False),
        prompt,
        Request(prompt, seed=7),
    ]
    torch.manual_seed(0)
    first, second = (tokens(decoder.generate(rows, **SAMPLED)) for _ in range(2))
    (alone,) = tokens(decoder.generate([prompt], **SAMPLED, seed=[7]))
    assert first[::2] == second[::2] == [alone, answers()[1][:10], alone]
    assert len({tuple(row) for row in first + second}) == 6
    torch.manual_seed(0)
    assert tokens(decoder.generate(rows, **SAMPLED)) == first


def test_one_seed_gives_each_prompt_and_sample_its_own():
    decoder, rows = make(), [PROMPTS[0]] * 2
    found = tokens(decoder.generate(rows, **SAMPLED, seed=1, num_return_sequences=3))
    others = tokens(decoder.generate(rows, **SAMPLED, seed=2, num_return_sequences=3))
    assert len({tuple(row) for row in found + others}) == 12
    assert tokens(decoder.generate(rows, **SAMPLED, seed=1)) == found[::3]


@pytest.mark.parametrize(
    "settings",
    [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-5}, {"epsilon_cutoff": 0.999}],
    ids=str,
)
def test_the_narrowest_sampling_is_greedy(settings):
    assert (
        tokens(make().generate(PROMPTS, do_sample=True, max_new_tokens=12, seed=0, **settings)) == answers()
    )


@sampled(layout=LAYOUTS, settings=[{}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 2.0}])
def test_logprobs_are_the_models_own_before_any_processing(layout, settings):
    rows = [Request(prompt, logprobs=i != 1) for i, prompt in enumerate(PROMPTS)]
    results = make(layout=layout).generate(
        rows, max_new_tokens=9, eos_token_id=answers()[0][4], seed=0, **settings
    )
    assert results[1].logprobs is None
    for prompt, result in zip(PROMPTS[::2], results[::2], strict=True):
        logits = target()(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(-1)[range(len(logits)), result.token_ids]
        assert result.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
