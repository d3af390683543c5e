"""The values of published configs, read as their trainers meant. Only the sizes of the layers are ours."""

import pytest
import torch

from batchspec import UnsupportedModelError
from batchspec.drafters.heads.dflash import DFlash, is_dflash
from batchspec.drafters.heads.eagle3 import Eagle3, is_eagle3
from batchspec.drafters.heads.head import BEFORE_FINAL_NORM
from tests.heads.oracles import SIZES

IDS = "eagle_aux_hidden_state_layer_ids"
EAGLE3 = SIZES | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1, "vocab_size": 64}
DFLASH = SIZES | {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 2, "vocab_size": 64}
FULL, MIXED = ["full_attention"] * 2, ["sliding_attention", "full_attention"]
# What Model-Optimizer's exporter adds to the ids.
MODELOPT = {"use_aux_hidden_state": True, "use_input_layernorm_in_first_layer": True}
MODELOPT |= {"use_last_layernorm": True, "use_mtp_layernorm": False, "next_layer_regular": True}
MODELOPT |= {"parallel_draft_step": 1, "parallel_draft_heads_num_layers": 1}


def head(config, depth=36):
    with torch.device("meta"):
        if is_dflash(config):
            return DFlash(config, depth)
        assert is_eagle3(config)
        return Eagle3(config, depth)


def eagle3(nested=None, **top):
    return EAGLE3 | top | {"eagle_config": nested}


def dflash(nested=None, **top):
    return DFLASH | top | {"dflash_config": {"mask_token_id": 4, "target_layer_ids": [1, 9]} | (nested or {})}


TAPS = {
    "no ids": (eagle3(), 36, (2, 18, 33)),
    "SpecForge's gpt-oss-120B": (eagle3({IDS: [1, 17, 33]}), 36, (2, 18, 34)),
    "SpecForge's Qwen3-235B": (eagle3({IDS: [1, 46, 90]}), 94, (2, 47, 91)),
    "SpecForge, from another layer": (eagle3({IDS: [3, 17, 35]}), 36, (4, 18, BEFORE_FINAL_NORM)),
    "nvidia/gpt-oss-120b-Eagle3-long-context": (eagle3(MODELOPT | {IDS: [1, 17, 32]}), 36, (2, 18, 33)),
    "nvidia/gpt-oss-120b-Eagle3-v3": (eagle3({IDS: [24, 30, 36]}), 36, (24, 30, BEFORE_FINAL_NORM)),
    "TorchSpec's Kimi K2.5": (eagle3({IDS: [1, 29, 57]}), 61, (2, 30, 58)),
    "TorchSpec's Kimi K2.5, for vLLM": (eagle3({IDS: [2, 30, 58]}), 61, (2, 30, 58)),
    "vLLM's top level": (eagle3(**{IDS: [2, 18, 33]}), 40, (2, 18, 33)),
    "vLLM's layer_ids": (eagle3({"layer_ids": [1, 18]}), 40, (1, 18)),
    "AngelSlim": (eagle3(aux_hidden_states_layer_ids=[2, 17, 30]), 36, (3, 18, 31)),
    "DeepSpec": (
        eagle3(architectures=["Qwen3Eagle3Model"], num_target_layers=36, target_layer_ids=[1, 9, 17, 25, 33]),
        36,
        (2, 10, 18, 26, 34),
    ),
    "z-lab/gemma-4-31B-it-DFlash": (
        dflash({"target_layer_ids": [1, 12, 23, 35, 46, 57]}, num_target_layers=60),
        60,
        (2, 13, 24, 36, 47, 58),
    ),
    "NVIDIA's Nemotron 3.5": (
        dflash({"target_layer_ids": [1, 5, 19, 29, 41, 51]}, **{IDS: [2, 6, 20, 30, 42, 52]}),
        52,
        (2, 6, 20, 30, 42, BEFORE_FINAL_NORM),
    ),
    "TorchSpec's DFlash": (
        DFLASH
        | {
            "model_type": "dflash",
            "mask_token_id": 4,
            "num_target_layers": 5,
            "target_num_hidden_layers": 36,
        },
        36,
        (2, 10, 18, 26, 34),
    ),
}


@pytest.mark.parametrize("source", TAPS)
def test_layer_ids(source):
    config, depth, taps = TAPS[source]
    built = head(config, depth)
    assert built.taps == taps
    assert built.target_depth in (None, depth)


