"""Real models. Set SPEC_BENCH to Spec-Bench's question.jsonl to add a question of each of its tasks."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from batchspec import Decoder
from tests.decoding.models import tokens
from tests.decoding.support import expected, in_two_modes

pytestmark = pytest.mark.hub

QUESTIONS = [
    "What is the capital of France?",
    "Écris « bonjour » en japonais.",
    "Write a Python function that adds two numbers, and explain in a sentence how it works.",
]
TASKS = ("writing", "translation", "summarization", "qa", "math_reasoning", "rag")


@pytest.fixture(scope="module")
def smol():
    """The draft is the same model without two of its middle layers."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    for layer in draft.model.layers[14:16]:
        layer.mlp.down_proj.weight.data.zero_()
        layer.self_attn.o_proj.weight.data.zero_()
    return model, draft, AutoTokenizer.from_pretrained(name)


def assert_stock_answers(smol, questions, mode):
    model, _, tokenizer = smol
    chats = [[{"role": "user", "content": question}] for question in questions]
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    decoder = Decoder(*smol, batch_size=2, num_draft_tokens=3, **mode)
    results = decoder.generate(chats, max_new_tokens=12)
    assert tokens(results) == expected(model, ids, max_new_tokens=12)
    assert 0.3 < decoder.stats.draft_acceptance_rate < 1
    return results


@in_two_modes
def test_chats(smol, mode):
    first, _, last = assert_stock_answers(smol, QUESTIONS, mode)
    assert "Paris" in first.text and "<|im_end|>" not in first.text
    assert (first.finish_reason, last.finish_reason) == ("stop", "length")


@in_two_modes
@pytest.mark.skipif(not os.environ.get("SPEC_BENCH"), reason="SPEC_BENCH is not set")
def test_spec_bench(smol, mode):
    rows = [json.loads(line) for line in Path(os.environ["SPEC_BENCH"]).read_text("utf-8").splitlines()]
    shortest = [min((row["turns"][0] for row in rows if row["category"] == task), key=len) for task in TASKS]
    assert_stock_answers(smol, shortest, mode)


def test_rounding_does_not_cost_a_sensitive_model_the_ragged_layout():
    """On a string of rare tokens, this model's own logits in bf16 are far from those in fp32."""
    name = "HuggingFaceTB/SmolVLM-500M-Instruct"
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.bfloat16)
    ids = [AutoTokenizer.from_pretrained(name)("Monday, Tuesday, Wednesday,").input_ids]
    results = Decoder(model, "ngram", layout="ragged").generate(ids, max_new_tokens=4)
    assert tokens(results) == expected(model, ids, max_new_tokens=4)
