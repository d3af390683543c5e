"""The tokens that a round verifies."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Draft(NamedTuple):
    tokens: Tensor  # int64 [B, max(counts)], with -1 past each row's count; on any device
    counts: list[int]

    @classmethod
    def empty(cls, rows: int) -> "Draft":
        return cls(torch.empty((rows, 0), dtype=torch.int64), [0] * rows)

    @classmethod
    def of(cls, drafts: Sequence[Sequence[int]]) -> "Draft":
        counts = list(map(len, drafts))
        width = max(counts)
        padded = [[*tokens, *[-1] * (width - len(tokens))] for tokens in drafts]
        return cls(torch.from_numpy(np.array(padded, dtype=np.int64)), counts)

    @property
    def places(self) -> list[range]:
        """Where each row's tokens lie in the flattened tensor."""
        width = max(self.counts)
        return [range(i * width, i * width + count) for i, count in enumerate(self.counts)]

    def lists(self) -> list[list[int]]:
        """Each row's tokens. Those of a model make this wait for the device."""
        return [tokens[:count] for tokens, count in zip(self.tokens.tolist(), self.counts, strict=True)]
