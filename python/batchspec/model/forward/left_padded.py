"""A model's forward on a left-padded rectangle, under its own attention."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, CacheLayerMixin

from batchspec import hf_private
from batchspec.cache.batch import Inputs, LeftPadded
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.folded import FOLDED
from batchspec.model.forward.module import ModuleForward
from batchspec.model.forward.protocol import Output
from batchspec.model.modes import without_cudnn_attention
from batchspec.model.rewrite.passes import Rewrite


class LeftPaddedForward(ModuleForward):
    def __init__(self, facts: ModelFacts, model: PreTrainedModel, how: Rewrite) -> None:
        folds = facts.drops_softcap and hf_private.takes_attention_functions(model)
        super().__init__(facts, model, replace(how, attention=FOLDED if folds else None, left_padded=True))

    def __call__(self, inputs: Inputs) -> Output:
        assert isinstance(inputs.layout, LeftPadded)
        kv, mask, cursor, num_logits, num_drafts, order = inputs.layout
        fresh: slice | Tensor = slice(cursor, None)
        if isinstance(cursor, Tensor):
            fresh = cursor + torch.arange(inputs.ids.shape[1], device=cursor.device)
        layers = [_Layer(*pair, cursor, fresh, num_drafts) for pair in zip(kv[::2], kv[1::2], strict=True)]
        # Masks are sized by the first layer, so an attending one stands in for each that does not attend.
        named = dict(zip(self._facts.cached_layers, layers, strict=True))
        cache = Cache(layers=[named.get(index, layers[0]) for index in range(max(named, default=-1) + 1)])
        keywords = {"attention_mask": mask, "logits_to_keep": num_logits}
        if inputs.bidirectional:  # the model's own mask then takes the new columns for one image
            keywords["token_type_ids"] = types = torch.zeros_like(mask)
            types[:, fresh] = 1
        with without_cudnn_attention, _FilledConstants() if isinstance(cursor, Tensor) else nullcontext():
            logits, hidden = self._run(inputs, cache, **keywords)
        logits = logits[:, -num_logits:]
        return Output((logits if order is None else logits[order.to(logits.device)]).flatten(0, 1), hidden)


class _Layer(CacheLayerMixin):
    """One layer's view of the rectangle for one forward. It never slides: the mask applies any window."""

    is_sliding = False

    def __init__(
        self, keys: Tensor, values: Tensor, cursor: int | Tensor, fresh: slice | Tensor, num_drafts: int
    ) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self.is_compileable = isinstance(cursor, Tensor)  # so that a mask is built, and is not read
        self._length, self._fresh, self._num_drafts = cursor, fresh, num_drafts

    def lazy_initialization(self, *args: object) -> None:
        """The buffers already exist."""

    def update(self, keys: Tensor, values: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor]:
        for buffer, states in ((self.keys, keys), (self.values, values)):
            if self._num_drafts:  # a mask does not hide their NaN from earlier tokens. Their logits keep it.
                states = states if all(states.stride()) else states.clone()
                states[:, :, -self._num_drafts :].nan_to_num_(0, 0, 0)
            buffer[:, :, self._fresh] = states
        if isinstance(self._length, int):
            self._length = self.keys.shape[2]
        return self.keys, self.values

    def get_seq_length(self) -> int | Tensor:
        return self._length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_max_length(self) -> int:
        return -1


class _FilledConstants(TorchFunctionMode):
    """Makes `torch.tensor(0.0, device=...)` by a fill, since no graph can hold a copy from the host."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if is_constant(func, args, kwargs):
            func, args = torch.full, ((), *args)
        return func(*args, **kwargs)


def is_constant(func: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call makes a tensor of one number on a named device."""
    return func is torch.tensor and "device" in kwargs and bool(args) and type(args[0]) in (bool, int, float)
