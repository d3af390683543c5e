"""From logits to committed tokens.

A token is the argmax of the processed logits, plus Gumbel noise when sampling. A draft token is accepted
only if it equals that token, so no draft can change the output.
"""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor

from batchspec.engine.noise import derive
from batchspec.engine.sequence import Sequence, Warpers
from batchspec.exact.mode import Invariant
from batchspec.model.graphs import Eager, Step
from specdec_kernels import accept, gumbel_argmax
from specdec_kernels.transfer import upload

_REPLAYABLE = [
    getattr(transformers, f"{name}LogitsWarper") for name in ("Temperature", "TopK", "TopP", "MinP")
]
_NO_TOKEN = "no token can be sampled: its scores are NaN, or every token is banned"


@dataclass(frozen=True)
class Sampler:
    graphs: Eager
    backend: str = "auto"
    exact: bool = False

    def guess(self, rows: list[Sequence], ahead: int, size: int) -> Step:
        """From a draft's `[size, V]` logits, `ahead` places past each row's end, to its `[size]` tokens."""
        choice = self._choice(rows, 1, ahead, size, exact=False)

        def function(plan: Tensor, logits: Tensor) -> tuple[Tensor, ...]:
            return (choice.function(plan, logits[:, None])[0][:, 0].clamp(min=0),)

        return choice._replace(function=function)

    def commit(self, rows: list[Sequence], logits: Tensor, draft: Tensor) -> list[int]:
        """Extend the rows from `[B, K + 1, V]` logits, and return how many draft tokens each accepted."""
        stepwise = [bool(row.processors) or row.trace is not None for row in rows]
        if not any(stepwise):
            return self._commit_at_once(rows, logits, draft)
        accepted: dict[int, int] = {}
        for wanted, commit in ((False, self._commit_at_once), (True, self._commit_stepwise)):
            if part := [i for i, flag in enumerate(stepwise) if flag == wanted]:
                accepted |= zip(part, commit([rows[i] for i in part], logits[part], draft[part]), strict=True)
        return [accepted[i] for i in range(len(rows))]

    def _commit_at_once(self, rows: list[Sequence], logits: Tensor, draft: Tensor) -> list[int]:
        width, scored = logits.shape[1], any(row.logprobs is not None for row in rows)
        plain = not any(row.seed is not None or row.warpers.steps for row in rows)
        size = self.graphs.rows(len(rows)) if _replayable(rows) else len(rows)
        choice = self._choice(rows, width, 0, size, self.exact)

        def function(plan: Tensor, logits: Tensor, draft: Tensor) -> tuple[Tensor, ...]:
            """One int64 row each: the count of accepted drafts, the tokens, their log-probabilities."""
            if plain:
                lengths, last = (part[:, None] for part in accept(logits, draft, self.backend))
                tokens = torch.cat([draft, last], dim=1).scatter_(1, lengths, last)
            else:
                tokens = choice.function(plan, logits)[0]
                lengths = ((tokens[:, :-1] == draft) & (draft >= 0)).cumprod(1).sum(1, keepdim=True)
            logprobs = [self._logprobs(logits, tokens).view(torch.int32).long()] if scored else []
            return (torch.cat([lengths, tokens, *logprobs], dim=1),)

        key = None if choice.key is None else (choice.key, scored)
        result = self.graphs.run(Step("sampler", key, function, choice.plan), logits, draft)[0]
        host, accepted = np.array(result.tolist()), []
        logprobs = host[:, -width:].astype(np.int32).view(np.float32).tolist()
        for row, (length, *ids), values in zip(rows, host.tolist(), logprobs, strict=False):
            count = 0
            while _extend(row, ids[count], values[count]) and count < length:
                count += 1
            accepted.append(min(count + 1, length))
        return accepted

    def _commit_stepwise(self, rows: list[Sequence], logits: Tensor, draft: Tensor) -> list[int]:
        """A position at a time, because a processor may keep state and must never see a rejected token."""
        accepted, going = [0] * len(rows), list(range(len(rows)))
        for position, guesses in enumerate([*draft.T.tolist(), [-1] * len(rows)]):
            batch, raw = [rows[i] for i in going], logits[going, position, None].float()
            choice = self._choice(batch, 1, 0, len(batch), self.exact)
            tokens, scores = Eager(raw.device).run(choice, torch.stack(list(map(_process, batch, raw))))
            ids, logprobs = tokens[:, 0].tolist(), [0.0] * len(batch)
            if any(row.logprobs is not None for row in batch):
                logprobs = self._logprobs(raw, tokens)[:, 0].tolist()
            matched = []
            for n, (i, row) in enumerate(zip(going, batch, strict=True)):
                if row.trace is not None:
                    row.trace.append((raw[n, 0], scores[n, 0]))
                accepted[i] += ids[n] == guesses[i] >= 0
                if _extend(row, ids[n], logprobs[n]) and ids[n] == guesses[i]:
                    matched.append(i)
            if not (going := matched):
                break
        return accepted

    def _choice(self, rows: list[Sequence], width: int, ahead: int, size: int, exact: bool) -> Step:
        """From `[size, width, V]` logits to the chosen tokens, or -1, and the warped scores."""
        groups: dict[Warpers, list[int]] = defaultdict(list)
        keys, greedy = np.zeros((size, width), dtype=np.int64), np.ones(size, dtype=np.int64)
        for i, row in enumerate(rows):
            if row.warpers.steps:
                groups[row.warpers].append(i)
            if row.seed is not None:
                first = len(row.tokens) - row.num_prompt_tokens + ahead
                keys[i], greedy[i] = [derive(row.seed, first + j) for j in range(width)], 0
        replayable = _replayable(rows)
        members = [part + part[:1] * (size - len(part)) * replayable for part in groups.values()]
        samples, backend = not greedy.all(), "auto" if self.backend == "cuda" else self.backend

        def function(plan: Tensor, scores: Tensor) -> tuple[Tensor, ...]:
            keys, greedy, *indices = plan.split([size * width, size, *map(len, members)])
            scores = scores.to(torch.float32, copy=True) if groups else scores
            for warpers, index in zip(groups, indices, strict=True):
                with _arithmetic(exact):
                    flat = _apply(warpers, scores[index].flatten(0, 1))
                scores[index] = flat.view(len(index), width, -1)
            if not samples:
                return scores.argmax(-1), scores
            flags = greedy.bool()[:, None].expand(size, width)
            return gumbel_argmax(scores, keys.view(size, width), flags, backend), scores

        plan = np.concatenate([keys.ravel(), greedy, *members], dtype=np.int64)
        return Step("sampler", (samples, *groups) if replayable else None, function, plan)

    def _logprobs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        with _arithmetic(self.exact):
            logprobs = logits.float().log_softmax(-1)
        return logprobs.gather(2, tokens.clamp(0, logits.shape[2] - 1)[..., None])[..., 0]


def _replayable(rows: list[Sequence]) -> bool:
    """With more than one set of warpers, the shapes would depend on the rows."""
    groups = {row.warpers for row in rows if row.warpers.steps}
    return len(groups) <= 1 and all(type(step) in _REPLAYABLE for group in groups for step in group.steps)


def _extend(row: Sequence, token: int, logprob: float) -> bool:
    if token < 0:
        row.fail(_NO_TOKEN)
        return False
    return row.commit(token, logprob)


def _arithmetic(exact: bool) -> AbstractContextManager[object]:
    return Invariant() if exact else nullcontext()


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
