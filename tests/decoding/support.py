"""What the decoder's tests share besides models."""

import contextlib
import functools
import random
from dataclasses import dataclass

import pytest
import torch

from batchspec import Decoder, Drafter
from tests.decoding.models import draft, oracle, prompts, target, tokens

LAYOUTS = ("aligned", "ragged")
MODES = [{"layout": layout, "schedule": schedule} for layout in LAYOUTS for schedule in ("eqspec", "exspec")]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
every_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: "-".join(mode.values()))

PROMPTS = prompts()


def sampled(**axes):
    """Parametrizes a test with the fewest cases in which each value of each axis occurs.

    The test's name seeds which values meet. An axis is a sequence, or a function that draws one.
    """

    def decorate(test):
        rng, columns = random.Random(test.__name__), []
        for axis in axes.values():
            values = list(axis(rng) if callable(axis) else axis)
            columns.append(rng.sample(values, len(values)))
        cases = [[column[i % len(column)] for column in columns] for i in range(max(map(len, columns)))]
        return pytest.mark.parametrize(list(axes), cases, ids=_name)(test)

    return decorate


def _name(value):
    return "-".join(value.values()) if value in MODES else str(value)


def two_modes(rng):
    """Between them they have both layouts and both schedules."""
    return rng.choice([MODES[::3], MODES[1:3]])


in_two_modes = sampled(mode=two_modes)


def make(model=None, drafter="model", tokenizer=None, **options):
    """A decoder with fewer places than `PROMPTS` has rows, by default for the tiny llama and its draft."""
    model = target() if model is None else model
    drafter = draft() if drafter == "model" else drafter
    return Decoder(model, drafter, tokenizer, **{"batch_size": 3, "num_draft_tokens": 3} | options)


def expected(model, prompts, **settings):
    """`oracle`, remembered. Only for a model that never changes."""
    keys = [(model, repr(prompt), repr(sorted(settings.items()))) for prompt in prompts]
    for key, prompt in zip(keys, prompts, strict=True):
        if key not in _answers:
            (_answers[key],) = oracle(model, [prompt], **settings)
    return [list(_answers[key]) for key in keys]


_answers = {}


def assert_stock(decoder, prompts=PROMPTS, model=None, **settings):
    """The decoder gives each prompt what stock `generate` gives it alone. `model` replaces its target."""
    settings = settings if "max_length" in settings else {"max_new_tokens": 12} | settings
    results = decoder.generate(prompts, **settings)
    assert tokens(results) == expected(model or decoder.target, prompts, **settings)
    return results


def left_padded(prompts, pad=0):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(row)) + row for row in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts]),
    }


class Scripted(Drafter):
    """Knows the answers, and gets the first `right(row)` tokens of each draft right."""

    def __init__(self, answers, right=lambda row: 1000):
        self.answers, self.right = answers, right

    def propose(self, rows, counts):
        drafts = []
        for row, count in zip(rows, counts, strict=True):
            done, right = len(row.tokens) - row.num_prompt_tokens, self.right(row)
            truth = self.answers[row.index][done : done + count]
            drafts.append(truth[:right] + [token ^ 1 for token in truth[right:]])
        return drafts


@dataclass
class Forward:
    rows: int
    tokens: int  # filler included
    logits: int  # positions


@contextlib.contextmanager
def forwards(model):
    """Records the size of each forward of the model."""
    seen = []

    def record(module, args, kwargs, output):
        ids = kwargs["input_ids"]
        seen.append(Forward(len(ids), ids.numel(), output.logits.shape[:-1].numel()))

    with model.register_forward_hook(record, with_kwargs=True):
        yield seen


@functools.cache
def answers(new_tokens=12):
    """The tiny llama's, to `PROMPTS`."""
    return expected(target(), PROMPTS, max_new_tokens=new_tokens)


def poison_new_memory(monkeypatch):
    """Fills all new memory with NaN, and returns the shapes of the caches' buffers."""
    empty, shapes = torch.empty, []

    def poisoned_empty(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        shapes.extend([tensor.shape] if tensor.dim() == 4 else [])
        return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor

    monkeypatch.setattr(torch, "empty", poisoned_empty)
    return shapes
