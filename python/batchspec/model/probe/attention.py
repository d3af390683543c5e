"""Attention functions, registered with transformers under names that only our own module copies use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import Attention, Heads

FOLDED, SURVEY = "batchspec_folded", "batchspec_survey"

# `sliding_window` is wrong in some families, so windows are read from the mask function instead.
_KNOWN_KEYWORDS = {
    *("scaling", "softcap", "s_aux", "dropout", "sliding_window", "position_ids", "cache_position"),
    *("use_cache", "return_dict", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


def _folded(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> Any:
    """SDPA with a group's query heads laid along the query length. Stock SDPA would copy the cache."""
    rows, heads, length, dim = query.shape
    groups, mask = heads // key.shape[1], attention_mask
    if groups == 1 or mask is None or mask.shape[1] != 1 or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)
    query, mask = query.reshape(rows, -1, groups * length, dim), mask.repeat(1, 1, groups, 1)
    out = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=kwargs.get("scaling"))
    return out.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


def _folded_mask(**kwargs: Any) -> Any:
    """Always a real mask: finding out whether it could be skipped would wait for the device."""
    return sdpa_mask(**kwargs | {"allow_is_causal_skip": False})


@dataclass
class Survey:
    """Takes the place of a `Step` in one forward, to record what the model asks of attention."""

    max_length: int
    attention: list[Attention] = field(default_factory=list)
    windows: dict["_Mask", int | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _Mask:
    allows: Callable[..., Tensor]

    def window(self, max_length: int) -> int | None:
        last = min(max_length, 1 << 20) - 1
        zero, keys = torch.tensor(0), torch.arange(last + 2)
        window = int(self.allows(zero, zero, torch.tensor(last), keys).sum())
        for query in {last, last - 1, last // 2, min(window, last), 0}:
            expected = (keys <= query) & (keys > query - window)
            if not torch.equal(self.allows(zero, zero, torch.tensor(query), keys), expected):
                raise UnsupportedModelError("its attention mask is neither causal nor a sliding window")
        return window if window <= last else None


def _survey(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, None]:
    survey = kwargs.pop("batchspec_step", None)
    if survey is None or not isinstance(attention_mask, _Mask):
        raise UnsupportedModelError("its layers do not hand their keywords and mask on to attention")
    if kwargs.pop("is_causal", None) is False:
        raise UnsupportedModelError("its attention is not causal")
    if unknown := sorted({name for name, given in kwargs.items() if given is not None} - _KNOWN_KEYWORDS):
        raise UnsupportedModelError(f"its attention takes {', '.join(unknown)}")
    if attention_mask not in survey.windows:
        survey.windows[attention_mask] = attention_mask.window(survey.max_length)
    survey.attention.append(Attention(Heads.of(key), Heads.of(value), survey.windows[attention_mask]))
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


AttentionInterface.register(FOLDED, _folded)
AttentionMaskInterface.register(FOLDED, _folded_mask)
AttentionInterface.register(SURVEY, _survey)
AttentionMaskInterface.register(SURVEY, lambda mask_function, **_: _Mask(mask_function))
