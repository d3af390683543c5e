"""DFlash: one forward turns the last token and a block of masks into a whole draft.

Its layers attend to the block and to a context, whose keys and values come from the target's hidden states.
"""

from collections.abc import Mapping
from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec.drafters.heads.checkpoint import Checkpoint
from batchspec.drafters.heads.config import (
    Config,
    architecture,
    layer_config,
    read_settings,
    refuse_other_values,
    refuse_unknown_keys,
    sliding_layers,
)
from batchspec.drafters.heads.head import Head, vocab_size
from batchspec.drafters.heads.layers import Layer, Memory, Rotary, SelfAttention, norm, stack
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention

ASSISTANT = "muse_glimmer_assistant"  # the model type of transformers' form
_TORCHSPEC = "dflash"  # and of TorchSpec's

# Our names for the tensors of those two forms.
_NAMES = {
    "encoder.fc.weight": "fc.weight",
    "encoder.output_norm_enc.weight": "hidden_norm.weight",
    "context_proj.weight": "fc.weight",
    "context_norm.weight": "hidden_norm.weight",
    "final_norm.weight": "norm.weight",
}
# Successors, and the keys that mark them. Some would load as plain DFlash, and only be accepted less.
_VARIANTS = {
    "DFlash2": ("selector_rank", "selector_top_k", "conv_kernel_size", "conv_group_size"),
    "DSpark": ("markov_rank", "enable_confidence_head"),
    "Domino": ("gru_hidden_dim", "emb_dim", "pure_draft_prefix_len"),
    "DSpine": (),
    "Laguna": (),
}
_FIXED = {
    "shift_label": False,
    "sample_from_anchor": False,
    "attention_sink_bias": False,
    "add_swa_attention_sink_bias": False,
    "attention_value_scale": 1.0,
}
_STATE_IDS = ("eagle_aux_hidden_state_layer_ids", "aux_hidden_state_layer_ids", "layer_ids")
_CAUSAL = ("is_causal", "causal", "dflash_query_causal")
_KNOWN = (
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", *_STATE_IDS),
    *("use_swa", "swa_window_size", *_CAUSAL),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
    *("mask_token", "num_anchors", "loss_decay_gamma"),  # these have no effect on drafting
    *("projector_type", "attention_mode", *_FIXED, *(key for keys in _VARIANTS.values() for key in keys)),
)


def is_dflash(stored: Config) -> bool:
    forms = {stored.get("model_type"), stored.get("speculators_model_type")}
    marked = {"dflash_config", "num_target_layers"} & set(stored) or forms & {ASSISTANT, "dflash"}
    return bool(marked or "dflash" in architecture(stored)) and "eagle3" not in architecture(stored)


