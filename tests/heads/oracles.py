"""Tiny random heads, each built, saved and run by code that is not ours.

An oracle takes a row's tokens and the draft that was made for it, and gives the `[len(draft), V]` logits of
that draft. It starts from nothing each time, with hidden states from a stock forward of the target.
"""

import copy
import functools
import importlib.util
import json
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config
from transformers.modeling_layers import MtpModel

from batchspec.drafters.heads.head import BEFORE_FINAL_NORM
from tests.decoding.models import VOCAB, build, prompts, target

DEPTH, BLOCK, MASK = 8, 6, 5  # with 8 layers, EAGLE-3's default taps are distinct
SHORT_PROMPTS = prompts((11, 3))  # one is longer than every window, and one shorter
DRAFT_IDS = torch.tensor([i for i in range(VOCAB) if i % 4 != 1])
SIZES = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}


@dataclass
class Case:
    target: Any
    draft: Any  # a folder, "mtp" or a loaded assistant
    oracle: Any


def deep_target():
    return target(num_hidden_layers=DEPTH)


def package(name):
    """They ask for other releases of torch and transformers, so `make test` installs them on their own."""
    if not importlib.util.find_spec(name.partition(".")[0]):
        pytest.skip("make test installs this oracle")
    limit = torch._dynamo.config.recompile_limit  # SpecForge raises it
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=limit):
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def speculators_package():
    sys.modules.setdefault("speculators.train.data", mock.Mock())  # its data loader needs many more packages
    return package("speculators")


def randomized(module):
    """Norms too, so that one in another's place shows."""
    generator = torch.Generator().manual_seed(3)
    with torch.no_grad():
        for parameter in module.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter.copy_(0.25 * noise + (parameter.dim() == 1))
    return module.eval()


def states(model, tokens, indices):
    """Of every token but the last, which the target has not read. They are numbered as a head's taps."""
    hidden, unnormed = _forward(model, tuple(tokens[:-1]))
    return torch.cat([unnormed if i == BEFORE_FINAL_NORM else hidden[i] for i in indices], dim=-1)


def all_states(model, tokens):
    return _forward(model, tuple(tokens[:-1]))[0]


@functools.cache
@torch.no_grad()
def _forward(model, tokens):
    """The `hidden_states`, and the input of the final norm. Heads with one target ask for the same."""
    twin, inputs = _twin(model), []
    last_norm = getattr(twin.get_decoder(), "norm", torch.nn.Identity())
    with last_norm.register_forward_pre_hook(lambda _, args: inputs.extend(args)):
        hidden = twin(torch.tensor([tokens]), output_hidden_states=True, use_cache=False).hidden_states
    return hidden, inputs[0] if inputs else None


@functools.cache
def _twin(model):
    """Asking for hidden states leaves hooks on a model."""
    return copy.deepcopy(model)


def block(tokens):
    return torch.tensor([[tokens[-1]] + [MASK] * (BLOCK - 1)])


def spread(logits):
    """From EAGLE-3's vocabulary to the target's."""
    return torch.full((len(logits), VOCAB), -torch.inf).index_copy(1, DRAFT_IDS, logits)


def map_vocabulary(head):
    head.d2t.copy_(DRAFT_IDS - torch.arange(len(DRAFT_IDS)))
    head.t2d.copy_(torch.isin(torch.arange(VOCAB), DRAFT_IDS))