SWA = {"use_swa": True, "swa_window_size": 1024}
MASKS = {
    "SpecForge's Qwen3-8B": (dflash(layer_types=FULL, sliding_window=None), [(None, False)] * 2),
    "SpecForge's Qwen3.6-27B": (
        dflash(layer_types=MIXED, sliding_window=2048, use_sliding_window=True),
        [(2048, True), (None, False)],
    ),
    "no use_sliding_window": (dflash(layer_types=MIXED, sliding_window=2048), [(2048, True), (None, False)]),
    "no layer_types": (
        dflash(sliding_window=2048, use_sliding_window=True, max_window_layers=1),
        [(None, False), (2048, True)],
    ),
    "a window that is off": (dflash(sliding_window=2048, use_sliding_window=False), [(None, False)] * 2),
    "Model-Optimizer": (
        dflash(SWA | {"causal": False}, layer_types=FULL, sliding_window=1024),
        [(1024, False)] * 2,
    ),
    "MiMo-V2.5-Pro": (dflash(SWA | {"num_anchors": 4096, "loss_decay_gamma": 7.0}), [(1024, False)] * 2),
    "use_swa alone": (dflash({"use_swa": True}, sliding_window=512), [(512, False)] * 2),
    "use_swa, mixed": (dflash(SWA, layer_types=MIXED, sliding_window=512), [(1024, True), (None, False)]),
    "Nemotron 3.5's DSpark backbone": (
        dflash(SWA | {"causal": True, "sample_from_anchor": False}, layer_types=["sliding_attention"] * 2),
        [(1024, True)] * 2,
    ),
    "NeMo's JetSpec": (dflash({"causal": True, "block_size": 16}, layer_types=FULL), [(None, True)] * 2),
    "is_causal comes first": (dflash({"causal": True}, is_causal=False), [(None, False)] * 2),
}


@pytest.mark.parametrize("source", MASKS)
def test_windows_and_causality(source):
    config, masks = MASKS[source]
    assert [(layer.self_attn._window, layer.self_attn._causal) for layer in head(config).layers] == masks


@pytest.mark.parametrize(
    ("config", "tensor"),
    [
        (eagle3({"norm_before_fc": True}), "input_norm.weight"),
        (eagle3(use_aux_norm=True), "fc_norm.2.weight"),
        (eagle3(bias=True), "fc.bias"),
        (eagle3(architectures=["Eagle3Qwen3ForCausalLM"]), "layers.0.self_attn.q_norm.weight"),
    ],
)
def test_a_key_that_adds_a_tensor(config, tensor):
    assert tensor in head(config).state_dict().keys() - head(eagle3(model_type="qwen3")).state_dict().keys()


@pytest.mark.parametrize("keys", [{"partial_rotary_factor": 0.5}, {"rope_parameters": {"rope_dim": 8}}])
def test_a_partial_rotation(keys):
    cosines, _ = head(dflash(**keys)).rotary(torch.arange(3), torch.float32)
    assert cosines.shape == (3, 1, 8)


def test_a_null_is_a_default():
    """Model-Optimizer writes one for whatever it does not know."""
    nulls = dict.fromkeys(
        ["attention_bias", "hidden_act", "rope_parameters", "rope_theta", "draft_vocab_size"]
    )
    built = head(eagle3({IDS: None, "use_aux_hidden_state": None}, **nulls))
    assert (built.taps, built.lm_head, built.layers[0].self_attn.q_proj.bias) == ((2, 18, 33), None, None)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (dflash({"selector_rank": 8}), "DFlash2"),
        (dflash({"markov_rank": 8}), "DSpark"),
        # DeepSpec's DFlash, which also drafts from the anchor
        (dflash(architectures=["Qwen3DSparkModel"], markov_rank=0), "DSpark"),
        (dflash({"projector_type": "other"}), "other projector"),
        (dflash({"shift_label": True}), "shift_label"),
        (dflash(sample_from_anchor=True), "sample_from_anchor"),
        (dflash({"attention_mode": "mla"}), "attention_mode='mla'"),
        (dflash({"attention_sink_bias": True}), "attention_sink_bias"),
        (dflash({"attention_value_scale": 0.612}), "attention_value_scale=0.612"),
        (
            dflash({"backbone_rotary_base": 5000000}),
            r"dflash_config has unknown keys \(backbone_rotary_base\)",
        ),
        (dflash(is_neox_style=False), "is_neox_style"),
        (dflash(use_gemma_norm=True), "use_gemma_norm"),
        (dflash({"mask_token_id": None}), "mask_token_id"),
        (dflash({"target_layer_ids": None}), "neither target_layer_ids nor num_target_layers"),
        (dflash({"use_swa": True}), "needs a swa_window_size"),
        (dflash(SWA | {"swa_window_size": 8}), "shorter than the block"),
        (dflash(layer_types=["linear_attention"] * 2), "linear_attention"),
        (dflash(hidden_size=None), "no hidden_size"),
        (eagle3(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "RoPE, 'dynamic'"),
        (eagle3(architectures=["PEagleDraftModel"], draft_vocab_size=8), "P-EAGLE"),
        (eagle3(architectures=["Eagle3DeepseekV2ForCausalLM"]), "MLA"),
        (eagle3({"use_aux_hidden_state": False}), "use_aux_hidden_state"),
        (eagle3({"parallel_draft_step": 4}), "parallel_draft_step=4"),
        (eagle3({"other": 1}), r"eagle_config has unknown keys \(other\)"),
        (eagle3(**{IDS: [-1, 2]}), r"reads hidden states \[-1, 2\]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_implemented_is_refused_by_name(config, cause):
    with pytest.raises(UnsupportedModelError, match=cause):
        head(config)
