"""A model's forward on a left-padded rectangle, under its own attention."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, CacheLayerMixin

from batchspec.cache.aligned import Aligned
from batchspec.model.facts import ModelFacts
from batchspec.runtime.capture import FilledConstants


@dataclass
class LeftPaddedForward:
    facts: ModelFacts
    module: nn.Module

    def __call__(self, inputs: Aligned, steady: bool = False) -> tuple[Tensor, ...]:
        cursor, room = inputs.cursor, inputs.ids.shape[1]
        fresh: Any = slice(cursor, None)
        if isinstance(cursor, Tensor):
            fresh = cursor + torch.arange(room, device=cursor.device)
        pairs = zip(inputs.kv[::2], inputs.kv[1::2], strict=True)
        layers = [_Layer(*pair, cursor, fresh, has_drafts=inputs.num_logits > 1) for pair in pairs]
        # Masks are sized by the first layer, so an attending one stands in for each that does not attend.
        named = dict(zip(self.facts.cached_layers, layers, strict=True))
        layers = [named.get(index, layers[0]) for index in range(max(named, default=-1) + 1)]
        with FilledConstants() if isinstance(cursor, Tensor) else nullcontext():
            logits = self.facts.logits(
                self.module,
                input_ids=inputs.ids,
                position_ids=inputs.positions,
                attention_mask=inputs.mask,
                logits_to_keep=inputs.num_logits,
                cache=Cache(layers=layers),
            )[:, -inputs.num_logits :]
        if inputs.order is not None:
            logits = logits[inputs.order.to(logits.device)]
        return (logits.flatten(0, 1),)


class _Layer(CacheLayerMixin):
    """One layer's view of the rectangle for one forward. It never slides: the mask applies any window."""

    is_sliding = False

    def __init__(
        self, keys: Tensor, values: Tensor, cursor: int | Tensor, fresh: Any, has_drafts: bool
    ) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.is_compileable = isinstance(cursor, Tensor)  # so that a mask is built, and is not read
        self._length, self._fresh, self._has_drafts = cursor, fresh, has_drafts

    def lazy_initialization(self, *args: Any) -> None:
        """The buffers already exist."""

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        for buffer, states in ((self.keys, keys), (self.values, values)):
            # A mask does not hide a draft's NaN from the tokens before it. Its own logits stay NaN.
            buffer[:, :, self._fresh] = states.nan_to_num(0, 0, 0) if self._has_drafts else states
        if isinstance(self._length, int):
            self._length = self.keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> int | Tensor:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return -1
