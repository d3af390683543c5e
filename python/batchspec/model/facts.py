"""What a decoder knows about a model."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from batchspec.cache.memory import Heads
from batchspec.cache.recurrent import State

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the newest first


class Attention(NamedTuple):
    """One call of the attention function in a forward."""

    keys: Heads
    values: Heads
    window: int | None


@dataclass(frozen=True)
class ModelFacts:
    device: torch.device  # of the embeddings
    vocab_size: int
    max_length: int  # of a sequence, whose last token is never fed
    past_max_length: str | None  # what goes wrong there, unless that is simply the end of its context
    keywords: frozenset[str]  # of `forward`
    drops_softcap: bool  # SDPA does, and the model's own attention defines the right output
    routes: bool = False  # to experts. Its config may then ask for a loss that needs the whole sequence.
    aligned_heads: tuple[Heads, ...] = ()  # each layer's keys, then its values
    cached_layers: tuple[int, ...] = ()  # the indices of those layers
    states: tuple[State, ...] = ()  # of its convolutions and scans, in calling order
    attention: tuple[Attention, ...] = ()
    why_not_ragged: str | None = None
    taps: tuple[int, ...] = ()  # the hidden states that its forwards return

    @property
    def ragged_heads(self) -> list[Heads]:
        return [heads for layer in self.attention for heads in (layer.keys, layer.values)]

    def logits(self, module: nn.Module, cache: Cache | None = None, **inputs: object) -> Tensor:
        """Runs one forward, in the words of this model and this release of transformers."""
        for optional in ("position_ids", "logits_to_keep"):
            if optional not in self.keywords:
                inputs.pop(optional, None)
        if cache is not None:
            inputs[next(name for name in CACHE_KEYWORDS if name in self.keywords)] = cache
        if self.routes:
            inputs["output_router_logits"] = False
        logits: Tensor = module(**inputs, use_cache=cache is not None, return_dict=True).logits
        return logits
