"""Writes tiny quantised checkpoints. Each writer also gives the float model that its file stands for."""

import copy
import json

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import save_file
from torch import nn

from tests.decoding.models import tokenizer

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
# The `gguf` package writes no K-quants, but any bytes are a block. Its halves get these sizes, by place.
_HALVES = {Type.Q4_K: {0: 4e-4, 2: 3e-3}, Type.Q5_K: {0: 2e-4, 2: 3e-3}, Type.Q6_K: {208: 5e-5}}


def blocks_of(values, kind):
    if kind not in _HALVES:
        return gguf.quantize(values, kind)
    rng, size = np.random.default_rng(values.view(np.uint32).flat[0]), gguf.GGML_QUANT_SIZES[kind][1]
    blocks = rng.integers(0, 256, (values.size // 256, size), dtype=np.uint8)
    for start, scale in _HALVES[kind].items():
        halves = (scale * rng.uniform(0.5, 1.5, (len(blocks), 1))).astype(np.float16)
        blocks[:, start : start + 2] = halves.view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, model, kinds=(Type.Q8_0,), more=None, vocabulary=False, **options):
    """As llama.cpp's converter would. The matrices take the `kinds` in turn; `more` gets the writer."""
    model, config = copy.deepcopy(model), model.config
    architecture = ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **options)
    dim = _describe(writer, config)
    if vocabulary:
        _add_vocabulary(writer, tokenizer())
    number = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names, count = gguf.get_tensor_name_map(number, config.num_hidden_layers), 0
    for name, weight in _apart(model):
        name, rows = names.get_name(name, (".weight", ".bias")), torch.arange(len(weight))
        if architecture == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            rows = rows.view(-1, 2, dim // 2).transpose(1, 2).flatten()
        is_matrix = weight.dim() > 1 and "ffn_gate_inp" not in name
        kind, count = kinds[count % len(kinds)] if is_matrix else Type.F32, count + is_matrix
        data = blocks_of(weight[rows].numpy(), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        weight[rows] = torch.from_numpy(gguf.dequantize(data, kind).copy())
    if more:
        more(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _apart(model):
    for name, weight in model.named_parameters():
        if name.endswith("gate_up_proj"):
            for part, half in zip(("gate", "up"), weight.data.chunk(2, 1), strict=True):
                yield name.replace("gate_up_proj", f"{part}_proj.weight"), half
        else:
            yield name + ".weight" * name.endswith("_proj"), weight.data


def _describe(writer, config):
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_rope_dimension_count(int(dim * config.rope_parameters.get("partial_rotary_factor", 1)))
    if config.model_type == "phi3":
        writer.add_sliding_window(config.sliding_window or 0)
    if hasattr(config, "num_experts_per_tok"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(getattr(config, "moe_intermediate_size", 0))
    return dim


def _add_vocabulary(writer, source):
    tokens = source.convert_ids_to_tokens(range(len(source)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([3 if token in source.all_special_tokens else 1 for token in tokens])
    writer.add_token_merges(["Ġ Ġ", "ĠĠ Ġ"])
    writer.kv_data[0]["tokenizer.ggml.tokens"].value[-2:] = "ĠĠ", "ĠĠĠ"  # for bytes that no test spells
    writer.add_bos_token_id(source.bos_token_id)
    writer.add_eos_token_id(source.eos_token_id)
    writer.add_add_bos_token(True)
    writer.add_chat_template(source.chat_template)


def _words(codes, bits, order=None):
    """Packs the last dimension into int32, with code `order[i]` of each word in its i-th lowest field."""
    fields = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (fields << torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def _gptq(codes, zeros, scales, groups, bits, version=1):
    stored = (zeros - int(version == 1)) % 2**bits
    tensors = {"qweight": _words(codes, bits).T, "qzeros": _words(stored.T, bits), "scales": scales.T}
    return tensors | {"g_idx": groups.int()}


def _awq(codes, zeros, scales, groups, bits):
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _words(codes.T, 4, order), "qzeros": _words(zeros.T, 4, order), "scales": scales.T}


def _compressed(codes, zeros, scales, groups, bits):
    tensors = {"packed": _words(codes, bits), "scale": scales, "shape": torch.tensor(codes.shape)}
    if (zeros != 2 ** (bits - 1)).any():
        tensors["zero_point"] = _words(zeros.T, bits).T
    if (groups.diff() < 0).any():
        tensors["g_idx"] = groups.int()
    return {f"weight_{name}": tensor for name, tensor in tensors.items()}


def _settings(method, bits, group, symmetric):
    if method != "compressed-tensors":
        form = {"gptq_v2": {"checkpoint_format": "gptq_v2"}, "awq": {"version": "GEMM", "zero_point": True}}
        return {"quant_method": method[:4], "bits": bits, "group_size": group or -1, **form.get(method, {})}
    weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": group or None}
    weights["strategy"] = "group" if group else "channel"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}}
    settings = {"quant_method": method, "format": "pack-quantized", "config_groups": groups}
    return settings | {"ignore": ["lm_head"], "quantization_status": "compressed"}


_LAYOUTS = {"gptq": _gptq, "gptq_v2": lambda *a: _gptq(*a, 2), "awq": _awq, "compressed-tensors": _compressed}


def write_groupwise(folder, model, method, bits=4, group=32, symmetric=False, shuffled=False):
    """Rounds the linear layers of a model's decoder. `shuffled` groups their inputs out of order."""
    model, generator, tensors = copy.deepcopy(model), torch.Generator().manual_seed(0), {}

    def add(name, weight):
        depth, most = weight.shape[1], 2**bits - 1
        places = torch.randperm(depth, generator=generator) if shuffled else torch.arange(depth)
        groups = places // (group or depth)
        size = len(weight), int(groups.max()) + 1
        zeros = torch.randint(-1, 2, size, generator=generator) * (not symmetric) + 2 ** (bits - 1)
        zeros[0, 0] *= symmetric  # which version 1 of GPTQ stores as its largest code
        largest = torch.zeros(size).scatter_reduce(1, groups.expand_as(weight), weight.abs(), "amax")
        scales = (2 * largest / most).half()
        codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
        weight.copy_((codes - zeros[:, groups]) * scales[:, groups])
        stored = _LAYOUTS[method](codes, zeros, scales, groups, bits)
        tensors.update({f"{name}.{key}": tensor.contiguous() for key, tensor in stored.items()})

    for name, weight in _apart(model):
        layer = name.removesuffix(".weight")
        if weight.dim() == 3:
            for index, matrix in enumerate(weight):
                add(layer.replace("experts", f"experts.{index}"), matrix)
        elif ".layers." in name and name != layer and isinstance(model.get_submodule(layer), nn.Linear):
            add(layer, weight)
        else:
            tensors[name] = weight
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    settings = {"quantization_config": _settings(method, bits, group, symmetric), "dtype": "float32"}
    (folder / "config.json").write_text(json.dumps(json.loads(model.config.to_json_string()) | settings))
    model.generation_config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model
