"""Tiny random models, a tokenizer for them, and the oracle: stock `generate` on each prompt alone.

Models are cached and shared between tests. A test that changes one works on a `copy.deepcopy` of it.
"""

import copy
import functools
import json
import random
import re

import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import BPE
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

PAD, BOS, EOS = 0, 1, 2
VOCAB = 64
TEXT_VOCAB = 259  # of `tokenizer()`: the three ids above, then one for each byte
CONTEXT = 256
WINDOW = 4

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_CLASSIC = _SIZES | {"max_position_embeddings": CONTEXT}
_MODERN = _CLASSIC | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_GEMMA = _MODERN | _MIXED | {"query_pre_attn_scalar": 8}

RAGGED_FAMILIES = {
    "llama": _MODERN,
    "qwen2": _MODERN | _MIXED | {"use_sliding_window": True},
    "qwen3": _MODERN | _MIXED | {"use_sliding_window": True},
    "qwen3_moe": _MODERN
    | _EXPERTS
    | {"num_experts": 4, "use_sliding_window": True, "sliding_window": WINDOW},
    "glm4": _MODERN,
    "mistral": _MODERN | {"sliding_window": WINDOW},
    "phi3": _MODERN | {"sliding_window": WINDOW},
    "gemma2": _GEMMA | {"attn_logit_softcapping": 1.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": _MODERN
    | _MIXED
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": {"rope_type": "default"}},
    "gpt2": _CLASSIC | {"n_inner": 8},
    "opt": _CLASSIC | {"ffn_dim": 8, "word_embed_proj_dim": 32},
    "gpt_neox": _CLASSIC | {"intermediate_size": 48},
    "deepseek_v3": _CLASSIC
    | _EXPERTS
    | {"intermediate_size": 48, "num_key_value_heads": 4, "first_k_dense_replace": 1}
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8},
}
ALIGNED_FAMILIES = {
    "falcon": _CLASSIC,
    "bloom": _SIZES,
    "gpt_neo": _CLASSIC | {"attention_types": [[["local", "global"], 1]], "window_size": WINDOW},
}
FAMILIES = RAGGED_FAMILIES | ALIGNED_FAMILIES

_DELTA = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "num_hidden_layers": 3}
_DELTA |= {"linear_key_head_dim": 8, "linear_value_head_dim": 12}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID_FAMILIES = {
    "qwen3_5_text": _MODERN | _DELTA,
    "qwen3_next": _MODERN | _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
    "lfm2": _MODERN | {"layer_types": ["conv", "full_attention", "conv"], "num_hidden_layers": 3},
    "granitemoehybrid": _MODERN
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 32}
    | {"mamba_n_heads": 8, "mamba_d_state": 6, "mamba_chunk_size": 8},
    "nemotron_h": _MODERN
    | {"hybrid_override_pattern": "M*-M", "num_hidden_layers": 4, "chunk_size": 8}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 6, "n_groups": 2},
    "mamba2": {"hidden_size": 32, "num_hidden_layers": 2, "chunk_size": 8}
    | {"num_heads": 8, "head_dim": 8, "state_size": 6, "n_groups": 2},
}


def build(family="llama", seed=0, **overrides):
    """A new fp32 model with no EOS, whose next token depends on its whole context."""
    ids = {"vocab_size": VOCAB, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    attention = overrides.pop("attn_implementation", None)
    settings = (
        ids | {"tie_word_embeddings": False} | (FAMILIES | HYBRID_FAMILIES).get(family, _MODERN) | overrides
    )
    config = AutoConfig.for_model(family, **copy.deepcopy(settings))
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attention).eval()
        # At the stock scale attention is nearly uniform, and a wrong key or position would not show.
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1 or "sinks" in name:
                parameter.normal_(std=1.0 if re.search("sinks|embed|wte|wpe", name) else 0.25)
            elif name.endswith("A_log"):  # at the stock rates of decay, a state would forget within a token
                parameter.uniform_(-4, 0)
    model.generation_config = GenerationConfig(pad_token_id=PAD, bos_token_id=BOS)
    return model


def perturbed(model, noise=0.03, seed=1):
    """A copy that agrees with the model on about half of its tokens."""
    twin, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter += (noise * torch.randn(parameter.shape, generator=generator)).to(parameter)
    return twin


@functools.cache
def target(family="llama", **overrides):
    return build(family, **overrides)


@functools.cache
def draft(family="llama", **overrides):
    return perturbed(target(family, **overrides))


@functools.cache
def tokenizer():
    """Byte-level, so that a character can span tokens. It suits `target(vocab_size=TEXT_VOCAB)`."""
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        chat_template="<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
    )


def shuffled(model, its_tokenizer):
    """A copy of a model and of its tokenizer, in which the tokens have other ids."""
    twin, state = copy.deepcopy(model), json.loads(its_tokenizer.backend_tokenizer.to_str())
    old = torch.randperm(model.config.vocab_size, generator=torch.Generator().manual_seed(0))
    for layer in (twin.get_input_embeddings(), twin.get_output_embeddings()):
        layer.weight.data = layer.weight.data[old]
    new = [*old.argsort().tolist(), *range(len(old), len(its_tokenizer))]
    state["model"]["vocab"] = {piece: new[token] for piece, token in state["model"]["vocab"].items()}
    state["added_tokens"] = [added | {"id": new[added["id"]]} for added in state["added_tokens"]]
    core = Tokenizer.from_str(json.dumps(state | {"post_processor": None}))
    return twin, PreTrainedTokenizerFast(tokenizer_object=core, **its_tokenizer.special_tokens_map)


def prompts(lengths=(3, 9, 1, 14, 6), vocab_size=VOCAB, seed=0):
    """Lists of ids of these lengths, with no special token."""
    generator = random.Random(seed)
    return [[generator.randrange(3, vocab_size) for _ in range(length)] for length in lengths]


def oracle(model, prompts, **settings):
    """The new tokens that stock `generate` gives each prompt alone."""
    answers = []
    for prompt in prompts:
        ids = torch.tensor([prompt], device=model.device)
        out = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
        answers.append(out[0, len(prompt) :].tolist())
    return answers


def tokens(results):
    return [result.token_ids for result in results]
