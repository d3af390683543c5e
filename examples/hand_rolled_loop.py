"""Greedy batched speculative decoding in a loop of your own: `python examples/hand_rolled_loop.py`."""

import inspect

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from batchspec import realign_cache
from specdec_kernels import accept, rebuild


def forward(model, cache, ids, mask, count=1):
    """Feed the columns that the cache lacks, and return the logits of the last `count`."""
    seen, positions = cache.get_seq_length(), (mask.cumsum(1) - 1).clamp(min=0)
    keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    inputs = {"attention_mask": mask, "position_ids": positions[:, seen:], keyword: cache}
    return model(ids[:, seen:], **inputs, use_cache=True, logits_to_keep=count).logits


@torch.inference_mode()
def generate(target, draft, ids, mask, max_new_tokens, eos_token_id, k=4):
    """The new tokens of each row of a left-padded batch."""
    target_cache, draft_cache = DynamicCache(), DynamicCache()
    outputs, running = [[] for _ in ids], set(range(len(ids)))
    while running:
        for _ in range(k):
            token = forward(draft, draft_cache, ids, mask).argmax(-1)
            ids, mask = torch.cat([ids, token], 1), torch.cat([mask, torch.ones_like(token)], 1)
        drafts = ids[:, -k:]
        accepted, bonus = accept(forward(target, target_cache, ids, mask, k + 1), drafts)
        for row in list(running):
            for token in [*drafts[row, : accepted[row]].tolist(), int(bonus[row])]:
                outputs[row].append(token)
                if token == eos_token_id or len(outputs[row]) == max_new_tokens:
                    running.remove(row)
                    break
        mask[:, -k:] = torch.arange(k, device=ids.device) < accepted[:, None]
        mask[[row for row in range(len(ids)) if row not in running]] = 0  # finished rows stop growing
        forward(draft, draft_cache, ids, mask)  # the last draft token has no entry yet
        realign_cache(draft_cache, mask)
        realign_cache(target_cache, mask)
        ids, mask, _ = rebuild(ids, mask, pad_token_id=0)
        ids, mask = torch.cat([ids, bonus[:, None]], 1), torch.cat([mask, mask.new_ones(len(ids), 1)], 1)
    return outputs


if __name__ == "__main__":
    names = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
    target, draft = (AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for name in names)
    tokenizer = AutoTokenizer.from_pretrained(names[0], padding_side="left")
    batch = tokenizer(["The capital of France is", "def fibonacci(n):"], padding=True, return_tensors="pt")
    for tokens in generate(target, draft, batch.input_ids, batch.attention_mask, 24, tokenizer.eos_token_id):
        print(repr(tokenizer.decode(tokens)))