def zlab(folder, model=None, scale=1, **settings):
    """`scale` is the factor on the bare embeddings that the head is trained with."""
    dflash, model = package("dflash.model"), model or deep_target()
    depth = model.config.num_hidden_layers
    layer_ids = [0, depth // 2 - 1, depth - 1]
    defaults = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": layer_ids}, "block_size": BLOCK}
    config = Qwen3Config(
        **SIZES | defaults | settings, vocab_size=VOCAB, num_hidden_layers=2, num_target_layers=depth
    )
    head, theirs = randomized(dflash.DFlashDraftModel(config)), model.get_input_embeddings().weight
    head.save_pretrained(folder)

    def oracle(tokens, draft, table=theirs, lm_head=model.lm_head):
        output = head(
            position_ids=torch.arange(len(tokens) - 1 + BLOCK)[None],
            noise_embedding=table[block(tokens)] * scale,
            target_hidden=dflash.extract_context_feature(all_states(model, tokens), head.target_layer_ids),
        )
        return head.compute_logits(output[0, 1 : len(draft) + 1], lm_head)

    return Case(model, folder, oracle)


def zlab_for_gemma4(folder):
    """Its config does not say that the embeddings are scaled as the target's."""
    sizes = {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": 4,
        "global_head_dim": 8,
    }
    model = build("gemma4_text", **sizes, hidden_size_per_layer_input=0)
    return zlab(folder, model, scale=32**0.5, final_logit_softcapping=3.0)


def modelopt_dflash(folder):
    """z-lab's network with Model-Optimizer's keys, and its own embedding, mask and output layer."""
    window = {"sliding_window": BLOCK + 1, "use_sliding_window": True}
    case = zlab(folder, **window, layer_types=["sliding_attention"] * 2, is_causal=False)
    keys = {"use_swa": True, "swa_window_size": BLOCK + 1, "causal": False, "mask_token_id": MASK}
    edit_config(
        folder,
        **dict.fromkeys([*window, "is_causal"]),
        layer_types=["full_attention"] * 2,
        dflash_config=keys | {"target_layer_ids": [0, 3, 7]},
    )
    table, output, masks = torch.randn(3, VOCAB, 32, generator=torch.Generator().manual_seed(5))
    edit_tensors(folder, {"embed_tokens.weight": table.clone(), "lm_head.weight": output.clone()})
    torch.save({"mask_token_id": MASK, "embedding": masks[0].clone()}, folder / "mask_embedding.pt")
    table[MASK] = masks[0]
    return Case(
        case.target, folder, functools.partial(case.oracle, table=table, lm_head=lambda x: x @ output.T)
    )


def speculators_dflash(folder):
    """Its trainer anchors the window at the block's start. This one is too long for that to show."""
    library, model, taps = speculators_package(), deep_target(), [1, 4, BEFORE_FINAL_NORM]
    window = {"sliding_window": 64, "use_sliding_window": True}
    sizes = Qwen3Config(
        **SIZES | window,
        vocab_size=VOCAB,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        attn_implementation="eager",
    )
    config = library.DFlashSpeculatorConfig(
        transformer_layer_config=sizes,
        draft_vocab_size=len(DRAFT_IDS),
        block_size=BLOCK,
        mask_token_id=MASK,
        aux_hidden_state_layer_ids=[1, 4, DEPTH],
    )
    head = randomized(library.DFlashDraftModel(config))
    head.embed_tokens.load_state_dict(model.get_input_embeddings().state_dict())  # which it does not save
    map_vocabulary(head)
    head.save_pretrained(folder)

    def oracle(tokens, draft):
        """Its training forward, with the last token as the only anchor."""
        ids = torch.tensor([tokens + [0] * BLOCK])
        hidden = torch.nn.functional.pad(states(model, tokens, taps), (0, 0, 0, BLOCK + 1))
        anchors = (torch.arange(ids.shape[1]) == len(tokens) - 1)[None].float()
        inputs = hidden, ids, anchors, hidden[..., :32], torch.zeros_like(ids)
        return spread(head._backbone_forward(*inputs, max_anchors=1)[1][0, 1 : len(draft) + 1])

    return Case(model, folder, oracle)


def assistant(folder, model=None, loaded=False):
    model = model or deep_target()
    layer_ids = [0, model.config.num_hidden_layers - 1]
    config = transformers.MuseGlimmerAssistantConfig(
        **SIZES,
        num_hidden_layers=2,
        layer_types=["sliding_attention", "full_attention"],
        sliding_window=BLOCK + 1,
        block_size=BLOCK,
        mask_token_id=MASK,
        target_layer_ids=layer_ids,
    )
    head = randomized(transformers.MuseGlimmerAssistantModel(config))
    head.save_pretrained(folder)

    def oracle(tokens, draft):
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.activate_past_recording()
        cache.set_previous_accepted_tokens(len(tokens) - 1)
        context = states(model, tokens, [i + 1 for i in layer_ids])
        output = head(model.get_input_embeddings()(block(tokens)), context, None, None, cache)
        return model.get_output_embeddings()(output.last_hidden_state[0, 1 : len(draft) + 1])

    return Case(model, head if loaded else folder, oracle)


def specforge(folder, pickled=False, **settings):
    """`pickled` is the authors' form: a `.bin` file with no embedding, and a config from transformers 4."""
    eagle, model = package("specforge.modeling.draft.llama3_eagle"), deep_target()
    config = LlamaConfig(
        **SIZES | settings, vocab_size=VOCAB, num_hidden_layers=1, draft_vocab_size=len(DRAFT_IDS)
    )
    head = randomized(eagle.LlamaForCausalLMEagle3(config))
    map_vocabulary(head)
    head.save_pretrained(folder)
    if pickled:
        head.embed_tokens = model.get_input_embeddings()
        tensors = load_file(folder / "model.safetensors")
        del tensors["embed_tokens.weight"]
        torch.save(tensors, folder / "pytorch_model.bin")
        (folder / "model.safetensors").unlink()
        edit_config(folder, rope_parameters=None, rope_scaling=None, rope_theta=50.0)
    layer_ids = package("specforge.algorithms.model_providers").resolve_eagle_capture_layers(
        mock.Mock(**{"model.aux_hidden_state_layer_ids": None}), config, model.config
    )

    @torch.compiler.set_stance("force_eager")
    def oracle(tokens, draft):
        """Its training loop, in which each step shifts the tokens by one and attends to the steps before."""
        features = head.project_hidden_states(states(model, tokens, [i + 1 for i in layer_ids]))
        length, cache, logits = len(tokens) - 1, [[], []], []
        mask = torch.full((length, length), -torch.inf).triu(1)
        for step in range(len(draft)):
            embeddings = head.embed_input_ids(torch.tensor([(tokens + draft)[step + 1 :][:length]]))
            features = head.backbone(embeddings, features, cache, mask, torch.arange(length)[None])
            logits.append(head.compute_logits(features)[0, -1])
        return spread(torch.stack(logits))

    return Case(model, folder, oracle)


def speculators(folder, family="llama", layers=1, **settings):
    library, model = speculators_package(), deep_target()
    sizes = transformers.AutoConfig.for_model(
        family, **SIZES, vocab_size=VOCAB, num_hidden_layers=layers, attn_implementation="eager"
    )
    config = library.Eagle3SpeculatorConfig(
        transformer_layer_config=sizes, draft_vocab_size=len(DRAFT_IDS), **settings
    )
    head = randomized(library.Eagle3DraftModel(config))
    map_vocabulary(head)
    head.save_pretrained(folder)
    ids = settings.get("eagle_aux_hidden_state_layer_ids", [2, DEPTH // 2, DEPTH - 3])
    taps = [BEFORE_FINAL_NORM if i == DEPTH else i for i in ids]  # it trains on vLLM's states

    def oracle(tokens, draft):
        """Its training forward. Later positions, whose states are filler, only carry the draft's tokens."""
        ids, logits = torch.tensor([tokens[1:] + draft[:-1]]), []
        hidden = torch.nn.functional.pad(states(model, tokens, taps), (0, 0, 0, len(draft) - 1))
        with head.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0, len(tokens) - 2])):
            head(hidden, ids, torch.zeros_like(ids), ttt_steps=len(draft))
        return spread(torch.stack(logits))

    return Case(model, folder, oracle)


