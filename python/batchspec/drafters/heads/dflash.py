"""DFlash: one forward turns the last token and a block of masks into a whole draft.

Its layers attend to the block and to a context, whose keys and values come from the target's hidden states.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from batchspec.drafters.heads.checkpoint import fill
from batchspec.drafters.heads.head import Head, embed, vocab_size
from batchspec.drafters.heads.layers import (
    Layer,
    Memory,
    Rotary,
    SelfAttention,
    layer_config,
    norm,
    sliding_layers,
)
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention
from batchspec.model.rewrite.clone import clone

ASSISTANT = "muse_glimmer_assistant"  # the model type of transformers' form

_ASSISTANT_NAMES = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
_VARIANTS = {
    "selector_rank": "DFlash2",
    "conv_kernel_size": "DFlash2",
    "markov_rank": "DSpark",
    "gru_hidden_dim": "Domino",
    "shift_label": "a DFlash with shift_label",
    "sample_from_anchor": "a DFlash with sample_from_anchor",
}


def is_dflash(stored: Mapping[str, Any]) -> bool:
    return stored.get("model_type") == ASSISTANT or bool({"dflash_config", "num_target_layers"} & set(stored))


def check_dflash(stored: Mapping[str, Any]) -> None:
    """Its successors would load and run as plain DFlash, and only be accepted less."""
    settings = _settings(stored)
    if variants := [variant for key, variant in _VARIANTS.items() if settings.get(key)]:
        raise UnsupportedModelError(f"it is {variants[0]}, which is not implemented")
    if settings.get("projector_type"):
        raise UnsupportedModelError(f"its {settings['projector_type']} projector is not implemented")


class DFlash(Head):
    kind = "DFlash"

    def __init__(self, stored: Mapping[str, Any]) -> None:
        super().__init__()
        check_dflash(stored)
        settings, config = _settings(stored), layer_config(stored)
        self._is_assistant = stored.get("model_type") == ASSISTANT
        self.block_size: int = settings.get("block_size", 16)
        if settings.get("mask_token_id") is None or self.block_size < 2:
            raise UnsupportedModelError("its config needs a mask_token_id, and a block_size of 2 or more")
        self.mask_token_id: int = settings["mask_token_id"]
        self.target_width, self.target_depth = config.hidden_size, stored.get("num_target_layers")
        self.target_vocab_size = stored.get("vocab_size")
        layer_ids = settings.get("target_layer_ids") or _spread(self.target_depth, config.num_hidden_layers)
        self.taps = tuple(i + 1 for i in layer_ids)
        self._input_scale = settings.get("input_embedding_scale", 1.0)
        self._output_scale = settings.get("output_multiplier", 1.0)
        self._softcap = settings.get("final_logit_softcapping")

        width = config.hidden_size
        self.fc, self.hidden_norm = nn.Linear(len(self.taps) * width, width, bias=False), norm(config)
        self.layers: Any = nn.ModuleList(
            Layer(config, SelfAttention(config, width, True, *self._mask(stored, sliding)))
            for sliding in sliding_layers(stored)
        )
        self.norm, self.rotary = norm(config), Rotary(config)

    def load(self, tensors: Mapping[str, Tensor], target: Any) -> None:
        fill(self, {_ASSISTANT_NAMES.get(name, name): tensor for name, tensor in tensors.items()})

    @property
    def attention(self) -> tuple[Attention, ...]:
        return tuple(layer.self_attn.cached for layer in self.layers)

    def check(self, target: Any) -> None:
        super().check(target)
        if not 0 <= self.mask_token_id < vocab_size(target):
            raise self._other_target(f"its mask token {self.mask_token_id} is not in the target's vocabulary")

    def context(self, hidden: Tensor, positions: Tensor) -> list[Tensor]:
        """Each layer's keys, then its values, for the target's `[T, len(taps) * D]` states."""
        features = self.hidden_norm(self.fc(hidden.to(self.norm.weight)))
        rotation = self.rotary(positions, features.dtype)
        return [part for layer in self.layers for part in layer.self_attn.keys_and_values(features, rotation)]

    def forward(self, ids: Tensor, positions: Tensor, memory: Memory, picks: Tensor) -> Tensor:
        """From packed blocks to the `[len(picks), V]` logits for the picked masks."""
        x = embed(self.embed_tokens, ids, self.norm.weight) * self._input_scale
        rotation = self.rotary(positions, x.dtype)
        for layer in self.layers:
            x = layer(x, rotation, memory)
        logits: Tensor = self.lm_head(self.norm(x[picks]))
        if self._output_scale != 1.0:
            logits = logits * self._output_scale
        return torch.tanh(logits / self._softcap) * self._softcap if self._softcap else logits

    def _mask(self, stored: Mapping[str, Any], sliding: bool) -> tuple[int | None, bool]:
        """A layer's window, and whether the block attends causally. The two forms differ in both."""
        window = stored.get("sliding_window") if sliding else None
        if self._is_assistant:
            window, causal = window and window + 1, False
        else:
            window = window if stored.get("use_sliding_window") else None
            causal = sliding if stored.get("is_causal") is None else bool(stored["is_causal"])
        if not causal and window is not None and window < self.block_size:
            raise UnsupportedModelError("a sliding window that is shorter than the block is not implemented")
        return window, causal

    def _embedding(self, theirs: Any) -> nn.Module:
        scaled = self._is_assistant and not hasattr(theirs, "embed_norm")
        return clone(theirs) if scaled else super()._embedding(theirs)


def _settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    return {**stored, **(stored.get("dflash_config") or {})}


def _spread(target_depth: int | None, count: int) -> list[int]:
    """The layers that z-lab's code reads when the config names none: evenly from the second to L - 3."""
    if target_depth is None:
        raise UnsupportedModelError("its config has neither target_layer_ids nor num_target_layers")
    if count == 1:
        return [target_depth // 2]
    return [round(1 + i * (target_depth - 4) / (count - 1)) for i in range(count)]
