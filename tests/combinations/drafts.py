"""The drafts that a case may draw. To add a kind, add it to `DRAFTS`.

Each takes the target, the right answers and a random generator. It returns the draft and the options
that go with it, or None if it does not suit that target.
"""

import functools

import torch

from batchspec import load_draft
from batchspec.drafters.heads.eagle3 import Eagle3
from batchspec.drafters.self_draft import why_not_self
from tests.combinations.targets import OVERFLOW, new_folder
from tests.decoding.models import VOCAB, perturbed, shuffled, tokenizer
from tests.decoding.support import Scripted
from tests.heads import oracles

FORMATS = ("auto", "int4", None)


class Hostile(Scripted):
    """Is right for a while, and then proposes the token that overflows, or raises."""

    faults = 0  # that it may still raise

    def __init__(self, answers, rng):
        super().__init__(answers)
        self.rng = rng

    def propose(self, rows, counts):
        if self.faults and self.rng.random() < 0.3:
            self.faults -= 1
            raise InterruptedError
        drafts = super().propose(rows, counts)
        return [[*truth[: self.rng.randrange(6)], OVERFLOW, 0, 0] for truth in drafts]


@functools.cache
def near(target):
    return perturbed(target.finite)


@functools.cache
def translated(target):
    model, its_tokenizer = shuffled(near(target), tokenizer())
    return model, {"draft_tokenizer": its_tokenizer}


@functools.cache
def dflash(target):
    return load_draft(oracles.assistant(new_folder(), target.finite).draft, target.model)


@functools.cache
def eagle3(target):
    sizes = oracles.SIZES | {"num_hidden_layers": 1, "vocab_size": VOCAB}
    head = Eagle3(sizes | {"eagle_aux_hidden_state_layer_ids": [0, 1]}, 2)
    head.token_ids = torch.arange(VOCAB)
    return oracles.randomized(head)


DRAFTS = {
    "none": lambda target, answers, rng: (None, {}),
    "ngram": lambda target, answers, rng: ("ngram", {}),
    "hostile": lambda target, answers, rng: (Hostile(answers, rng), {}),
    "model": lambda target, answers, rng: (near(target), {"draft_quantization": rng.choice(FORMATS)}),
    "self": lambda target, answers, rng: None if why_not_self(target.model, "auto") else ("self", {}),
    "translated": lambda target, answers, rng: translated(target),
    "dflash": lambda target, answers, rng: (dflash(target), {}),
    "eagle3": lambda target, answers, rng: (eagle3(target), {}),
    "mtp": lambda target, answers, rng: ("mtp", {}) if target.model.name_or_path else None,
}
