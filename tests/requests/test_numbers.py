"""Warpers, penalties and log-probabilities against their definitions, and numbers that allow no token."""

import itertools
from collections import Counter

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from batchspec import Request
from batchspec.engine import scoring
from batchspec.runtime.step import Executor
from batchspec.sampling import choice
from batchspec.sampling.draft import Draft
from batchspec.sampling.noise import derive
from batchspec.sampling.sampler import Sampler
from batchspec.sampling.sequence import Sequence
from batchspec.sampling.warpers import Warpers, Warping, warp
from specdec_kernels.reference.sampling import gumbel
from tests.decoding.models import VOCAB, build, oracle, prompts, target, tokens
from tests.decoding.support import MODES, PROMPTS, answers, forwards, left_padded, make

SAMPLED = {"do_sample": True, "seed": 0}


def warpers(**values):
    return Warpers.of(getattr(transformers, f"{name}LogitsWarper")(value) for name, value in values.items())


@pytest.mark.parametrize("coarseness", [0, 0.125, 2], ids=["no ties", "as bf16", "mostly ties"])
def test_warping_in_place_keeps_the_tokens_that_stock_keeps(coarseness, monkeypatch):
    scores = 3 * torch.randn(40, 200, generator=torch.Generator().manual_seed(0))
    scores = (scores / coarseness).round() * coarseness if coarseness else scores
    scores[:5, 3:] = -torch.inf
    sort = torch.sort
    monkeypatch.setattr(torch, "sort", lambda *args, **kwargs: sort(*args, **kwargs, stable=True))
    grid = itertools.product((None, 1, 7, 50, 999), (0.0, 0.313, 0.937), (0.0, 0.07, 1.0))
    others = [
        *({name: floor} for name in ("Epsilon", "Eta") for floor in (3e-4, 0.02, 0.9)),
        {"TopH": 0.6, "TopP": 0.9, "Typical": 0.7, "Eta": 0.01},
        {"MinP": 0.01, "TopP": 0.8, "Temperature": 3.0, "TopK": 4},
    ]
    for values in [*({"Temperature": 0.7, "TopK": k, "TopP": p, "MinP": m} for k, p, m in grid), *others]:
        steps, wanted = warpers(**{name: x for name, x in values.items() if x is not None}), scores
        for step in steps.steps.values():
            wanted = step(None, wanted)
        assert torch.equal(warp(steps, scores.clone()), wanted), values


@pytest.mark.parametrize("at_once", [1, 7, 99])
def test_each_row_of_a_mixed_batch_gets_its_own_warpers(at_once, monkeypatch):
    monkeypatch.setattr(choice, "AT_ONCE", at_once * 50)
    top_p, top_k = transformers.TopPLogitsWarper, transformers.TopKLogitsWarper
    own = [
        *(warpers(Temperature=t, TopK=k, TopP=p) for t, k, p in [(0.5, 9, 0.9), (3.0, 4, 0.7)]),
        *(warpers(), warpers(MinP=0.3), warpers(Eta=0.2), warpers(Epsilon=0.05), warpers(TopH=0.5)),
        *(warpers(Typical=mass) for mass in (0.2, 0.2, 0.9)),
        Warpers.of([top_p(0.8), top_k(3), top_p(0.7)]),
        Warpers.of([top_p(0.1, min_tokens_to_keep=3), top_k(2, filter_value=0.0)]),
    ]
    rules = [choice.Rule(steps, seed, 5) for seed in (None, 1, -(2**70)) for steps in own]
    logits = torch.randn(len(rules) + 2, 3, 50, generator=torch.Generator().manual_seed(0))
    step = choice.choice(rules, len(logits), 3, "auto", exact=False)
    found = step.function(torch.from_numpy(step.plan), logits.flatten(0, 1))[0].view(-1, 3)
    for rule, scores, row in zip(rules, logits, found, strict=False):
        for warper in rule.warpers.steps.values():
            scores = warper(None, scores)
        if rule.seed is not None:
            scores = scores + gumbel(torch.tensor([derive(rule.seed, 5 + j) for j in range(3)]), 50)
        assert torch.equal(row, scores.argmax(-1)), rule


def test_stock_warpers_that_print_alike_stay_apart():
    steps = [transformers.EtaLogitsWarper(floor, min_tokens_to_keep=2) for floor in (2.6e-4, 3.4e-4)] * 4
    scores = 3 * torch.randn(8, 2000, generator=torch.Generator().manual_seed(0))
    wanted = torch.cat([step(None, row[None]) for step, row in zip(steps, scores, strict=True)])
    warping = Warping([Warpers.of([step]) for step in steps], 8)
    warping.apply(scores, torch.from_numpy(warping.values), "auto")
    assert torch.equal(scores, wanted)


def test_the_keys_of_the_noise_never_change():
    """These are the first release's."""
    keys = [derive(*pair) for pair in [(0, 0), (-5, 7), (2**70 + 3, -2)]]
    assert keys == [2812178212566171247, 1165885948976377843, 5056167959659482094]


