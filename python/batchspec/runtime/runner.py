"""From a planned batch to logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.cache.batch import Batch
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
    reads_media: bool = False  # if not, it reads the ids that stand in their place

    def run(self, batch: Batch, draft: Tensor = _NO_DRAFT) -> Output:
        """`[rows, positions, V]` logits, as the batch's `scored`. They are valid until the next forward."""
        logits, *hidden = self.executor.run(self.step(batch), draft.flatten())
        rows, width = batch.scored
        return Output(logits[: rows * width].view(rows, width, logits.shape[1]), *hidden)

    def step(self, batch: Batch) -> Step:
        """The forward as a step whose one input is the flat draft."""
        media = _media_in(batch) if self.reads_media and any(row.media for row in batch.rows) else []

        def function(plan: Tensor, draft: Tensor) -> tuple[Tensor, ...]:
            inputs = batch.unpack(plan, draft)
            if media:
                inputs = inputs._replace(embeddings=(embeddings := self.forward.embed(inputs.ids)))
                for offset, part in media:
                    embeddings.flatten(0, 1)[offset : offset + len(part)] = part
            logits, hidden = self.forward(inputs)
            return (logits,) if hidden is None else (logits, hidden)

        # Under a name of their own, so that a prompt's failed capture leaves the others' graphs alone.
        name = f"{self.name}'s prefill" if batch.shape and not batch.is_decode else self.name
        return Step(name, None if media else batch.shape, function, batch.plan, batch.addresses)


def _media_in(batch: Batch) -> list[tuple[int, Tensor]]:
    """The embeddings that take the place of some of the batch's tokens, each with its offset among those."""
    found = []
    for row, position, length, offset in batch.spans:
        for media in row.media:
            first = media.places.start
            start, stop = max(first, position), min(media.places.stop, position + length)
            if start < stop:
                found.append((offset + start - position, media.embeddings()[start - first : stop - first]))
    return found
