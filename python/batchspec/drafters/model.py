"""Drafts from a small model that keeps its KV cache across rounds."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchspec import signals
from batchspec.cache.meter import Meter
from batchspec.drafters.proposer import DraftCost, Proposer
from batchspec.model.facts import ModelFacts
from batchspec.runtime.runner import Runner
from batchspec.runtime.source import ModelSource
from batchspec.runtime.step import Step
from batchspec.runtime.workspace import Workspace
from batchspec.sampling.draft import Draft
from batchspec.sampling.sampler import Sampler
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
        if draft.model.layers:
            share /= self.target.dtype.itemsize
        if self.target.device.type != "cpu" and draft.why_not_graphs:
            # Launching its kernels then takes longer than reading its weights.
            share = max(share, len(list(draft.model.module.modules())) / len(list(self.target.modules())))
        return DraftCost(share)

    def open(self, target: ModelFacts, workspace: Workspace, meter: Meter, sampler: Sampler) -> Proposer:
        return ModelProposer(self.source.prepare().open(workspace, meter), sampler, target.vocab_size)


class ModelProposer(Proposer):
    def __init__(self, runner: Runner, sampler: Sampler, target_vocab_size: int) -> None:
        self.caches = (runner.cache,)
        self._cache, self._runner, self._sampler = runner.cache, runner, sampler
        self._vocab_size = target_vocab_size

    def propose(self, rows: list[Sequence], counts: list[int]) -> Draft:
        """Runs a step for each token. They stay on the device, and the host never waits for them."""
        room = self._cache.model.max_length - 1
        able = [i for i, row in enumerate(rows) if counts[i] and len(row.tokens) < room]
        limits = self._cache.limit([rows[i] for i in able], [counts[i] for i in able])
        allowed, width = dict(zip(able, limits, strict=True)), max(limits, default=0)
        tokens = torch.full((len(rows) * width,), -1)
        for ahead in range(width):
            members = [i for i in able if allowed[i] > ahead]
            drafts = [range(i * width, i * width + ahead) for i in members]
            tokens = self._draft_one([rows[i] for i in members], drafts, tokens)
        drafted = tokens[: len(rows) * width].view(len(rows), width)
        return Draft(drafted, [allowed.get(i, 0) for i in range(len(rows))])

    def observe(self, rows: list[Sequence], accepted: list[int]) -> None:
        self._cache.roll_back(rows)

    def backlog(self, row: Sequence) -> int:
        return len(row.tokens) - self._cache.num_cached(row)

    def _draft_one(self, rows: list[Sequence], drafts: list[range], tokens: Tensor) -> Tensor:
        """The flat draft with one more token for each of these rows, whose earlier ones lie at `drafts`."""
        cache, executor, ahead = self._cache, self._runner.executor, len(drafts[0])
        if known := self._sampler.foregone(rows, ahead):
            places, values = upload(torch.tensor([[draft.stop for draft in drafts], known]), tokens.device)
            return tokens.scatter(0, places, values)
        with cache.timing_prefill(rows):
            while cache.is_behind(rows) and (batch := cache.prefill(rows, {})):
                self._runner.run(batch)
                signals.deliver()
        with cache.timing_prefill(rows):
            step = self._runner.step(batch := cache.decode(rows, drafts, every_position=False))
            tail = self._storing(self._sampler.guess(rows, ahead, batch.num_logits), drafts, batch.num_logits)
            if tail.key is None:  # a grammar must hear it now. The forward can still be replayed.
                return executor.run(tail, executor.run(step, tokens)[0], tokens)[0]
            return executor.run(step.then(tail), tokens)[0]

    def _storing(self, guess: Step, drafts: list[range], size: int) -> Step:
        """A step from logits and the flat draft to that draft with one more token in each of these rows."""
        padding = [0] * (size - len(drafts))  # which stores the first row's token again
        sources = [*range(len(drafts)), *padding]
        plan = np.concatenate([sources, [drafts[i].stop for i in sources], guess.plan], dtype=np.int64)

        def function(plan: Tensor, logits: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
            (guessed,) = guess.function(plan[2 * size :].to(logits.device), logits[:, : self._vocab_size])
            return (tokens.scatter(0, plan[size : 2 * size], guessed.to(plan.device)[plan[:size]]),)

        return Step(self._runner.name, guess.key, function, plan)
