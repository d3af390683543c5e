"""Multi-token prediction: one more layer of the target's own kind, which is stored in its checkpoint.

The layer runs as a one-layer model of the target's family, so that transformers converts its weights and
supplies its attention, experts and RoPE.
"""

import copy
import os
import re
import sys

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from batchspec import hf_private
from batchspec.drafters.heads.checkpoint import Checkpoint, fill, refuse_tensors
from batchspec.drafters.heads.config import Config, refuse_other_values
from batchspec.drafters.heads.head import BEFORE_FINAL_NORM, Head, place_of, vocab_size
from batchspec.drafters.heads.layers import Memory
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention
from batchspec.model.probe.attention import SURVEY, Survey
from batchspec.model.probe.refusal import refusing
from batchspec.model.rewrite.clone import clone

# The parts around the layer, by the names that DeepSeek, Qwen, Ernie and others give them.
_PARTS = {
    "enorm": ("enorm", "pre_fc_norm_embedding", "mtp_emb_norm.0"),
    "hnorm": ("hnorm", "pre_fc_norm_hidden", "mtp_hidden_norm.0"),
    "eh_proj": ("eh_proj", "fc", "mtp_linear_proj.0"),
    "norm": ("norm", "shared_head.norm", "transformer.shared_head.norm", "final_layernorm"),
    "lm_head": ("transformer.shared_head.output",),  # Step's is trained, where the others' are copies
}
_COPIES = ("embed_tokens", "word_embeddings", "shared_head.head")
_FIXED = {"mtp_hidden_states_first": False, "mtp_use_dedicated_embeddings": False}


class Mtp(Head):
    kind = "MTP"

    def __init__(self, target: PreTrainedModel, checkpoint: Checkpoint) -> None:
        super().__init__()
        config, (device, dtype) = target.config.get_text_config(decoder=True), place_of(target)
        self.target_width, self.target_depth = config.hidden_size, config.num_hidden_layers
        self.target_vocab_size, self.taps = vocab_size(target), (config.num_hidden_layers,)
        refuse_other_values(vars(config), _FIXED)
        parts, layer = _read(target, checkpoint)
        is_step = "lm_head.weight" in parts
        rounded = any(tensor.dtype == torch.float8_e4m3fn for tensor in layer.values())
        quantization = checkpoint.config().get("quantization_config") if rounded else None
        with refusing():
            self.decoder = _decoder(target, layer, quantization)
            with torch.device("meta"):
                kind = type(self.decoder.norm)
                self.enorm, self.hnorm = (kind(config.hidden_size, eps=config.rms_norm_eps) for _ in "eh")
                self.eh_proj = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
                if is_step:
                    self.lm_head = nn.Linear(config.hidden_size, self.target_vocab_size, bias=False)
            around = nn.ModuleDict({name: part for name, part in self.named_children() if name in _PARTS})
            fill(around, parts)
            around.to(device, dtype)
            self._attention = self._survey()
        self.logits_norm: nn.Module = nn.Identity()
        if is_step:  # it reads the target's states, and then its own, before the final norm
            self.taps = (BEFORE_FINAL_NORM,)
            self.logits_norm, self.decoder.norm = self.decoder.norm, self.logits_norm

    @property
    def attention(self) -> tuple[Attention, ...]:
        now = {"dtype": self.hnorm.weight.dtype, "device": self.hnorm.weight.device}
        return tuple(
            Attention(k._replace(**now), v._replace(**now), window) for k, v, window in self._attention
        )

    def features(self, hidden: Tensor) -> Tensor:
        """The target's last states, in the head's dtype and on its device."""
        return hidden.to(self.hnorm.weight)

    def forward(self, ids: Tensor, features: Tensor, positions: Tensor, memory: Memory) -> Tensor:
        """The next features. Each token comes with the features of the position before it."""
        both = torch.cat([self.enorm(self._embed(ids, features)), self.hnorm(features)], dim=-1)
        inputs = {"inputs_embeds": self.eh_proj(both)[None], "position_ids": positions[None]}
        x: Tensor = self.decoder(**inputs, use_cache=False, batchspec_step=memory)[0][0]
        return x

    def logits(self, features: Tensor) -> Tensor:
        """`[B, V]` from `forward`'s features."""
        return self._score(self.logits_norm(features))

    def _embedding(self, theirs: nn.Embedding) -> nn.Module:
        """The target's embedding as it is, since the layer was trained with the target."""
        return clone(theirs)

    @torch.inference_mode()
    def _survey(self) -> tuple[Attention, ...]:
        """Finds what the layer caches, by a forward of two tokens."""
        found, x = Survey(sys.maxsize), self.hnorm.weight.new_zeros(1, 2, self.target_width)
        mask = torch.ones((1, 2), dtype=torch.int64, device=x.device)
        clone(self.decoder, SURVEY)(
            inputs_embeds=x, attention_mask=mask, use_cache=False, batchspec_step=found
        )
        return tuple(found.attention)


