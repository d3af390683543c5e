"""Each format's logits against code that is not ours, for every row and round of an uneven batch.

The three formats of `conftest.py` are compared in `test_features.py`, on longer runs.
"""

from functools import partial

import pytest

from tests.heads import oracles
from tests.heads.oracles import DEPTH, EXPERTS, MASK, SHORT_PROMPTS
from tests.heads.support import assert_drafts_as_oracle, decoder_for

_MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
_HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
_SCALED = {"input_embedding_scale": 2.0, "output_multiplier": 0.5, "final_logit_softcapping": 3.0}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}

FORMATS = {
    "z-lab": oracles.zlab,
    "z-lab, default taps, sliding, scaled": partial(
        oracles.zlab, scale=2, dflash_config=_SCALED, mask_token_id=MASK, use_sliding_window=True, **_MIXED
    ),
    "z-lab, for Gemma 4": oracles.zlab_for_gemma4,
    "Model-Optimizer's window, own vocabulary": oracles.modelopt_dflash,
    "speculators' DFlash": oracles.speculators_dflash,
    "assistant, loaded": partial(oracles.assistant, loaded=True),
    "the authors' EAGLE-3": partial(oracles.specforge, pickled=True),
    "SpecForge, own taps, normed, Llama 3's RoPE": partial(
        oracles.specforge,
        eagle_config={"eagle_aux_hidden_state_layer_ids": [0, 2, 5]},
        fc_norm=True,
        rope_parameters=_LLAMA3,
    ),
    "speculators": partial(oracles.speculators, norm_before_residual=True),
    "speculators, own taps, two Qwen3 layers, normed": partial(
        oracles.speculators,
        family="qwen3",
        layers=2,
        eagle_aux_hidden_state_layer_ids=[0, 3, DEPTH],
        norm_before_fc=True,
        norm_output=True,
    ),
    "Step's layout": oracles.step_layout,
    "DeepSeek-V3": partial(oracles.mtp, family="deepseek_v3"),
    "Ernie 4.5 MoE": partial(oracles.mtp, family="ernie4_5_moe", num_mtp_layers=1, moe_layer_start_index=5),
    "Qwen3.5": partial(oracles.mtp, family="qwen3_5_text", **_HYBRID),
    "Qwen3-Next": partial(oracles.mtp, family="qwen3_next", **_HYBRID),
    "Mellum": partial(
        oracles.mtp, family="mellum", num_mtp_layers=1, num_local_experts=4, **EXPERTS, **_MIXED
    ),
}


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # in the oracles
@pytest.mark.parametrize("form", FORMATS)
def test_logits(form, tmp_path):
    case = FORMATS[form](tmp_path)
    assert_drafts_as_oracle(case, decoder_for(case), SHORT_PROMPTS, new_tokens=5)
