"""A model that runs on packed tokens, with the pages that hold its keys and values."""

import torch
from torch import Tensor, nn

from batchspec.model.attention import Step
from batchspec.model.facts import Heads, ModelFacts
from specdec_kernels import RaggedBatch


class PackedModel:
    def __init__(self, model: ModelFacts, module: nn.Module, backend: str) -> None:
        self.model = model
        self.num_pages = 0
        self.page_bytes = RaggedBatch.PAGE_SIZE * sum(
            layer.keys.token_bytes + layer.values.token_bytes for layer in model.attention
        )
        self._module = module
        self._backend = backend
        self._devices = {layer.keys.device for layer in model.attention}
        self._pages = [(_pages(layer.keys, 0), _pages(layer.values, 0)) for layer in model.attention]

    def grow(self, num_pages: int) -> None:
        """A layer at a time, so that little more than the new size is ever held."""
        for i, layer in enumerate(self.model.attention):
            keys, values = _pages(layer.keys, num_pages), _pages(layer.values, num_pages)
            keys[: self.num_pages], values[: self.num_pages] = self._pages[i]
            self._pages[i] = keys, values
        self.num_pages = num_pages

    def close(self) -> None:
        self._pages.clear()

    def forward(self, ids: Tensor, positions: Tensor, picks: Tensor, batch: RaggedBatch) -> Tensor:
        """From `[T]` ids and positions to the `[len(picks), V]` logits at the picked tokens."""
        return self._logits(ids, positions, picks, {device: batch.to(device) for device in self._devices})

    def _logits(
        self, ids: Tensor, positions: Tensor, picks: Tensor, batches: dict[torch.device, RaggedBatch]
    ) -> Tensor:
        step = Step(self.model, self._pages, batches, self._backend)
        logits = self.model.logits(
            self._module,
            input_ids=ids[None],
            position_ids=positions[None],
            logits_to_keep=picks,
            batchspec_step=step,
        )
        if step.calls != len(self._pages):
            raise RuntimeError(
                f"the model attended {step.calls} times where {len(self._pages)} were expected"
            )
        return logits[0]


def _pages(heads: Heads, count: int) -> Tensor:
    shape = (count, heads.count, RaggedBatch.PAGE_SIZE, heads.dim)
    return torch.empty(shape, dtype=heads.dtype, device=heads.device)