class DFlash(Head):
    kind = "DFlash"
    mask_embedding: Tensor | None  # stands in for the mask token's row of the embedding

    def __init__(self, stored: Config, target_depth: int | None = None) -> None:
        """Builds the network of a config. `target_depth` tells which state is the last."""
        super().__init__()
        settings = read_settings(stored, "dflash_config")
        _refuse_variants(stored, settings)
        config, form = layer_config(settings), stored.get("model_type")
        self.block_size: int = settings.get("block_size", 16)
        if "mask_token_id" not in settings or self.block_size < 2:
            raise UnsupportedModelError("its config needs a mask_token_id, and a block_size of 2 or more")
        self.mask_token_id: int = settings["mask_token_id"]
        self.target_width = settings.get("target_hidden_size", config.hidden_size)
        self.target_vocab_size = settings.get("vocab_size")
        self._choose_taps(settings, target_depth)
        # None stands for the target's own scale. speculators and TorchSpec train on the bare table.
        bare = form == _TORCHSPEC or "speculators_model_type" in stored
        self._input_scale: float | None = settings.get("input_embedding_scale", 1.0 if bare else None)
        self._logit_scale = settings.get("output_multiplier", settings.get("logit_scale", 1.0))
        self._softcap = settings.get("final_logit_softcapping")

        width = config.hidden_size
        self.fc = nn.Linear(len(self.taps) * self.target_width, width, bias=False)
        self.hidden_norm = norm(config)
        masks = _masks(settings, form == ASSISTANT)
        if any(not causal and window is not None and window < self.block_size for window, causal in masks):
            raise UnsupportedModelError("a sliding window that is shorter than the block is not implemented")
        self.layers = stack(Layer(config, SelfAttention(config, width, True, *mask)) for mask in masks)
        self.norm, self.rotary = norm(config), Rotary(config)
        self.register_buffer("mask_embedding", None)
        self._reduce_vocabulary(width, settings.get("draft_vocab_size"))

    def load(self, tensors: Mapping[str, Tensor], target: PreTrainedModel) -> None:
        """Takes a checkpoint's weights."""
        width = self.fc.out_features
        if "mask_embedding" in tensors:
            self.mask_embedding = torch.empty(width, device="meta")
        self._fill({_NAMES.get(name, name): tensor for name, tensor in tensors.items()}, target, width)

    def trained_mask(self, checkpoint: Checkpoint) -> dict[str, Tensor]:
        """The tensor for `load` in `mask_embedding.pt`, which some checkpoints have beside their weights."""
        if (stored := checkpoint.optional_pickle("mask_embedding.pt")) is None:
            return {}
        if not isinstance(stored, Tensor):
            refuse_other_values(stored, {"per_position": False, "mask_token_id": self.mask_token_id})
            stored = stored["embedding"]
        return {"mask_embedding": stored.flatten()}

    @property
    def attention(self) -> tuple[Attention, ...]:
        return tuple(layer.self_attn.cached for layer in self.layers)

    def check(self, target: PreTrainedModel) -> None:
        super().check(target)
        if not 0 <= self.mask_token_id < vocab_size(target):
            raise self._other_target(f"its mask token {self.mask_token_id} is not in the target's vocabulary")

    def borrowing(self, target: PreTrainedModel, attention: str | None = None) -> "DFlash":
        copied = super().borrowing(target, attention)
        if self._input_scale is None:
            copied._input_scale = _embedding_scale(target)
        return copied

    def context(self, hidden: Tensor, positions: Tensor) -> list[Tensor]:
        """Each layer's keys, then its values, for the target's `[T, len(taps) * D]` states."""
        features = self.hidden_norm(self.fc(hidden.to(self.norm.weight)))
        rotation = self.rotary(positions, features.dtype)
        return [part for layer in self.layers for part in layer.self_attn.keys_and_values(features, rotation)]

    def forward(self, ids: Tensor, positions: Tensor, memory: Memory, logits_indices: Tensor) -> Tensor:
        """From packed blocks to the `[len(logits_indices), V]` logits of the masks at those indices."""
        x = self._embed(ids, self.norm.weight)
        if self.mask_embedding is not None:
            x = torch.where((ids == self.mask_token_id)[:, None], self.mask_embedding, x)
        x = x * cast(float, self._input_scale)
        rotation = self.rotary(positions, x.dtype)
        for layer in self.layers:
            x = layer(x, rotation, memory)
        return self._score(self.norm(x[logits_indices]))

    def _choose_taps(self, settings: Config, target_depth: int | None) -> None:
        """Sets the taps and the depth that they were chosen for."""
        if "target_num_hidden_layers" in settings:  # TorchSpec's `num_target_layers` counts the taps
            self.target_depth, count = settings["target_num_hidden_layers"], settings["num_target_layers"]
        else:
            self.target_depth, count = settings.get("num_target_layers"), settings["num_hidden_layers"]
        # These keys are written for vLLM, which numbers the states and reads the last before the norm.
        served = next(filter(None, map(settings.get, _STATE_IDS)), None)
        named = [i + 1 for i in settings.get("target_layer_ids", ())]
        states = named or served or [i + 1 for i in _spread(self.target_depth, count)]
        self._read_states(states, target_depth if served else None)


def _refuse_variants(stored: Config, settings: Config) -> None:
    """Refuses a config that asks for more than plain DFlash."""
    for variant, keys in _VARIANTS.items():
        marks = list(filter(settings.get, keys))
        if marks or variant.lower() in architecture(stored):
            cause = marks[0] if marks else "architectures"
            raise UnsupportedModelError(f"it is {variant} (see its {cause}), which is not implemented")
    if settings.get("projector_type"):
        raise UnsupportedModelError(f"its {settings['projector_type']} projector is not implemented")
    if settings.get("attention_mode") != "mha":
        refuse_other_values(settings, {"attention_mode": "gqa"})
    refuse_other_values(settings, _FIXED)
    refuse_unknown_keys(stored, "dflash_config", _KNOWN)


def _masks(settings: Config, is_assistant: bool) -> list[tuple[int | None, bool]]:
    """Each layer's window, and whether the block attends causally in it."""
    sliding, window = sliding_layers(settings), settings.get("sliding_window")
    if is_assistant:  # its window leaves out the token itself
        return [(window + 1 if slides and window else None, False) for slides in sliding]
    use_swa = settings.get("use_swa")
    if not (use_swa or settings.get("use_sliding_window", True)):
        window = None
    window = settings.get("swa_window_size", window)
    if use_swa and not window:
        raise UnsupportedModelError("its use_swa needs a swa_window_size or a sliding_window")
    everywhere = use_swa and not any(sliding)
    causal = next((settings[key] for key in _CAUSAL if key in settings), None)
    if causal is None and settings.get("sliding_window_non_causal"):
        causal = False
    return [
        (window if slides or everywhere else None, slides if causal is None else bool(causal))
        for slides in sliding
    ]


def _embedding_scale(target: PreTrainedModel) -> float:
    """The factor that the target's embedding applies, such as Gemma's root of the hidden size."""
    for module in target.get_input_embeddings().modules():
        if hasattr(module, "embed_scale"):
            return float(torch.as_tensor(module.embed_scale).to(target.dtype))
    return 1.0


def _spread(target_depth: int | None, count: int) -> list[int]:
    """The layers that z-lab's code reads when the config names none: evenly from the second to L - 3."""
    if target_depth is None:
        raise UnsupportedModelError("its config has neither target_layer_ids nor num_target_layers")
    if count == 1:
        return [target_depth // 2]
    return [round(1 + i * (target_depth - 4) / (count - 1)) for i in range(count)]
