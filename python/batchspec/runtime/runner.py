"""From a planned batch to logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.cache.batch import Batch
from batchspec.model.forward.media import has_media, media_of
from batchspec.model.forward.protocol import Forward, Output
from batchspec.runtime.step import Executor, Step

_NO_DRAFT = torch.empty(0, dtype=torch.int64, device="cpu")


@dataclass
class Runner:
    """One model, as one engine has it."""

    name: str
    cache: KVCache
    forward: Forward
    executor: Executor

    def run(self, batch: Batch, draft: Tensor = _NO_DRAFT) -> Output:
        """`[rows, positions, V]` logits, as the batch's `scored`. They are valid until the next forward."""
        logits, *hidden = self.executor.run(self.step(batch), draft.flatten())
        rows, width = batch.scored
        return Output(logits[: rows * width].view(rows, width, logits.shape[1]), *hidden)

    def step(self, batch: Batch) -> Step:
        """The forward as a step whose one input is the flat draft."""
        with_media = None
        if has_media(batch):
            with self.cache.meter.stage("encode", apart=self.name == "target"):
                with_media = media_of(batch)

        def function(plan: Tensor, draft: Tensor) -> tuple[Tensor, ...]:
            inputs = batch.unpack(plan, draft)
            inputs = with_media(inputs, self.forward) if with_media else inputs
            logits, hidden = self.forward(inputs)
            return (logits,) if hidden is None else (logits, hidden)

        # Under a name of their own, so that a prompt's failed capture leaves the others' graphs alone.
        name = f"{self.name}'s prefill" if batch.shape and not batch.is_decode else self.name
        return Step(name, None if with_media else batch.shape, function, batch.plan, batch.addresses)
