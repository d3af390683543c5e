"""A tiny random model of Qwen's kind, with its tags, and a way to put words in its mouth."""

import copy
import functools

import torch

from tests.decoding import models
from tests.decoding.support import make

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
CHAT = [{"role": "user", "content": "Hi"}]
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{{ begun }}{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open_pattern": r"\s*<tool_call>",
            "close": "</tool_call>",
            "repeats": True,
            "content": "json",
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {},
    },
}
ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "parameters": {
            "type": "object",
            "properties": {"a": {"$ref": "#/$defs/digit"}, "b": {"enum": ["x", "é"]}},
            "required": ["a"],
            "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}},
        },
    },
}
TOOLS = [ADD, {"type": "function", "function": {"name": "now"}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
PARSED = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}


@functools.cache
def tokenizer(tags=True):
    """With `tags` each has a token, and without they are spelled out."""
    words = copy.deepcopy(models.tokenizer())
    words.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    words.add_tokens(TAGS * tags)
    words.chat_template = CHAT_TEMPLATE
    return words


def model(family="qwen3"):
    return models.target(family, vocab_size=len(tokenizer()), max_position_embeddings=512)


@functools.cache
def decoder(family="qwen3", tags=True):
    return make(model(family), None, tokenizer(tags))


def saying(words, text):
    """Settings under which a row prefers to write this text, as far as a grammar allows, and then to end."""
    script = [*words.encode(text, add_special_tokens=False), words.eos_token_id]
    start = []

    def prefer(ids, scores):
        start[:] = start or [ids.shape[1]]
        wanted = script[min(ids.shape[1] - start[0], len(script) - 1)]
        return scores + 100.0 * (torch.arange(scores.shape[1]) == wanted)

    return {"logits_processor": [prefer], "max_new_tokens": len(script) + 40}
