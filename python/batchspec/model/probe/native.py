"""Finds out whether the native forward computes what a model does."""

import torch
from torch import Tensor, nn

from batchspec.cache.batch import Inputs, Packed
from batchspec.errors import UnsupportedModelError
from batchspec.model.changes import Snapshot
from batchspec.model.facts import ModelFacts
from batchspec.model.forward.native import NativeForward
from batchspec.model.forward.packed import PackedForward
from batchspec.model.forward.protocol import Forward
from batchspec.model.model import Model
from batchspec.model.probe.refusal import refusing
from batchspec.model.vision import image_token
from specdec_kernels import RaggedBatch

_SAMPLE_TOKENS = 24


def native_forward(model: Model, snapshot: Snapshot) -> NativeForward:
    """The native forward of a model on quantised layers. Raises `UnsupportedModelError` if it has none.

    It must be about as near to the model's own code as that is to itself, with its inputs rounded otherwise.
    """
    if model.facts.why_not_ragged:
        raise UnsupportedModelError("its layout is aligned")
    if snapshot.has_live_hooks or any("forward" in vars(part) for part in model.module.modules()):
        raise UnsupportedModelError("it has hooks")
    if model.options.exact and image_token(model.module) is not None:
        raise UnsupportedModelError("with exact=True, batches with and without images must round alike")
    native = NativeForward.of(model.facts, model.module, model.layers, model.options.compute_backend)
    with refusing():
        own = PackedForward(model.facts, model.module, model.rewrite())
        expected, found = (_sample_logits(model.facts, forward) for forward in (own, native))
        _jitter(own.module.get_input_embeddings())
        again = _sample_logits(model.facts, own)
    # Medians, because rounding can throw a single token far off.
    allowed, errors = (
        ((one - expected).norm(dim=2) / expected.norm(dim=2)).median(1).values for one in (again, found)
    )
    if not (errors <= 1.5 * allowed + 1e-3).all():
        raise UnsupportedModelError(f"a Llama's logits differ from its own by {errors.max():.1%}")
    return native


def _jitter(embeddings: nn.Module) -> None:
    """Moves a copy's embeddings by about as much as a product rounds its inputs, to 8 bits."""
    embed = embeddings.forward

    def forward(ids: Tensor) -> Tensor:
        values: Tensor = embed(ids)
        return values * (1 + torch.arange(values.shape[-1]).sin() / 128).to(values.dtype)

    vars(embeddings)["forward"] = forward


def _sample_logits(facts: ModelFacts, forward: Forward) -> Tensor:
    """Those of two rows, the second at the end of the context, where some models scale their attention."""
    count = min(_SAMPLE_TOKENS, facts.max_length - 1)
    steps, end = torch.arange(count), min(facts.max_length - 1, 1 << 20)
    ids = (facts.vocab_size // 3 + 7 * torch.arange(2 * count)) % facts.vocab_size
    pages = [heads.block(2, RaggedBatch.PAGE_SIZE).empty().zero_() for heads in facts.ragged_heads]
    layout = Packed(pages, RaggedBatch.plan([0, 0], [count, count], [[0], [1]]), torch.arange(2 * count))
    logits = forward(Inputs(ids[None], torch.cat([steps, end - count + steps])[None], layout)).logits.float()
    return (logits - logits.mean(1, keepdim=True)).unflatten(0, (2, -1))