class Peak(TorchDispatchMode):
    """The most bytes that were held at once in storage made under it."""

    def __init__(self, *earlier):
        super().__init__()
        self.live, self.nbytes = {id(tensor.untyped_storage()): (None, 0) for tensor in earlier}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.live = {key: pair for key, pair in self.live.items() if not (pair[0] and pair[0].expired())}
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if torch.is_tensor(leaf)):
            reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
            self.live.setdefault(id(storage), (reference, storage.nbytes()))
        self.nbytes = max(self.nbytes, sum(size for _, size in self.live.values()))
        return result


@pytest.mark.parametrize(
    ("values", "more"),
    [
        ({}, {}),
        ({"Temperature": 0.7, "TopK": 20, "TopP": 0.8, "MinP": 0.05}, {}),
        ({"Temperature": 0.7, "TopP": 0.8}, {}),
        ({"TopH": 0.5, "Epsilon": 1e-3, "Eta": 1e-3}, {}),
        ({"TopP": 0.8}, {"processors": (lambda ids, scores: scores + 1,) * 2}),
    ],
    ids=["unwarped", "top-k first", "top-p alone", "by entropy", "processors"],
)
def test_sampling_takes_under_three_copies_and_no_more_for_a_larger_batch(values, more, monkeypatch):
    steps, width = warpers(**values), 1

    def peak(size):
        logits, draft = torch.randn(size, width, 4096).bfloat16(), torch.ones(size, width - 1).long()
        rows = [Sequence(i, [3], 1, 9, warpers=steps, seed=i, logprobs=[], **more) for i in range(size)]
        with Peak(logits) as seen:
            Sampler(Executor(logits.device)).commit(rows, logits, Draft.of(draft.tolist()))
        return seen.nbytes / (4 * 4096)

    assert 1 < peak(1) < 3
    monkeypatch.setattr(choice, "AT_ONCE", 4 * 4096)
    assert peak(64) < 1.1 * peak(16)


def test_chunks_change_no_result(monkeypatch):
    own = [{"top_k": 5}, {"do_sample": False}, {"top_k": 0, "top_p": 0.8}, *[{"repetition_penalty": 1.3}] * 2]
    rows = [Request(prompt, **settings) for prompt, settings in zip(PROMPTS, own, strict=True)]
    decoder, settings = make(batch_size=5, exact=True), SAMPLED | {"top_logprobs": 2, "max_new_tokens": 6}
    wanted = decoder.generate(rows, **settings)
    monkeypatch.setattr(choice, "AT_ONCE", VOCAB)
    assert decoder.generate(rows, **settings) == wanted
    assert make(drafter=None, batch_size=1, exact=True).generate(rows, **settings) == wanted


def spoil(value):
    return lambda ids, scores: scores.fill_(value) if ids.shape[1] == len(PROMPTS[1]) + 2 else scores


@pytest.mark.parametrize(
    ("settings", "value"),
    [
        ({}, -torch.inf),
        *(
            (SAMPLED | more, x)
            for more in ({}, {"top_p": 0.9, "min_p": 0.1})
            for x in (torch.nan, -torch.inf)
        ),
    ],
    ids=str,
)
def test_a_row_without_a_token_is_an_error_of_its_own(settings, value):
    decoder, settings = make(), settings | {"max_new_tokens": 4, "logprobs": True}
    rows = [PROMPTS[0], Request(PROMPTS[1], logits_processor=[spoil(value)]), PROMPTS[2]]
    for method in (decoder.generate, decoder.stream):
        with pytest.raises(ValueError, match="prompt 1: no token"):
            list(method(rows, **settings))
    wanted, results = tokens(decoder.generate(PROMPTS[:3], **settings)), {}
    with decoder.engine(**settings) as engine:
        for row in rows:
            engine.add(row)
        while engine.num_unfinished:
            results |= {update.index: update.result for update in engine.step()}
    assert tokens(map(results.get, range(3))) == [wanted[0], wanted[1][:2], wanted[2]]
    assert (results[1].finish_reason, len(results[1].logprobs)) == ("error", 2)
    assert "NaN" in results[1].error and results[0].error is None


@pytest.mark.parametrize("callbacks", [{}, {"stopping_criteria": [lambda *_: False]}], ids=list)
def test_through_the_hook_sampling_from_nan_is_an_error_and_greedy_search_is_stocks(callbacks):
    model = build()
    decoder = make(model, None)
    model.get_input_embeddings().weight.data[1] = torch.nan
    inputs = left_padded([[3, 4], [5, 1]]) | callbacks | {"max_new_tokens": 2}
    with pytest.raises(ValueError, match="prompt 1: no token"):
        model.generate(**inputs, **SAMPLED, custom_generate=decoder)
    assert torch.equal(model.generate(**inputs, custom_generate=decoder), model.generate(**inputs))


