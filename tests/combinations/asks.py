"""The requests that a case may draw, and what stock `generate` gives each alone.

To add a setting, add a function to `FEATURES`. It changes an `Ask`: our settings, and what stock needs for
the same.
"""

import math
import random
from dataclasses import dataclass, field

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchspec import Request
from batchspec.sampling.noise import derive
from specdec_kernels import gumbel_argmax
from tests.combinations.targets import OVERFLOW
from tests.decoding.models import EOS, VOCAB, prompts, tokenizer

STEM = [token for token in prompts([80], seed=9)[0] if token != OVERFLOW]


@dataclass
class Ask:
    prompt: object  # as the decoder gets it
    ids: list
    ours: dict
    stock: dict
    features: set = field(default_factory=set)
    last: list = field(default_factory=list)  # stock's last processors, which do our sampling
    faults: list = field(default_factory=list)  # the callbacks that can be told to raise
    checks: list = field(default_factory=list)  # of a result, given the target
    candidates: list = field(default_factory=list)  # the tokens of its labels
    answer: list | None = None
    whole: bool = True  # if not, what follows `answer` is not defined

    @property
    def request(self):
        return Request(self.prompt, **self.ours)


class Flaky:
    """A callback that raises once, when it has been armed."""

    def __init__(self, function):
        self.function, self.countdown = function, -1

    def __call__(self, ids, scores):
        self.countdown -= 1
        if self.countdown == 0:
            raise InterruptedError
        return self.function(ids, scores)


def sampling(ask, rng):
    seed, temperature, top_k, top_p = rng.randrange(99), rng.choice([0.7, 1.5]), rng.choice([9, 50]), 0.9
    ask.ours |= {"do_sample": True, "seed": seed, "temperature": temperature, "top_k": top_k, "top_p": top_p}

    def choose(ids, scores):
        key = torch.tensor([derive(seed, ids.shape[1] - len(ask.ids))])
        token = gumbel_argmax(scores, key, torch.tensor([False]), "reference").clamp(min=0)
        return torch.nn.functional.one_hot(token, VOCAB).float()

    ask.last += [
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k),
        TopPLogitsWarper(top_p),
        choose,
    ]


def penalty(ask, rng):
    ask.ours["repetition_penalty"] = ask.stock["repetition_penalty"] = 1.5


def ends(ask, rng):
    if "grammar" not in ask.features:
        ask.ours["eos_token_id"] = ask.stock["eos_token_id"] = rng.sample(range(VOCAB), 6)


def grammar(ask, rng):
    places = ["ABC", "ABC", "-", "=", "0123"]
    allowed = [*(tokenizer().convert_tokens_to_ids(list(place)) for place in places), [EOS]]
    ask.ours |= {"regex": "[A-C]{2}-=[0-3]", "eos_token_id": EOS}
    ask.stock |= {
        "eos_token_id": EOS,
        "prefix_allowed_tokens_fn": lambda _, ids: allowed[min(len(ids) - len(ask.ids), 5)],
    }


def processor(ask, rng):
    def process(ids, scores):
        return scores + (torch.arange(VOCAB) % 3 == ids.shape[1] % 3)

    ask.faults.append(flaky := Flaky(process))
    ask.ours["logits_processor"], ask.stock["logits_processor"] = [flaky], [process]


def criterion(ask, rng):
    def stops(ids, scores):
        return ids[:, -2:].sum(1) % 7 == 0

    if "grammar" not in ask.features:
        ask.faults.append(flaky := Flaky(stops))
        ask.ours["stopping_criteria"], ask.stock["stopping_criteria"] = [flaky], [stops]


def logprobs(ask, rng):
    ask.ours |= {"logprobs": True, "prompt_logprobs": rng.random() < 0.6}

    def check(result, target):
        ids = torch.tensor([ask.ids + result.token_ids])
        if OVERFLOW not in ids:
            scores = (
                target.stock(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist()
            )
            assert result.logprobs == pytest.approx(scores[len(ask.ids) - 1 :], abs=2e-3)
            if ask.ours["prompt_logprobs"]:
                image = getattr(target.model.config, "image_token_id", None)
                own = [None if id_ == image else x for id_, x in zip(ask.ids, [None, *scores], strict=False)]
                assert result.prompt_logprobs == pytest.approx(own, abs=2e-3)

    ask.checks.append(check)


def labels(ask, rng):
    """Its row is scored and not decoded, so it joins no other feature. No label begins another."""
    if ask.features or OVERFLOW in ask.ids:
        return
    names = rng.sample(["A", "BC", "BAAC", "C-", "C=1", "0123"], rng.randint(1, 5))
    ask.ours["labels"], ask.candidates = names, [tokenizer().encode(name)[1:] for name in names]


FEATURES = [grammar, sampling, penalty, ends, processor, criterion, logprobs, labels]


def draw(rng: random.Random, target, features=FEATURES):
    """Prompts often begin alike, up to either side of a page's end, and some go on with the overflow."""
    tail = rng.choice([[], [], [OVERFLOW, 8], *(rng.sample(STEM, n) for n in (1, 3, 9))])
    ids = STEM[: rng.choice([1, 3, 3, 12, 12, 63, 64, 66])] + tail
    budget = {"max_new_tokens": rng.choice([1, 4, 7, 7])}
    ask = Ask(ids, ids, dict(budget), dict(budget))
    complete(ask, rng, target, features)
    return ask


def complete(ask, rng, target, features=FEATURES):
    """Draws an ask's features, and finds its answer."""
    for feature in features:
        if rng.random() < (0.6 if feature is labels else 0.2):
            feature(ask, rng)
            ask.features.add(feature.__name__)
    (_label if ask.candidates else _answer)(ask, target)


def _label(ask, target):
    totals = []
    for tokens in ask.candidates:
        scores = target.stock(torch.tensor([ask.ids + tokens])).logits[0, len(ask.ids) - 1 :].log_softmax(-1)
        totals.append(scores[range(len(tokens)), tokens].sum())
    expected = torch.stack(totals).log_softmax(0)
    ask.answer = ask.candidates[expected.argmax()]

    def check(result, target):
        assert list(map(math.log, result.label_probs.values())) == pytest.approx(expected.tolist(), abs=2e-3)

    ask.checks.append(check)


def _answer(ask, target):
    ids, settings = torch.tensor([ask.ids]), dict(ask.stock)
    settings["logits_processor"] = [*settings.get("logits_processor", ()), *ask.last]
    whole = target.stock.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    # What stock makes of NaN depends on its masks, unless it only takes the first of them.
    if OVERFLOW in whole[:-1] and (ask.features - {"ends", "criterion", "labels"} or not target.remembers):
        whole, ask.whole = whole[: whole.index(OVERFLOW) + 1], False
    ask.answer = whole[len(ask.ids) :]
