"""Heads under a grammar, and with prompts that are scored."""

import re

import pytest

from batchspec import Decoder
from batchspec.engine.forcing import Forcing
from tests.decoding.models import EOS, tokenizer, tokens
from tests.heads.support import PROMPTS, decoder_for

PATTERN = "[0-9]{3}-AB-[C-F]{4}"


def test_a_head_obeys_the_grammar_and_reads_a_prompt_that_is_scored(case, monkeypatch):
    settings = {"regex": PATTERN, "eos_token_id": EOS, "prompt_logprobs": True}
    wanted = Decoder(case.target, None, tokenizer(), num_draft_tokens=0).generate(PROMPTS, **settings)
    texts, amend = [], Forcing.amend

    def spy(self, rows, draft, cache):
        for row, guesses, count in zip(rows, draft.lists(), draft.counts, strict=True):
            texts.extend([tokenizer().decode((row.new_tokens + guesses[:count])[:11])] * bool(count))
        return amend(self, rows, draft, cache)

    monkeypatch.setattr(Forcing, "amend", spy)
    found = decoder_for(case, tokenizer=tokenizer()).generate(PROMPTS, **settings)
    assert tokens(found) == tokens(wanted)
    assert [r.prompt_logprobs for r in found] == [pytest.approx(r.prompt_logprobs, abs=1e-4) for r in wanted]
    assert len(texts) >= len(PROMPTS)
    assert all(re.fullmatch(PATTERN, text + "000-AB-CCCC"[len(text) :]) for text in texts)
