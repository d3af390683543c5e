"""The public protocol for drafts, and its adapter to the loop."""

from collections.abc import Sized
from dataclasses import dataclass
from itertools import takewhile
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from batchspec.cache.row import Row
from batchspec.drafters.proposer import DraftCost, Lent, Proposer
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload


@runtime_checkable
class Drafter(Protocol):
    """Guesses how rows go on. A wrong guess costs time and never changes the output.

    A row is hashable and stays the same object until it is released. Read, but do not change, its `tokens`
    (the prompt and the answer so far), `num_prompt_tokens` and `index`. A subclass needs only `propose`.
    """

    def propose(self, rows: list[Row], counts: list[int]) -> Tensor | list[list[int]]:
        """Up to `counts[i]` next tokens of each row: lists, or an int64 tensor in which -1 ends a row."""
        raise NotImplementedError

    def observe(self, row: Row, num_accepted: int) -> None:
        """Learns how many tokens of the row's last draft the target kept. `row.tokens` already holds them."""
        return

    def release(self, row: Row) -> None:
        """Forgets a row that has finished or was abandoned."""
        return


@dataclass
class DrafterSource:
    drafter: Drafter
    cost = DraftCost(per_token=False)

    def open(self, lent: Lent) -> Proposer:
        return DrafterProposer(self.drafter)


class DrafterProposer(Proposer):
    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter
        self._asked: set[Row] = set()

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        self._asked = {row for row, count in zip(rows, counts, strict=True) if count}
        return _checked(self._drafter.propose([*rows], list(counts)), counts)

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        asked, self._asked = self._asked, set()
        for row, count in zip(rows, accepted, strict=True):
            if row in asked:
                self._drafter.observe(row, count)

    def release(self, row: Sequence) -> None:
        self._drafter.release(row)


def _checked(proposal: Tensor | list[list[int]], asked: list[int]) -> Draft:
    if not isinstance(proposal, Sized):
        raise TypeError(f"a draft must be lists of token ids or a tensor, not {type(proposal).__name__}")
    if len(proposal) != len(asked):
        raise ValueError(f"the drafter answered for {len(proposal)} rows, but was given {len(asked)}")
    if isinstance(proposal, Tensor):
        if proposal.dim() != 2 or proposal.dtype != torch.int64:
            raise TypeError(f"a draft must be int64 [B, K], not {proposal.dtype} {list(proposal.shape)}")
        if proposal.device.type != "cpu":  # reading it would wait for the device
            counts = [min(count, proposal.shape[1]) for count in asked]
            unasked = torch.arange(max(counts)) >= torch.tensor(counts)[:, None]
            return Draft(proposal[:, : max(counts)].masked_fill(upload(unasked, proposal.device), -1), counts)
        proposal = proposal.tolist()
    rows = [
        list(takewhile(lambda token: token >= 0, row[:n])) for row, n in zip(proposal, asked, strict=True)
    ]
    return Draft.of(rows)
