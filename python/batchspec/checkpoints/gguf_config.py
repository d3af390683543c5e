"""A model's config from a GGUF file's metadata, which has llama.cpp's names.

transformers' own reading leaves out the scaling of RoPE, which Llama 3.1 and later need at every position.
"""

from collections.abc import Mapping
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig

from batchspec.checkpoints.gguf_blocks import vector_of
from batchspec.checkpoints.gguf_file import GgufTensor

Metadata = Mapping[str, Any]

# transformers' model type for each architecture. Mistral's files say "llama".
MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3moe": "qwen3_moe", "phi3": "phi3"}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_ENDS_OF_TURN = ("<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>")
_YARN = {"attention_factor": "yarn_attn_factor", "beta_fast": "yarn_beta_fast", "beta_slow": "yarn_beta_slow"}
_YARN |= {"truncate": "yarn_truncate"}


def config_of(metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> PreTrainedConfig:
    """Raises `KeyError` for a field or a tensor that the file lacks."""
    architecture = metadata["general.architecture"]
    own = {
        key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")
    }
    kind, heads, width = MODEL_TYPES[architecture], own["attention.head_count"], own["embedding_length"]
    dim = own.get("attention.key_length") or width // heads
    if kind == "llama":  # older files give no other size of a head
        dim = own.get("rope.dimension_count", dim)
    fields = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": width,
        "intermediate_size": own["feed_forward_length"],
        "num_hidden_layers": own["block_count"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": dim,
        "max_position_embeddings": own["context_length"],
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "rope_parameters": _rope(own, tensors, dim),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        **_special_ids(metadata),
    }
    if kind == "phi3":
        fields["sliding_window"] = own.get("attention.sliding_window") or None
        fields["original_max_position_embeddings"] = _original_context(own)
    if own.get("expert_count"):
        kind = "mixtral" if kind == "llama" else kind
        fields |= {"num_local_experts": own["expert_count"], "num_experts_per_tok": own["expert_used_count"]}
    if kind == "qwen3_moe":
        fields |= {"moe_intermediate_size": own["expert_feed_forward_length"], "norm_topk_prob": True}
    return AutoConfig.for_model(kind, **fields)


def generation_config_of(metadata: Metadata) -> GenerationConfig:
    """An answer ends at the file's end tokens, and at one with which its chat template ends a turn."""
    ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    tokens, template = metadata.get("tokenizer.ggml.tokens", ()), metadata.get("tokenizer.chat_template", "")
    ends += [tokens.index(token) for token in _ENDS_OF_TURN if token in template and token in tokens]
    ends = [end for end in dict.fromkeys(ends) if end is not None]
    return GenerationConfig(**_special_ids(metadata) | {"eos_token_id": ends or None})


def _special_ids(metadata: Metadata) -> dict[str, Any]:
    names = {"bos": "bos", "eos": "eos", "pad": "padding"}
    return {
        f"{ours}_token_id": metadata.get(f"tokenizer.ggml.{name}_token_id") for ours, name in names.items()
    }


def _original_context(own: Metadata) -> int:
    return int(own.get("rope.scaling.original_context_length", own["context_length"]))


def _rope(own: Metadata, tensors: Mapping[str, GgufTensor], dim: int) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": own.get("rope.freq_base", 10000.0)}
    if (turned := own.get("rope.dimension_count", dim)) != dim:
        rope["partial_rotary_factor"] = turned / dim
    always, short, long = (
        vector_of(tensors[name]).tolist() if name in tensors else None for name in ROPE_TENSORS
    )
    if always or short:  # a divisor for each frequency. Llama 3's are the same for any length.
        original = own["context_length"] if always else _original_context(own)
        return rope | {
            "rope_type": "longrope",
            "short_factor": always or short,
            "long_factor": always or long,
            "original_max_position_embeddings": original,
            "factor": own["context_length"] / original,
            "attention_factor": own.get("rope.scaling.attn_factor", 1.0 if always else None),
        }
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if not factor or (kind := own.get("rope.scaling.type", "linear")) == "none":
        return rope
    if kind == "yarn":
        rope["original_max_position_embeddings"] = _original_context(own)
        rope |= {ours: own[key] for ours, name in _YARN.items() if (key := f"rope.scaling.{name}") in own}
    return rope | {"rope_type": kind, "factor": factor}