@pytest.mark.parametrize("temperature", [5e-324, 1e-45, 1e-38, 2e-20])
def test_a_temperature_that_would_overflow_is_greedy(temperature):
    decoder, settings = make(), {"do_sample": True, "temperature": temperature, "max_new_tokens": 4}
    wanted = [row[:4] for row in answers()]
    assert tokens(decoder.generate(PROMPTS, **settings, top_p=0.9, num_return_sequences=2))[1::2] == wanted
    hooked = {"logits_processor": [lambda ids, scores: scores], "custom_generate": decoder}
    assert target().generate(**left_padded(PROMPTS), **settings, **hooked)[:, -4:].tolist() == wanted


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (-1.5, 0.5)])
def test_penalties_count_the_new_tokens_only(presence, frequency):
    def by_hand(prompt):
        def penalize(ids, scores):
            for token, count in Counter(ids[0, len(prompt) :].tolist()).items():
                scores[0, token] -= presence + frequency * count
            return scores

        return oracle(target(), [prompt], logits_processor=[penalize], max_new_tokens=12)[0]

    settings = {"presence_penalty": presence, "frequency_penalty": frequency, "max_new_tokens": 12}
    assert tokens(make().generate(PROMPTS, **settings)) == list(map(by_hand, PROMPTS)) != answers()


@torch.no_grad()
def logprobs_of(ids):
    return target()(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.mark.parametrize(
    ("layout", "settings"),
    [("aligned", {}), ("ragged", SAMPLED | {"top_k": 2}), ("ragged", {"repetition_penalty": 2.0})],
)
def test_top_logprobs_are_the_models_own(layout, settings):
    counts = [3, 0, 1, VOCAB, 2]
    rows = [Request(prompt, top_logprobs=n) for prompt, n in zip(PROMPTS, counts, strict=True)]
    results = make(layout=layout).generate(rows, max_new_tokens=6, eos_token_id=answers()[0][3], **settings)
    assert results[1].top_logprobs is results[1].logprobs is None
    for prompt, count, result in zip(PROMPTS, counts, results, strict=True):
        if count:
            wanted = logprobs_of(prompt + result.token_ids)[len(prompt) - 1 : -1]
            for found, own, token, scores in zip(
                result.top_logprobs, result.logprobs, result.token_ids, wanted, strict=True
            ):
                values, ids = (part.tolist() for part in scores.topk(count))
                assert found == pytest.approx(dict(zip(ids, values, strict=True)), abs=1e-4)
                assert list(found.values()) == sorted(found.values(), reverse=True)
                assert own == pytest.approx(scores[token].item(), abs=1e-4)


@pytest.mark.parametrize("mode", [MODES[0], MODES[3]], ids=str)
def test_prompt_logprobs_are_chunked_and_right_when_prefixes_are_shared(mode, monkeypatch):
    monkeypatch.setattr(scoring, "_MOST_SCORES", 48 * VOCAB)
    (common,), decoder = prompts([70], seed=5), make(**mode)
    texts = [common + prompt for prompt in PROMPTS[:3]] + [[7], common, common + PROMPTS[0]]
    rows = [Request(text, prompt_logprobs=i not in (0, 4)) for i, text in enumerate(texts)]
    settings = SAMPLED | {"max_new_tokens": 4, "num_return_sequences": 2}
    with forwards(target()) as seen:
        results = decoder.generate(rows, **settings)
    assert max(forward.logits for forward in seen) <= 48 * (1 if mode["layout"] == "ragged" else 2)
    assert decoder.stats.num_cached_prompt_tokens
    assert tokens(results) == tokens(decoder.generate(texts, **settings))
    for n, result in enumerate(results):
        text = texts[n // 2]
        wanted = [None, *logprobs_of(text)[range(len(text) - 1), text[1:]].tolist()]
        assert result.prompt_logprobs == (None if n // 2 in (0, 4) else pytest.approx(wanted, abs=1e-4))


def test_scoring_a_prompt_reads_it_once():
    decoder = make(drafter=None)
    with forwards(target()) as seen:
        decoder.generate(PROMPTS, prompt_logprobs=True, max_new_tokens=1)
    assert sum(forward.tokens for forward in seen) == sum(map(len, PROMPTS))


def test_a_prompt_that_was_never_read_has_no_logprobs():
    with make(drafter=None).engine(prompt_logprobs=True) as engine:
        engine.abort(engine.add(PROMPTS[0]))
        assert engine.step()[0].result.prompt_logprobs is None


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"top_logprobs": VOCAB + 1}, ValueError),
        ({"top_logprobs": True}, TypeError),
        ({"prompt_logprobs": 3}, TypeError),
        ({"presence_penalty": 2.5}, ValueError),
        ({"frequency_penalty": float("nan")}, ValueError),
        ({"skip_special_tokens": "no"}, TypeError),
    ],
)
def test_a_bad_setting_is_named(settings, error):
    with pytest.raises(error, match=next(iter(settings))):
        make(drafter=None).generate(PROMPTS, **settings)


@pytest.mark.parametrize("method", ["generate", "stream"])
def test_progress_shows_the_bar_of_jobs(method, capsys):
    decode = getattr(make(), method)
    quiet = list(decode(PROMPTS, max_new_tokens=4))
    assert not capsys.readouterr().err
    assert list(decode(PROMPTS, max_new_tokens=4, progress=True)) == quiet
    shown = capsys.readouterr()
    assert "5/5" in shown.err and "tok/s, acceptance" in shown.err and not shown.out
