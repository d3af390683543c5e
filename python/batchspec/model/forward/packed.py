"""A model's forward on packed tokens, whose keys and values live in pages."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from batchspec.cache.packing import Packed
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from specdec_kernels import RaggedBatch, ragged_attention

RAGGED = "batchspec_ragged"


@dataclass
class Attending:
    """The state of one packed forward. It reaches the attention function as the keyword `batchspec_step`."""

    layers: list[tuple[Tensor, Tensor, int | None]]  # key pages, value pages and window, in calling order
    batches: dict[torch.device, RaggedBatch]
    backend: str
    drops_softcap: bool
    calls: int = 0

    def check_done(self) -> None:
        if self.calls != len(self.layers):
            raise UnsupportedModelError(f"it attended {self.calls} times instead of {len(self.layers)}")


@dataclass
class PackedForward:
    facts: ModelFacts
    module: nn.Module  # a copy that calls the attention function named `RAGGED`
    backend: str
    steady_module: nn.Module | None = None  # another, for steady batches

    def __call__(self, inputs: Packed, steady: bool = False) -> tuple[Tensor, ...]:
        windows = (layer.window for layer in self.facts.attention)
        layers = list(zip(inputs.pages[::2], inputs.pages[1::2], windows, strict=True))
        batches = {device: inputs.batch.to(device) for device in {pages.device for pages in inputs.pages}}
        state = Attending(layers, batches, self.backend, self.facts.drops_softcap)
        logits = self.facts.logits(
            self.steady_module if steady and self.steady_module is not None else self.module,
            input_ids=inputs.ids[None],
            position_ids=inputs.positions[None],
            logits_to_keep=inputs.picks,
            batchspec_step=state,
        )
        state.check_done()
        return (logits[0],)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batchspec_step: Attending,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    step = batchspec_step
    key_pages, value_pages, window = step.layers[step.calls]
    step.calls += 1
    out = ragged_attention(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        key_pages,
        value_pages,
        step.batches[query.device],
        step.backend,
        scale=scaling,
        window=window,
        softcap=None if step.drops_softcap else softcap,
        sinks=s_aux,
    )
    return out[None], None


AttentionInterface.register(RAGGED, _attend)  # with no mask function, so that no mask is built
