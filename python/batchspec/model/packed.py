"""A model that runs on packed tokens, with the pages that hold its keys and values."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from batchspec.model.facts import Heads, ModelFacts
from specdec_kernels import RaggedBatch, ragged_attention

RAGGED = "batchspec_ragged"


@dataclass
class Step:
    """One packed forward. It reaches the attention function as the keyword `batchspec_step`."""

    layers: list[tuple[Tensor, Tensor, int | None]]  # key pages, value pages and window, in calling order
    batches: dict[torch.device, RaggedBatch]
    backend: str
    drops_softcap: bool
    calls: int = 0

    def check_done(self) -> None:
        if self.calls != len(self.layers):
            raise RuntimeError(f"the model attended {self.calls} times instead of {len(self.layers)}")


class PackedModel:
    """`module` is a copy that calls the attention function named `RAGGED`."""

    def __init__(self, model: ModelFacts, module: nn.Module, backend: str) -> None:
        self.model = model
        self.num_pages = 0
        self.page_bytes = RaggedBatch.PAGE_SIZE * sum(
            layer.keys.token_bytes + layer.values.token_bytes for layer in model.attention
        )
        self._module = module
        self._backend = backend
        self._devices = {layer.keys.device for layer in model.attention}
        self._layers: list[tuple[Tensor, Tensor, int | None]] = []

    def grow(self, num_pages: int) -> None:
        """A layer at a time, so that little more than the new size is ever held."""
        for i, layer in enumerate(self.model.attention):
            keys, values = _pages(layer.keys, num_pages), _pages(layer.values, num_pages)
            if held := self.num_pages:
                keys[:held], values[:held] = (pages[:held] for pages in self._layers[i][:2])
            self._layers[i : i + 1] = [(keys, values, layer.window)]
        self.num_pages = num_pages

    def close(self) -> None:
        self._layers.clear()

    def forward(self, ids: Tensor, positions: Tensor, picks: Tensor, batch: RaggedBatch) -> Tensor:
        """From `[T]` ids and positions to the `[len(picks), V]` logits at the picked tokens."""
        batches = {device: batch.to(device) for device in self._devices}
        return self._logits(self._module, ids, positions, picks, batches)

    def _logits(
        self,
        module: nn.Module,
        ids: Tensor,
        positions: Tensor,
        picks: Tensor,
        batches: dict[torch.device, RaggedBatch],
    ) -> Tensor:
        step = Step(self._layers, batches, self._backend, self.model.drops_softcap)
        logits = self.model.logits(
            module,
            input_ids=ids[None],
            position_ids=positions[None],
            logits_to_keep=picks,
            batchspec_step=step,
        )
        step.check_done()
        return logits[0]


def _pages(heads: Heads, count: int) -> Tensor:
    shape = (count, heads.number, RaggedBatch.PAGE_SIZE, heads.dim)
    return torch.empty(shape, dtype=heads.dtype, device=heads.device)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batchspec_step: Step,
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