def glm4_moe(folder):
    return mtp(folder, "glm4_moe", **EXPERTS, n_routed_experts=4)


def step_layout(folder):
    """Step's layer has its own output layer, and vLLM and SGLang feed it states from before the norm."""
    weight = torch.randn(VOCAB, 32, generator=torch.Generator().manual_seed(5))
    case = mtp(folder, "glm4_moe", own_output=weight, **EXPERTS, n_routed_experts=4)
    stored, shared = load_file(folder / "model.safetensors"), "model.layers.2.{}shared_head.{}.weight".format
    added = {
        shared("transformer.", "norm"): stored[shared("", "norm")].clone(),
        shared("transformer.", "output"): weight,
    }
    edit_tensors(folder, added | {shared("", "norm"): None, shared("", "head"): None})
    return case


def mtp(folder, family, own_output=None, **sizes):
    """transformers loads and runs the layer. It drafts one token, so the oracle feeds it its own output."""
    model = AutoModelForCausalLM.from_pretrained(
        save_with_mtp(folder, family, **sizes), experts_implementation="eager"
    )
    twin = copy.deepcopy(model)
    if family.startswith("qwen3"):  # stock loads this layout only for the families that declare it
        twin.config.num_mtp_layers, twin.config.mtp_layer_types = 1, ["full_attention"]
    # By itself it finds the MTP layers of the published sizes only.
    twin._keys_to_ignore_on_load_unexpected = [rf"layers\.{twin.config.num_hidden_layers}\.", "mtp"]
    if family not in ("glm4_moe", "deepseek_v3") and transformers.__version__.startswith("5.17"):
        pytest.skip("this release of transformers cannot load the layer, so there is no oracle")
    head = MtpModel.from_pretrained(twin).eval()
    tap, last = model.config.num_hidden_layers, head.layers[0]
    if own_output is not None:
        head.shared_head.weight, tap, last = torch.nn.Parameter(own_output), BEFORE_FINAL_NORM, last.mtp_block

    def oracle(tokens, draft):
        features, ids, logits, outputs = states(model, tokens, [tap]), tokens[1:], [], []
        with last.register_forward_hook(lambda _, __, output: outputs.append(output[:, -1:])):
            for token in draft:
                positions = torch.arange(1, len(ids) + 1)[None]
                mask = torch.ones_like(positions)
                logits.append(head(torch.tensor([ids]), features, mask, positions, None)[1][0, 0])
                features, ids = torch.cat([features, outputs[-1]], dim=1), [*ids, token]
        return torch.stack(logits)

    return Case(model, "mtp", oracle)


