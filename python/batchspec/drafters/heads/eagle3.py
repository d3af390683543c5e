"""EAGLE-3: a layer reads a token beside a feature, which is the target's states or its own last output."""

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

_TRAINING_ONLY = ("t2d", "verifier_norm.weight", "verifier_lm_head.weight")


def is_eagle3(stored: Mapping[str, Any]) -> bool:
    named = any("eagle3" in name.lower() for name in stored.get("architectures") or ())
    return named or "draft_vocab_size" in stored or stored.get("speculators_model_type") == "eagle3"


class Eagle3(Head):
    kind = "EAGLE-3"

    def __init__(self, stored: Mapping[str, Any], target_depth: int) -> None:
        """`target_depth` places the taps if the config does not."""
        super().__init__()
        speculators = "transformer_layer_config" in stored
        sizes = stored["transformer_layer_config"] if speculators else stored
        settings = {**stored, **(stored.get("eagle_config") or {})}
        if settings.get("parallel_drafting") or "PEagleDraftModel" in (stored.get("architectures") or ()):
            raise UnsupportedModelError("it is P-EAGLE, which is not implemented")
        if not settings.get("use_aux_hidden_state", True):
            raise UnsupportedModelError("an EAGLE-3 without use_aux_hidden_state is not implemented")
        config, layer_ids = layer_config(sizes), settings.get("eagle_aux_hidden_state_layer_ids")
        # SpecForge counts layers, and speculators the states between them.
        self.taps = tuple(i + (not speculators) for i in layer_ids or ())
        if not self.taps:
            self.taps, self.target_depth = (2, target_depth // 2, target_depth - 3), target_depth
        self.target_width = settings.get("target_hidden_size") or config.hidden_size
        if not isinstance(size := sizes.get("vocab_size"), int):
            raise UnsupportedModelError("its config has no vocab_size")
        self.target_vocab_size = self._vocab_size = size
        self._norm_before_residual = settings.get("norm_before_residual", False)
        self._norm_output = settings.get("norm_output", False)

        width, read = config.hidden_size, len(self.taps) * self.target_width
        self.input_norm = norm(config, read) if settings.get("norm_before_fc") else nn.Identity()
        self.fc_norm = nn.ModuleList(
            norm(config, self.target_width) for _ in self.taps if settings.get("fc_norm")
        )
        self.fc = nn.Linear(read, width, bias=False)
        normed = speculators and sizes.get("model_type", "qwen3") == "qwen3"
        windows = [sizes.get("sliding_window") if sliding else None for sliding in sliding_layers(sizes)]
        self.layers: Any = nn.ModuleList(
            Layer(config, SelfAttention(config, width if i else 2 * width, normed, window, causal=True))
            for i, window in enumerate(windows)
        )
        self.layers[0].hidden_norm = norm(config)
        self.norm, self.rotary = norm(config), Rotary(config)
        self.embed_tokens = nn.Embedding(size, width)
        self.lm_head = nn.Linear(width, settings.get("draft_vocab_size") or size, bias=False)
        self.token_ids = nn.Buffer(torch.empty(self.lm_head.out_features, dtype=torch.int64))

    def load(self, tensors: Mapping[str, Tensor], target: Any) -> None:
        found = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
        found = {name: tensor for name, tensor in found.items() if name not in _TRAINING_ONLY}
        whole = len(self.token_ids) == self._vocab_size
        if whole:
            found.setdefault("d2t", torch.zeros(self._vocab_size, dtype=torch.int64))
        if "d2t" not in found:
            raise UnsupportedModelError("it has a smaller vocabulary than the target, but no d2t tensor")
        offsets = found.pop("d2t")
        ids = found["token_ids"] = offsets + torch.arange(len(offsets))
        if ids.min() < 0 or ids.max() >= self._vocab_size or len(ids.unique()) < len(ids):
            raise UnsupportedModelError("its d2t does not give each of its tokens an id of the target's")
        if self.fc.out_features == self.target_width:  # then it can borrow what the checkpoint leaves out
            table, own = target.get_input_embeddings().weight, found.get("embed_tokens.weight")
            if own is None or (len(own) == vocab_size(target) and torch.equal(own.to(table), table)):
                self.embed_tokens = None
                found.pop("embed_tokens.weight", None)
            if whole and "lm_head.weight" not in found:
                self.lm_head = None
        fill(self, found)

    @property
    def attention(self) -> tuple[Attention, ...]:
        return tuple(layer.self_attn.cached for layer in self.layers)

    def features(self, hidden: Tensor) -> Tensor:
        """`[T, D]` from the target's `[T, len(taps) * D]` states."""
        hidden = self.input_norm(hidden.to(self.norm.weight))
        if self.fc_norm:
            parts = hidden.chunk(len(self.taps), dim=-1)
            hidden = torch.cat([scale(part) for scale, part in zip(self.fc_norm, parts, strict=True)], dim=-1)
        features: Tensor = self.fc(hidden)
        return features

    def forward(self, ids: Tensor, features: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        """The next features. Each token comes with the features of the position before it."""
        first, *others = self.layers
        normed, rotation = first.hidden_norm(features), self.rotary(positions, features.dtype)
        both = torch.cat([first.input_layernorm(embed(self.embed_tokens, ids, features)), normed], dim=-1)
        x: Tensor = first.add_to(normed if self._norm_before_residual else features, both, rotation, memory)
        for layer in others:
            x = layer(x, rotation, memory)
        return self.norm(x) if self._norm_output else x

    def logits(self, features: Tensor) -> Tensor:
        """`[B, V]` over the target's vocabulary, so that a sampled draft gets the target's noise."""
        own: Tensor = self.lm_head(features if self._norm_output else self.norm(features))
        return own.new_full((len(own), self._vocab_size), -torch.inf).index_copy_(1, self.token_ids, own)
