"""Whole decodes on the interpreted Triton backend, under the address tracker."""

import copy

import pytest
import torch

from tests.kernels.triton_host.tracker import tracking

PROMPTS = [[5], [6, 7], [8, 9, 10], [11, 12, 13, 14], [15, 16, 17, 18, 19, 20, 21]]
BUDGETS = [7, 2, 7, 2, 4]  # rows that end early leave gaps for row moves to close


def decode(schedule):
    """The decoder's tokens, those of stock `generate`, and the kernels that stored anything."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from batchspec import Decoder, Request

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 32}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, initializer_range=0.3)
    target = LlamaForCausalLM(config).eval().requires_grad_(False)
    draft = copy.deepcopy(target)
    for weight in draft.parameters():  # so that rows accept different numbers of drafts
        weight += 0.03 * torch.randn_like(weight)
    options = {"layout": "aligned", "backend": "triton", "batch_size": 3, "num_draft_tokens": 3}
    jobs = list(zip(PROMPTS, BUDGETS, strict=True))
    with tracking() as launches:
        decoder = Decoder(target, draft, schedule=schedule, **options)
        results = decoder.generate([Request(prompt, max_new_tokens=count) for prompt, count in jobs])
    stock = [target.generate(torch.tensor([p]), max_new_tokens=count)[0, len(p) :] for p, count in jobs]
    kernels = {launch.name for launch in launches if launch.bytes_stored}
    return [result.token_ids for result in results], [tokens.tolist() for tokens in stock], kernels


def decode_exactly():
    """As `decode`, for one short prompt in the ragged layout."""
    from batchspec import Decoder
    from tests.decoding import models

    target = models.build("qwen3", num_hidden_layers=1, layer_types=["full_attention"])
    with tracking() as launches:
        (result,) = Decoder(target, backend="triton", exact=True).generate([[5, 6]], max_new_tokens=3)
    return [result.token_ids], models.oracle(target, [[5, 6]], max_new_tokens=3), {x.name for x in launches}


def test_exact_decoding_runs_on_the_fused_kernels(interpreter):
    ours, stock, kernels = interpreter(decode_exactly)
    assert ours == stock
    assert kernels >= {"_norm_kernel", "_rotary_kernel", "_gate_kernel", "_attention_kernel"}


@pytest.mark.parametrize("schedule", ["eqspec", "exspec"])
def test_the_tokens_are_those_of_generate(interpreter, schedule):
    ours, stock, kernels = interpreter(decode, schedule)
    assert ours == stock
    assert kernels >= {"_plan_slots", "_move_slots", "_move_rows", "_accept"}
