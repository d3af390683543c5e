"""From logits to committed tokens.

A token is the argmax of the processed logits, plus Gumbel noise when sampling. A draft token is accepted
only if it equals that token, so no draft can change the output.
"""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.engine.noise import derive, gumbel
from batchspec.engine.sequence import Sequence, Warpers
from batchspec.exact.mode import Invariant
from specdec_kernels import accept
from specdec_kernels.transfer import upload


@dataclass(frozen=True)
class Sampler:
    backend: str = "auto"
    exact: bool = False

    def guess(self, rows: list[Sequence], logits: Tensor, ahead: int) -> Tensor:
        """A draft's tokens from its `[B, V]` logits, `ahead` places past each row's end."""
        return self._perturb(rows, self._warp(rows, logits[:, None]), ahead)[:, 0].argmax(-1)

    def commit(self, rows: list[Sequence], logits: Tensor, draft: Tensor) -> list[int]:
        """Extend the rows from `[B, K + 1, V]` logits, and return how many draft tokens each accepted."""
        draft = upload(draft, logits.device)
        if any(row.processors or row.trace is not None for row in rows):
            return self._commit_stepwise(rows, logits, draft)

        lengths, last = accept(self._perturb(rows, self._warp(rows, logits), 0), draft, self.backend)
        tokens = torch.cat([draft, last[:, None]], dim=1).scatter_(1, lengths[:, None], last[:, None])
        accepted = []
        for row, (length,), ids, logprobs in zip(
            rows, *self._download(rows, logits, tokens, lengths), strict=True
        ):
            count = 0
            while row.commit(ids[count], logprobs[count]) and count < length:
                count += 1
            accepted.append(min(count + 1, length))
        return accepted

    def _commit_stepwise(self, rows: list[Sequence], logits: Tensor, draft: Tensor) -> list[int]:
        """A position at a time, because a processor may keep state and must never see a rejected token."""
        accepted, going = [0] * len(rows), list(range(len(rows)))
        for position, guesses in enumerate([*draft.T.tolist(), [-1] * len(rows)]):
            batch, raw = [rows[i] for i in going], logits[going, position, None].float()
            scores = self._warp(batch, torch.stack(list(map(_process, batch, raw))))
            tokens = self._perturb(batch, scores, 0).argmax(-1)
            _, ids, logprobs = self._download(batch, raw, tokens, tokens[:, 0])
            matched = []
            for n, (i, row) in enumerate(zip(going, batch, strict=True)):
                if row.trace is not None:
                    row.trace.append((raw[n, 0], scores[n, 0]))
                accepted[i] += ids[n][0] == guesses[i]
                if row.commit(ids[n][0], logprobs[n][0]) and ids[n][0] == guesses[i]:
                    matched.append(i)
            if not (going := matched):
                break
        return accepted

    def _warp(self, rows: list[Sequence], logits: Tensor) -> Tensor:
        groups: dict[Warpers, list[int]] = defaultdict(list)
        for i, row in enumerate(rows):
            if row.warpers.steps:
                groups[row.warpers].append(i)
        if not groups:
            return logits
        scores = logits.to(torch.float32, copy=True)
        for warpers, members in groups.items():
            index = upload(torch.tensor(members), scores.device)
            with self._arithmetic():
                flat = _apply(warpers, scores[index].flatten(0, 1))
            scores[index] = flat.view(len(members), *scores.shape[1:])
        return scores

    def _perturb(self, rows: list[Sequence], scores: Tensor, ahead: int) -> Tensor:
        members = [i for i, row in enumerate(rows) if row.seed is not None]
        if not members:
            return scores
        _, width, vocab_size = scores.shape
        keys = [
            derive(row.seed, len(row.tokens) - row.num_prompt_tokens + ahead + j)
            for row in rows
            if row.seed is not None
            for j in range(width)
        ]
        with self._arithmetic():
            noise = gumbel(keys, vocab_size, scores.device).view(len(members), width, vocab_size)
        return scores.float().index_add(0, upload(torch.tensor(members), scores.device), noise)

    def _download(
        self, rows: list[Sequence], logits: Tensor, tokens: Tensor, lengths: Tensor
    ) -> tuple[list[list[int]], list[list[int]], list[list[float]]]:
        """Lengths, tokens and their log-probabilities (zeros if unwanted), in one copy to the host."""
        parts = [lengths[:, None], tokens, torch.zeros_like(tokens)]
        if any(row.logprobs is not None for row in rows):
            index = tokens.clamp(0, logits.shape[2] - 1)[..., None]
            with self._arithmetic():
                logprobs = logits.float().log_softmax(-1)
            parts[2] = logprobs.gather(2, index)[..., 0].view(torch.int32).long()
        host = torch.cat(parts, dim=1).cpu().split([1, tokens.shape[1], tokens.shape[1]], dim=1)
        return host[0].tolist(), host[1].tolist(), host[2].int().view(torch.float32).tolist()

    def _arithmetic(self) -> AbstractContextManager[object]:
        return Invariant() if self.exact else nullcontext()


def _apply(warpers: Warpers, scores: Tensor) -> Tensor:
    no_history = scores.new_empty((len(scores), 0), dtype=torch.int64)
    for step in warpers.steps:
        scores = step(no_history, scores)
    return scores


def _process(row: Sequence, scores: Tensor) -> Tensor:
    if row.processors:
        history, scores = upload(torch.tensor([row.tokens]), scores.device), scores.clone()
        for processor in row.processors:
            scores = processor(history, scores)
            if len(scores) != 1:
                raise ValueError(f"{processor!r} was given one row and returned {list(scores.shape)}")
    return scores
