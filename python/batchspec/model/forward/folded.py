"""SDPA that does not copy the cache for grouped queries, under a name that only our module copies use."""

from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

FOLDED = "batchspec_folded"


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """Lays a group's query heads along the query length."""
    rows, heads, length, dim = query.shape
    groups, mask = heads // key.shape[1], attention_mask
    if groups == 1 or mask is None or mask.shape[1] != 1 or kwargs.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, mask, **kwargs)[0], None
    query, mask = query.reshape(rows, -1, groups * length, dim), mask.repeat(1, 1, groups, 1)
    out = nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=kwargs.get("scaling"))
    return out.reshape(rows, heads, length, -1).transpose(1, 2).contiguous(), None


def _mask(**kwargs: object) -> Tensor:
    """Always builds a mask: finding out whether it could be skipped would wait for the device."""
    mask: Tensor = sdpa_mask(**kwargs | {"allow_is_causal_skip": False})
    return mask


AttentionInterface.register(FOLDED, _attend)
AttentionMaskInterface.register(FOLDED, _mask)
