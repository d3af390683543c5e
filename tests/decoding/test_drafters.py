"""Drafts of every kind, none of which can change the output."""

import copy
import random

import pytest
import torch

from batchspec import Drafter
from tests.decoding.models import VOCAB, draft, oracle, target
from tests.decoding.support import PROMPTS, Scripted, answers, assert_stock, every_layout, every_mode, make


class Calling(Drafter):
    def __init__(self, propose):
        self.propose = propose


@every_layout
@pytest.mark.parametrize("family", ["gpt2", "deepseek_v3", "bloom"])
def test_a_draft_of_another_architecture(layout, family):
    assert_stock(make(drafter=target(family), layout=layout))


@every_layout
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_draft_of_another_dtype(layout, dtype):
    decoder = make(drafter=copy.deepcopy(target()).to(dtype), layout=layout)
    assert_stock(decoder)
    assert decoder.stats.draft_acceptance_rate > 0.7


@every_mode
def test_the_drafts_cache_holds_what_a_fresh_one_would(mode):
    """A stale key in it would cost only speed, so no other test would show it."""

    def from_scratch(rows, counts):
        pairs = zip(rows, counts, strict=True)
        return [oracle(draft(), [row.tokens], max_new_tokens=n)[0] if n else [] for row, n in pairs]

    def rounds(drafter):
        updates = make(drafter=drafter, draft_quantization=None, **mode).stream(PROMPTS, max_new_tokens=10)
        return [(update.index, update.token_ids) for update in updates]

    assert rounds(draft()) == rounds(Calling(from_scratch))


@every_mode
@pytest.mark.parametrize("form", ["lists", "tensor"])
def test_a_drafter_that_proposes_anything_at_all(mode, form):
    generator, honest = random.Random(0), Scripted(answers())

    def propose(rows, counts):
        junk = [-1, -7, VOCAB, 2**40, 0]
        drafts = [(row + [5] * 6)[:6] for row in honest.propose(rows, counts)]
        drafts = [[t if generator.random() < 0.7 else generator.choice(junk) for t in row] for row in drafts]
        if form == "tensor":
            return torch.tensor(drafts)[:, : generator.randrange(7)]
        return [row[: generator.randrange(7)] for row in drafts]

    decoder = make(drafter=Calling(propose), **mode)
    assert_stock(decoder)
    assert_stock(decoder, repetition_penalty=1.1)
    assert len(decoder.generate(PROMPTS, max_new_tokens=6, logprobs=True)[0].logprobs) == 6


@every_mode
def test_a_drafter_hears_what_was_accepted_and_which_rows_ended(mode):
    events = {index: [] for index in range(len(PROMPTS))}

    class Listening(Scripted):
        def observe(self, row, num_accepted):
            events[row.index].append((num_accepted, len(row.tokens) - row.num_prompt_tokens))

        def release(self, row):
            events[row.index].append("released")

    assert_stock(make(drafter=Listening(answers(), lambda row: row.index), **mode))
    assert events[2] == [(2, 3), (2, 6), (2, 9), (2, 12), "released"]
    assert events[4] == [(3, 4), (3, 8), (3, 12), "released"]
    assert all(row.index("released") == len(row) - 1 for row in events.values())


@pytest.mark.parametrize(
    ("proposal", "error", "message"),
    [([[3]], ValueError, "1 rows"), (torch.zeros(3, 2), TypeError, "int64"), (None, TypeError, "draft")],
)
def test_a_malformed_proposal(proposal, error, message):
    with pytest.raises(error, match=message):
        make(drafter=Calling(lambda rows, counts: proposal)).generate(PROMPTS)


def test_a_draft_is_never_run_at_k_zero():
    decoder = make(num_draft_tokens=0)
    with draft().register_forward_pre_hook(lambda *args: pytest.fail("the draft ran")):
        assert_stock(decoder)
