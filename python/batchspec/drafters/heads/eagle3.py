"""EAGLE-3: a layer reads a token beside a feature, which is the target's states or its own last output."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec.drafters.heads.config import (
    Config,
    architecture,
    layer_config,
    read_settings,
    refuse_other_values,
    refuse_unknown_keys,
    sliding_layers,
)
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.layers import Layer, Memory, Rotary, SelfAttention, norm, stack
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention

_IDS = "eagle_aux_hidden_state_layer_ids"
_FIXED = {"parallel_draft_step": 1, "eh_proj_before_attn": False}
_KNOWN = (
    *(_IDS, "layer_ids", "target_hidden_size", "draft_vocab_size", "parallel_drafting", *_FIXED),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "return_hidden_post_norm"),
    # Model-Optimizer writes these. They have no effect on EAGLE-3, or show in its tensors.
    *("use_input_layernorm_in_first_layer", "use_last_layernorm", "use_mtp_layernorm"),
    *("next_layer_regular", "parallel_draft_heads_num_layers"),
)


def is_eagle3(stored: Config) -> bool:
    named = "eagle3" in architecture(stored) or stored.get("speculators_model_type") == "eagle3"
    return named or "draft_vocab_size" in stored


class Eagle3(Head):
    kind = "EAGLE-3"

    def __init__(self, stored: Config, target_depth: int) -> None:
        """Builds the network of a config. `target_depth` places the taps if the config does not."""
        super().__init__()
        settings = read_settings(stored, "eagle_config")
        _refuse_variants(stored, settings)
        config = layer_config(settings)
        self.target_depth = settings.get("num_target_layers")
        if not (states := _named_states(stored, settings, target_depth)):
            states, self.target_depth = [2, target_depth // 2, target_depth - 3], target_depth
        self._read_states(states, unnormed_at=target_depth)
        self.target_width = settings.get("target_hidden_size", config.hidden_size)
        if not isinstance(size := settings.get("vocab_size"), int):
            raise UnsupportedModelError("its config has no vocab_size")
        self.target_vocab_size = size
        self._norm_before_residual = settings.get("norm_before_residual")
        self._norm_output = settings.get("norm_output") or settings.get("return_hidden_post_norm")
        self._logit_scale = settings.get("logit_scale", 1.0)

        width, read = config.hidden_size, len(self.taps) * self.target_width
        self.input_norm = norm(config, read) if settings.get("norm_before_fc") else nn.Identity()
        norms_each = settings.get("fc_norm") or settings.get("use_aux_norm")
        self.fc_norm = nn.ModuleList(norm(config, self.target_width) for _ in self.taps if norms_each)
        self.fc = nn.Linear(read, width, bias=bool(settings.get("bias")))
        if "transformer_layer_config" in stored:
            normed = stored["transformer_layer_config"].get("model_type", "qwen3") == "qwen3"
        else:  # a Llama layer may have the model type of its target
            normed = "qwen3" in architecture(stored)
        windows = [settings.get("sliding_window") if slides else None for slides in sliding_layers(settings)]
        self.layers = stack(
            Layer(config, SelfAttention(config, width if i else 2 * width, normed, window, causal=True))
            for i, window in enumerate(windows)
        )
        self.hidden_norm, self.norm, self.rotary = norm(config), norm(config), Rotary(config)
        self._reduce_vocabulary(width, settings.get("draft_vocab_size"))

    def load(self, tensors: Mapping[str, Tensor], target: PreTrainedModel) -> None:
        """Takes a checkpoint's weights."""
        found = {
            name.replace("midlayer.", "layers.0.").replace("layers.0.hidden_norm.", "hidden_norm."): tensor
            for name, tensor in tensors.items()
        }
        self._fill(found, target, self.fc.out_features)

    @property
    def attention(self) -> tuple[Attention, ...]:
        return tuple(layer.self_attn.cached for layer in self.layers)

    def features(self, hidden: Tensor) -> Tensor:
        """`[T, D]` from the target's `[T, len(taps) * D]` states."""
        hidden = self.input_norm(hidden.to(self.norm.weight))
        if self.fc_norm:
            parts = hidden.chunk(len(self.taps), dim=-1)
            hidden = torch.cat([scale(part) for scale, part in zip(self.fc_norm, parts, strict=True)], dim=-1)
        return self.fc(hidden)

    def forward(self, ids: Tensor, features: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        """The next features. Each token comes with the features of the position before it."""
        first, *others = self.layers
        normed, rotation = self.hidden_norm(features), self.rotary(positions, features.dtype)
        both = torch.cat([first.input_layernorm(self._embed(ids, features)), normed], dim=-1)
        x = first.add_to(normed if self._norm_before_residual else features, both, rotation, memory)
        for layer in others:
            x = layer(x, rotation, memory)
        return self.norm(x) if self._norm_output else x

    def logits(self, features: Tensor) -> Tensor:
        """`[B, V]` from `forward`'s features."""
        return self._score(features if self._norm_output else self.norm(features))


def _refuse_variants(stored: Config, settings: Config) -> None:
    """Refuses a config that asks for more than plain EAGLE-3."""
    if settings.get("parallel_drafting") or "peagle" in architecture(stored):
        raise UnsupportedModelError("it is P-EAGLE, which is not implemented")
    if "deepseek" in architecture(stored):
        raise UnsupportedModelError("its latent attention (MLA) is not implemented for an EAGLE-3 head")
    refuse_other_values(settings, _FIXED)
    refuse_unknown_keys(stored, "eagle_config", _KNOWN)


def _named_states(stored: Config, settings: Config, target_depth: int) -> list[int]:
    """The indices into `hidden_states` that the config names, if any. Layer i gives state i + 1."""
    if ids := (stored.get("eagle_config") or {}).get(_IDS):
        # SpecForge, Model-Optimizer and TorchSpec count layers here, and start at 1. An export for vLLM
        # counts states, and shows it by starting at 2 or by naming a layer that the target lacks.
        counts_states = ids[0] == 2 or max(ids) == target_depth
        return ids if counts_states else [i + 1 for i in ids]
    if ids := settings.get(_IDS) or settings.get("layer_ids"):  # speculators' and vLLM's
        return ids
    # AngelSlim's and DeepSpec's count layers.
    ids = settings.get("aux_hidden_states_layer_ids") or settings.get("target_layer_ids")
    return [i + 1 for i in ids or ()]
