"""Drafts from a small model that keeps its KV cache across rounds."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec import signals
from batchspec.cache.batch import Batch
from batchspec.drafters.proposer import DraftCost, Lent, Proposer
from batchspec.drafters.views import ViewProposer
from batchspec.model.vision import image_token
from batchspec.model.weights.copy import bytes_per_weight
from batchspec.runtime.runner import Runner
from batchspec.runtime.source import ModelSource, Prepared
from batchspec.runtime.step import Step
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload


@dataclass
class ModelDraft:
    source: ModelSource
    target: PreTrainedModel

    @property
    def cost(self) -> DraftCost:
        draft = self.source.prepare()
        share = draft.model.module.num_parameters() / self.target.num_parameters()
        share *= bytes_per_weight(draft.model.module, draft.model.layers) / bytes_per_weight(self.target)
        if self.target.device.type != "cpu" and draft.why_not_graphs:
            # Launching its kernels then takes longer than reading its weights.
            share = max(share, len(list(draft.model.module.modules())) / len(list(self.target.modules())))
        return DraftCost(share, packs_prompts=not draft.model.facts.why_not_ragged)

    def open(self, lent: Lent) -> Proposer:
        draft = self.source.prepare()
        return self._with_own_cache(draft, draft.open(lent.workspace, lent.meter), lent)

    def _with_own_cache(self, draft: Prepared, runner: Runner, lent: Lent) -> Proposer:
        proposer = ModelProposer(runner, lent.sampler, lent.target.vocab_size)
        return proposer if image_token(self.target) is None else ViewProposer(proposer, draft.see)


class Guesser(Protocol):
    """Chooses a draft's tokens, as `Sampler` does."""

    def forced_tokens(self, rows: list[Sequence], ahead: int) -> list[int] | None: ...
    def guess(self, rows: list[Sequence], ahead: int, size: int) -> Step: ...


class ModelProposer(Proposer):
    def __init__(self, runner: Runner, sampler: Guesser, target_vocab_size: int) -> None:
        self.caches = (runner.cache,)
        self._cache, self._runner, self._sampler = runner.cache, runner, sampler
        self._vocab_size = target_vocab_size

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        """Runs a step for each token. They stay on the device, and the host never waits for them."""
        cache, end = self._cache, self._cache.model.max_length - 1
        able = [i for i, row in enumerate(rows) if counts[i] and len(row.tokens) < end]
        limits = np.zeros(len(rows), dtype=np.int64)
        limits[able] = cache.limit([rows[i] for i in able], [counts[i] for i in able])
        width, shortest, fed = int(limits.max()), 0, -1  # `fed` is the last step that ran
        tokens = torch.from_numpy(np.full(len(rows) * width, -1))
        for ahead in range(width):
            if ahead >= shortest:  # some rows have had their count
                members = np.flatnonzero(limits > ahead)
                going, starts, shortest = (
                    [rows[i] for i in members.tolist()],
                    members * width,
                    limits[members].min(),
                )
            drafts = np.array([starts, starts + ahead])  # where each row's tokens so far begin and end
            if known := self._sampler.forced_tokens(going, ahead):
                places, values = upload(torch.from_numpy(np.array([drafts[1], known])), tokens.device)
                tokens = tokens.scatter(0, places, values)
                continue
            if ahead and fed == ahead - 1:
                tokens = self._guess(cache.advance(going, drafts), going, drafts, tokens)
            else:
                with cache.meter.prefill(self._prefill(going)):
                    batch = cache.decode(going, list(map(range, *drafts.tolist())), every_position=False)
                    tokens = self._guess(batch, going, drafts, tokens)
            fed = ahead
        return Draft(tokens[: len(rows) * width].view(len(rows), width), limits.tolist())

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        self._cache.roll_back(rows)

    def backlog(self, row: Sequence) -> int:
        return len(row.tokens) - self._cache.num_cached(row)

    def _prefill(self, rows: list[Sequence]) -> bool:
        """Reads the rows' backlogs. Returns whether it left a part of them to the next forward."""
        with self._cache.meter.prefill(behind := self._cache.is_behind(rows)):
            while behind and (batch := self._cache.prefill(rows, {})):
                self._runner.run(batch)
                signals.deliver()
                behind = self._cache.is_behind(rows)
        return behind and self._cache.is_behind(rows)

    def _guess(self, batch: Batch, rows: list[Sequence], drafts: np.ndarray, tokens: Tensor) -> Tensor:
        """Runs a batch, and returns the flat draft with one more token for each of its rows."""
        size, executor, (starts, ends) = batch.num_logits, self._runner.executor, drafts
        guess = self._sampler.guess(rows, int(ends[0] - starts[0]), size)
        sources = np.arange(size)
        sources[len(rows) :] = 0  # padding stores the first row's token again

        def store(plan: Tensor, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
            (guessed,) = guess.function(plan[2 * size :].to(logits.device), logits[:, : self._vocab_size])
            return (tokens.scatter(0, plan[size : 2 * size], guessed.to(plan.device)[plan[:size]]),)

        step = self._runner.step(batch)
        tail = Step(step.name, guess.key, store, np.concatenate([sources, ends[sources], guess.plan]))
        if tail.key is None:  # a grammar must hear it now. The forward can still be replayed.
            return executor.run(tail, executor.run(step, tokens)[0], tokens)[0]
        return executor.run(step.then(tail), tokens)[0]
