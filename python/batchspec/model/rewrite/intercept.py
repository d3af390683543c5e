"""Steps between a multimodal model's copy and its text model, where images have become embeddings."""

import functools
from collections.abc import Callable

from transformers import PreTrainedModel

from batchspec.model.rewrite.clone import clone

Intercept = Callable[..., object]  # gets the call, and then its arguments


def intercept_text_model(copy: PreTrainedModel, function: Intercept) -> None:
    decoder = copy.get_decoder()
    vars(decoder)["_call_impl"] = functools.partial(function, decoder._call_impl)


def intercepted(model: PreTrainedModel, function: Intercept) -> PreTrainedModel:
    """A copy for one forward. It has its own table of hooks, since an encoder may add some as it runs."""
    intercept_text_model(copy := clone(model), function)
    for module in copy.modules():
        vars(module)["_forward_hooks"] = module._forward_hooks.copy()
    return copy


def call_with(
    once: dict[str, object], call: Callable[..., object], *args: object, **keywords: object
) -> object:
    """An `Intercept` that adds some keywords, and uses them up."""
    keywords |= once
    once.clear()
    return call(*args, **keywords)
