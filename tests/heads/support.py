"""Runs a decoder whose head's drafts are recorded, and replaced by ones of scripted quality."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import torch

from batchspec import Decoder, load_draft
from batchspec.drafters.heads.proposer import HeadProposer
from batchspec.runtime.capture import CAPTURES
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
from tests.decoding.models import prompts, tokens
from tests.decoding.support import expected

PROMPTS = prompts((3, 9, 1, 14))


@dataclass
class Drafted:
    history: list[int]
    done: int  # new tokens in the history
    seed: int | None
    tokens: list[int]
    logits: torch.Tensor | None  # a replayed graph shows none


def decoder_for(case, **options):
    draft = (
        case.draft if isinstance(case.draft, str | torch.nn.Module) else load_draft(case.draft, case.target)
    )
    settings = {"batch_size": 3, "num_draft_tokens": 3, "draft_quantization": None} | options
    return Decoder(case.target, draft, **settings)


@contextlib.contextmanager
def recording(answers, logits=True):
    """A random head is hardly ever right. So the target gets drafts of which it accepts none, some or all."""
    drafted, seen, logits = [], [], logits and "cpu" not in CAPTURES
    propose, guess = HeadProposer.propose, Sampler.guess

    def spy(sampler, rows, ahead, size, width=1):
        step = guess(sampler, rows, ahead, size, width)

        def function(plan, scores):
            seen.append(scores.view(size, width, -1).clone())
            return step.function(plan, scores)

        return step._replace(function=function) if logits else step

    def scripted(proposer, rows, counts):
        seen.clear()
        real = propose(proposer, rows, counts)
        script, scores = torch.full_like(real.tokens, -1), iter(torch.cat(seen, 1) if seen else ())
        for i, (row, count) in enumerate(zip(rows, real.counts, strict=True)):
            assert (real.tokens[i, count:] == -1).all()
            if count:
                found = next(scores)[:count] if logits else None
                done = len(row.tokens) - row.num_prompt_tokens
                drafted.append(
                    Drafted(list(row.tokens), done, row.seed, real.tokens[i, :count].tolist(), found)
                )
                script[i, :count] = torch.tensor(answers[row.index][done : done + count])
                script[i, (row.index + len(drafted)) % 4 : count] ^= 1
        return Draft(script, real.counts)

    with mock.patch.object(HeadProposer, "propose", scripted), mock.patch.object(Sampler, "guess", spy):
        yield drafted


def oracle_logits(case, found):
    """What the head's oracle gives for a recorded draft. Many tests meet the same ones."""
    return _remembered(case.oracle, tuple(found.history), tuple(found.tokens))


@functools.cache
@torch.no_grad()
def _remembered(oracle, history, draft):
    return oracle(list(history), list(draft))


def assert_drafts_as_oracle(case, decoder, prompts=PROMPTS, new_tokens=9, logits=True):
    """The output is the target's, and each round's draft for each row is that of the head's oracle."""
    answers = expected(case.target, prompts, max_new_tokens=new_tokens)
    with recording(answers, logits) as drafted:
        assert tokens(decoder.generate(prompts, max_new_tokens=new_tokens)) == answers
    stats = decoder.stats
    assert 0 < stats.num_accepted_draft_tokens < stats.num_draft_tokens
    for prompt in prompts:
        assert any(found.history[: len(prompt)] == prompt for found in drafted)
    for found in drafted:
        wanted = oracle_logits(case, found)
        assert found.tokens == wanted.argmax(-1).tolist()
        if logits and "cpu" not in CAPTURES:
            torch.testing.assert_close(found.logits, wanted, rtol=0, atol=5e-4)
    return drafted
