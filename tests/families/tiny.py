"""A tiny config for any family of transformers: its defaults, with every size that we know of cut down."""

from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

_NAMES = {
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace"
    " n_shared_experts num_shared_experts num_dense_layers depth",
    2: "eos_token_id num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_topk"
    " moe_k top_k_experts linear_num_key_heads num_kv_shared_layers num_global_key_value_heads index_n_heads"
    " swa_num_key_value_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads"
    " n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts"
    " num_local_experts n_routed_experts moe_num_experts zero_expert_num linear_num_value_heads"
    " linear_num_heads sliding_window sliding_window_size window_size rotary_dim"
    " index_topk swa_num_attention_heads",
    8: "head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim global_head_dim swa_head_dim"
    " linear_key_head_dim linear_value_head_dim linear_head_dim state_size ssm_state_size mamba_d_state"
    " mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim chunk_size mamba_chunk_size"
    " hidden_size_per_layer_input laurel_rank",
    16: "q_lora_rank kv_lora_rank o_lora_rank moe_intermediate_size expert_ffn_hidden_size index_head_dim"
    " shared_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size",
    32: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim out_hidden_size"
    " lru_width",
    48: "intermediate_size ffn_dim n_inner dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size"
    " intermediate_size_mlp dense_intermediate_size",
    64: "vocab_size vocab_size_per_layer_input mamba_d_ssm",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
}
_SIZES: dict[str, Any] = {name: size for size, names in _NAMES.items() for name in names.split()}
_SIZES |= {"is_decoder": True, "tie_word_embeddings": False}

_MIXED = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_SHARED = _MIXED | {"num_kv_shared_layers": 2}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}}
_SPECIAL: dict[str, dict[str, Any]] = {
    "bailing_hybrid": _LINEAR,
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "gemma3_text": _MIXED,
    "gemma3n_text": _MIXED | {"activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _SHARED,
    "gemma4_unified_text": _SHARED,
    "gpt_neo": {"attention_types": [[["local", "global"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "inkling2_loop_text": {"unpadded_vocab_size": 64},
    "inkling2_text": {"unpadded_vocab_size": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _LINEAR,
    "kolibri1_1": {"head_dim": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl_text": _MROPE,
    "qwen2_vl_text": _MROPE,
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(family: str) -> PreTrainedConfig:
    return _shrunk(CONFIG_MAPPING[family]())


def _shrunk(default: PreTrainedConfig) -> PreTrainedConfig:
    held = vars(default)
    settings = {name: size for name, size in _SIZES.items() if name in held}
    # A size of None or 0 turns a feature off, unless it is one that is then derived or required.
    for name in ("sliding_window", "q_lora_rank", "num_kv_shared_layers", "rotary_dim"):
        if not held.get(name):
            settings.pop(name, None)
    if "kv_lora_rank" in held:  # latent attention expands to a key for each query
        settings["num_key_value_heads"] = settings.get("num_attention_heads")
    for name in default.sub_configs:
        if isinstance(part := held.get(name), PreTrainedConfig):
            settings[name] = _shrunk(part)
    return type(default)(**settings | _SPECIAL.get(default.model_type, {}))