def save_with_mtp(folder, family, **sizes):
    """A checkpoint with an MTP layer in the family's layout. The layer is another model's last."""
    model = build(family, **sizes)
    randomized(build(family, seed=1, **sizes)).save_pretrained(folder)
    last = f"model.layers.{model.config.num_hidden_layers - 1}."
    layer = {
        name.removeprefix(last): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if name.startswith(last)
    }
    model.save_pretrained(folder)
    generator = torch.Generator().manual_seed(4)
    norms = (1 + 0.25 * torch.randn(3, 32, generator=generator)).unbind()
    parts = [*map(torch.clone, norms), 0.25 * torch.randn(32, 64, generator=generator)]
    if family.startswith(("qwen3", "mellum")):
        prefix = "mtp.layers.0."
        names = ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm", "mtp.fc"]
    elif family == "ernie4_5_moe":
        prefix = "model.mtp_block.0."
        names = ["model.mtp_emb_norm.0", "model.mtp_hidden_norm.0", None, "model.mtp_linear_proj.0"]
    else:
        prefix = f"model.layers.{model.config.num_hidden_layers}."
        names = [prefix + name for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
        layer["embed_tokens.weight"] = model.get_input_embeddings().weight.detach().clone()
        layer["shared_head.head.weight"] = model.lm_head.weight.detach().clone()
    added = {prefix + name: tensor for name, tensor in layer.items()}
    edit_tensors(
        folder, added | {f"{name}.weight": part for name, part in zip(names, parts, strict=True) if name}
    )
    return folder


def edit_config(folder, **changes):
    path = Path(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = Path(folder) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
