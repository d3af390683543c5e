"""Drafts from a small model that keeps its KV cache across rounds."""

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.drafters.protocol import Drafter
from batchspec.engine.sampler import Sampler
from batchspec.engine.sequence import Sequence
from specdec_kernels.transfer import upload


class ModelDrafter(Drafter):
    def __init__(self, cache: KVCache, target_vocab_size: int) -> None:
        self.cache = cache
        self._vocab_size = target_vocab_size

    def limit(self, rows: list[Sequence], counts: list[int]) -> list[int]:
        """The counts, cut to what fits in the draft's context."""
        room = (self.cache.model.max_length - len(row.tokens) for row in rows)
        return [max(0, min(pair)) for pair in zip(counts, room, strict=True)]

    def propose(self, rows: list[Sequence], counts: list[int]) -> Tensor:
        """The tokens stay on the device from step to step."""
        draft = torch.full((len(rows), max(counts)), -1, device=self.cache.model.device)
        for step in range(max(counts)):
            members = [i for i, count in enumerate(counts) if count > step]
            index = slice(None) if len(members) == len(rows) else upload(torch.tensor(members), draft.device)
            going = [rows[i] for i in members]
            logits = self.cache.forward(going, draft[index], [step] * len(going), every_position=False)
            draft[index, step] = (
                Sampler().guess(going, logits[:, 0, : self._vocab_size], step).to(draft.device)
            )
        return draft

    def observe(self, row: Sequence, num_accepted: int) -> None:
        self.cache.roll_back(row)

    def release(self, row: Sequence) -> None:
        self.cache.release(row)
