"""Keeps a module copy from reading its attention mask on the host, which no graph can do.

transformers reads a mask to learn whether it could do without it.
"""

import functools
import inspect
from collections.abc import Callable
from types import MethodType

from torch import nn
from transformers import masking_utils

from batchspec.model.facts import CACHE_KEYWORDS
from batchspec.model.rewrite.clone import free_forward, with_globals

_CAUSAL = ("create_causal_mask", "create_sliding_window_causal_mask", "create_chunked_causal_mask")
_RECURRENT = "create_recurrent_attention_mask"  # our kernels know which tokens are filler


def leave_masks_unread(copy: nn.Module) -> None:
    for module in copy.modules():
        forward = inspect.unwrap(type(module).forward)
        names = {*_CAUSAL, _RECURRENT}.intersection(
            getattr(getattr(forward, "__code__", None), "co_names", ())
        )
        stock = {name for name in names if forward.__globals__.get(name) is getattr(masking_utils, name)}
        if stock and (slot := free_forward(module)):
            stand_ins = {name: functools.partial(_mask, getattr(masking_utils, name)) for name in stock}
            vars(module)[slot] = MethodType(with_globals(type(module).forward, stand_ins), module)


def _mask(create: Callable[..., object], *args: object, **kwargs: object) -> object:
    if create.__name__ == _RECURRENT:
        return None
    if any(getattr(kwargs.get(name), "is_compileable", False) for name in CACHE_KEYWORDS):  # it is padded
        kwargs["allow_is_causal_skip"] = False
    return create(*args, **kwargs)
