"""Steps between a multimodal model's copy and its text model, where images have become embeddings."""

import functools
from collections.abc import Callable

from transformers import PreTrainedModel

Intercept = Callable[..., object]  # gets the call, and then its arguments


def intercept_text_model(copy: PreTrainedModel, function: Intercept) -> None:
    decoder = copy.get_decoder()
    vars(decoder)["_call_impl"] = functools.partial(function, decoder._call_impl)


def call_with(
    once: dict[str, object], call: Callable[..., object], *args: object, **keywords: object
) -> object:
    """An `Intercept` that adds some keywords, and uses them up."""
    keywords |= once
    once.clear()
    return call(*args, **keywords)