def _read(target: PreTrainedModel, checkpoint: Checkpoint) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The tensors before the first prediction layer under our names, and the rest as a one-layer model's."""
    if not checkpoint.name:
        raise UnsupportedModelError("it was not loaded from a checkpoint, and only that has an MTP layer")
    if os.path.isfile(checkpoint.name):
        raise UnsupportedModelError("an MTP layer is not read from a GGUF file")
    depth = target.config.get_text_config(decoder=True).num_hidden_layers
    prefix = re.compile(
        rf"(model\.)?(language_model\.)?"
        rf"(layers\.{depth}\.|mtp\.layers\.0\.|mtp\.(?!layers\.)|mtp_block\.0\.|(?=mtp_\w+\.0\.))"
    )
    if not (tensors := checkpoint.tensors(prefix.match)):
        raise UnsupportedModelError("its checkpoint has no MTP layer")
    ours = {f"{theirs}.weight": f"{part}.weight" for part, names in _PARTS.items() for theirs in names}
    parts, layer = dict[str, Tensor](), dict[str, Tensor]()
    for key, tensor in tensors.items():
        name = prefix.sub("", key, count=1)
        if name in ours:
            (layer if ours[name] == "norm.weight" else parts)[ours[name]] = tensor
        elif name.removesuffix(".weight") not in _COPIES:
            layer[f"layers.0.{name}"] = tensor
    if any("mtp_block.0." in key for key in tensors):  # Ernie's ends in the target's own norm
        layer["norm.weight"] = target.get_decoder().norm.weight.detach()
    return parts, layer


def _decoder(
    target: PreTrainedModel, tensors: dict[str, Tensor], quantization: Config | None
) -> PreTrainedModel:
    """A one-layer model of the target's family with these tensors."""
    config, (device, dtype) = copy.deepcopy(target.config.get_text_config(decoder=True)), place_of(target)
    config.num_mtp_layers = getattr(config, "num_mtp_layers", None) or 1
    if hasattr(config, "layer_types") and not getattr(config, "mtp_layer_types", None):
        config.mtp_layer_types = ["full_attention"] * config.num_mtp_layers
    if hasattr(config, "mlp_layer_types") and not getattr(config, "mtp_mlp_layer_types", None):
        config.mtp_mlp_layer_types = config.mlp_layer_types[-1:] * config.num_mtp_layers
    config = config.get_mtp_config()
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    if kinds[0] not in ("full_attention", "sliding_attention"):
        raise UnsupportedModelError(f"an MTP layer of the kind {kinds[0]!r} is not implemented")
    config.num_hidden_layers, config.vocab_size, config.pad_token_id = 1, 1, 0  # it is fed embeddings
    vars(config).pop("quantization_config", None)
    if quantization:
        config.quantization_config = quantization
    decoder, report = type(target.get_decoder()).from_pretrained(
        None,
        config=config,
        state_dict=tensors | {"embed_tokens.weight": torch.zeros(1, config.hidden_size)},
        dtype=dtype,
        device_map=device,
        experts_implementation=hf_private.experts_name(target.get_decoder().config),
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    misfits = [
        f"{name} is {list(found)}, not {list(place)}" for name, found, place in report["mismatched_keys"]
    ]
    refuse_tensors(report["missing_keys"], report["unexpected_keys"], misfits)
    return decoder
