"""SmolLM2 in fp32. Set SPEC_BENCH to Spec-Bench's question.jsonl to add a question of each of its tasks."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from batchspec import Decoder
from tests.decoding.models import tokens
from tests.decoding.support import every_mode, expected

pytestmark = pytest.mark.hub

QUESTIONS = [
    "What is the capital of France?",
    "Écris « bonjour » en japonais.",
    "Write a Python function that adds two numbers, and explain in a sentence how it works.",
]
TASKS = ("writing", "translation", "summarization", "qa", "math_reasoning", "rag")


@pytest.fixture(scope="module")
def smol():
    names = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M")]
    models = [AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names]
    return *models, AutoTokenizer.from_pretrained(names[0])


def assert_stock_answers(smol, questions, mode):
    model, _, tokenizer = smol
    chats = [[{"role": "user", "content": question}] for question in questions]
    ids = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    decoder = Decoder(*smol, batch_size=2, num_draft_tokens=3, **mode)
    results = decoder.generate(chats, max_new_tokens=12)
    assert tokens(results) == expected(model, ids, max_new_tokens=12)
    assert decoder.stats.draft_acceptance_rate > 0.3
    return results


@every_mode
def test_chats(smol, mode):
    first, _, last = assert_stock_answers(smol, QUESTIONS, mode)
    assert "Paris" in first.text and "<|im_end|>" not in first.text
    assert (first.finish_reason, last.finish_reason) == ("stop", "length")


@every_mode
@pytest.mark.skipif(not os.environ.get("SPEC_BENCH"), reason="SPEC_BENCH is not set")
def test_spec_bench(smol, mode):
    rows = [json.loads(line) for line in Path(os.environ["SPEC_BENCH"]).read_text("utf-8").splitlines()]
    shortest = [min((row["turns"][0] for row in rows if row["category"] == task), key=len) for task in TASKS]
    assert_stock_answers(smol, shortest, mode)
