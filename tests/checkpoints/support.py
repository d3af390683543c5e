"""Compares a packed model with stock transformers in fp32 on its dequantised weights."""

import copy

import torch

from batchspec import Decoder
from batchspec.decoder import assembly_of
from batchspec.model.weights.packed import PackedTensor
from tests.decoding.models import build, prompts

PROMPTS = prompts((3, 21, 9))


def calm(family="llama", **settings):
    """A model whose logits rounding moves little, and whose norms and biases matter."""
    # A token takes all four experts, since rounding could tip a choice among them.
    experts = {"num_experts_per_tok": 4} if family in ("qwen3_moe", "mixtral") else {}
    model = build(family, **{"intermediate_size": 64} | experts | settings)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter += torch.linspace(-0.3, 0.3, len(parameter)).roll(len(name))
                parameter[::2] -= 2 * name.endswith(
                    ("model.norm.weight", "ln_f.weight")
                )  # or a tied one repeats
            elif "embed" in name and model.config.tie_word_embeddings:
                parameter /= 4
            elif ".layers." in name:
                parameter *= 4 / parameter.shape[-1] ** 0.5
    return model


def load(path, draft=None, **options):
    return Decoder.from_pretrained(path, draft, **{"device": "cpu", "batch_size": 3} | options)


def is_native(decoder):
    return not isinstance(assembly_of(decoder).target.prepare().native, str)


def packed(model):
    return {name for name, weight in model.named_parameters() if isinstance(weight, PackedTensor)}


def assert_same_weights(model, oracle, tolerance=0.0):
    found, wanted = dict(model.named_parameters()), dict(oracle.named_parameters())
    assert found.keys() == wanted.keys()
    for name, weight in wanted.items():
        assert (found[name] - weight).abs().max() <= tolerance * weight.abs().max(), name


def assert_near(decoder, oracle, prompts=PROMPTS, most=0.003):
    """The mean KL from the oracle is small, over each distribution from which the decoder chose a token."""
    size, divergences = oracle.config.get_text_config().vocab_size, []
    results = decoder.generate(prompts, max_new_tokens=10, top_logprobs=size, eos_token_id=[])
    for prompt, result in zip(prompts, results, strict=True):
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + result.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
        found = torch.tensor([[dict(top)[token] for token in range(size)] for top in result.top_logprobs])
        divergences.append((logits.softmax(1) * (logits.log_softmax(1) - found)).sum(1))
    assert torch.cat(divergences).mean() < most
    assert len({token for result in results for token in result.token_ids}) > 3


def dequantised(model):
    """A float model with the values of a packed one."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, torch.nn.Parameter(weight.clone()))
    assert not packed(twin)
    return twin.float()
