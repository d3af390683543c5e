"""From logits to committed tokens.

A token is the argmax of the processed logits, plus Gumbel noise when sampling. A draft token is accepted
only if it equals that token, so no draft can change the output.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from batchspec.runtime.step import Executor, Step
from batchspec.sampling import logprobs
from batchspec.sampling.choice import Rule, checked, choice, chunks, draw, mask, replayable, rules_of
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from batchspec.sampling.warpers import warp
from specdec_kernels import accept
from specdec_kernels.transfer import upload

NO_TOKEN = "no token can be chosen: the scores are NaN, or every token is banned"


@dataclass(frozen=True)
class Sampler:
    executor: Executor
    backend: str = "auto"
    exact: bool = False

    def guess(self, rows: list[Sequence], ahead: int, size: int, width: int = 1) -> Step:
        """From a draft's `[size * width, V]` logits, `ahead` places past each row's end, to its tokens.

        A grammar must hear each guess before the next, so with one the step waits for the device.
        """
        if any(row.constraint for row in rows):
            return Step(
                "sampler",
                None,
                lambda _, logits: (self._guess_in_grammar(rows, ahead, logits.view(size, width, -1)),),
                np.zeros(0, dtype=np.int64),
            )
        step = choice(rules_of(rows, ahead), size, width, self.backend, exact=False)
        return step._replace(function=lambda plan, logits: (step.function(plan, logits)[0].clamp_(min=0),))

    def forced_tokens(self, rows: list[Sequence], ahead: int) -> list[int] | None:
        """What `guess` would give, if the grammars leave no row a choice. It then takes that call's place."""
        tokens = []
        for row in rows:
            if not row.constraint or (token := row.constraint.only(row.tokens, ahead)) is None:
                return None
            tokens.append(token)
        _note_guesses(rows, ahead, tokens)
        return tokens

    def commit(self, rows: list[Sequence], logits: Tensor, draft: Draft) -> list[int]:
        """Extends the rows from `[B, K + 1, V]` logits, and returns how many draft tokens each accepted."""
        stepwise = {i: row for i, row in enumerate(rows) if row.processors or row.trace is not None}
        others = {i: row for i, row in enumerate(rows) if i not in stepwise}
        accepted = self._commit_at_once(others, rules_of(rows), logits, draft) if others else {}
        accepted |= self._commit_stepwise(stepwise, logits, draft) if stepwise else {}
        return list(map(accepted.__getitem__, range(len(rows))))

    def _commit_at_once(
        self, rows: dict[int, Sequence], rules: list[Rule], logits: Tensor, draft: Draft
    ) -> dict[int, int]:
        """Commits with one step and one download. Under a grammar the draft is already on the host."""
        count, width = len(draft.counts), max(draft.counts) + 1
        rules = [rule if i in rows else Rule() for i, rule in enumerate(rules)]
        size = self.executor.rows(count) if replayable(rules) else count
        step, top = choice(rules, size, width, self.backend, self.exact), _most_logprobs(rows)
        bits = []
        if any(row.constraint for row in rows.values()):
            vocab_size = logits.shape[2]
            allowed = np.full((count, width, -(-vocab_size // 8)), 0xFF, dtype=np.uint8)
            for i, guesses in enumerate(draft.lists()):
                if i in rows and (constraint := rows[i].constraint):
                    for j in range(len(guesses) + 1):
                        allowed[i, j] = constraint.allowed(rows[i].tokens, guesses[:j])
            bits = [torch.from_numpy(allowed)]
        plain = not bits and not any(rule.seed is not None or rule.warpers.steps for rule in rules)

        def function(plan: Tensor, logits: Tensor, draft: Tensor, *bits: Tensor) -> tuple[Tensor, ...]:
            """One int64 row each: the count of accepted drafts, the tokens, their log-probabilities."""
            if plain:
                lengths, last = (part[:, None] for part in accept(logits, draft, self.backend))
                tokens = checked(logits, torch.cat([draft, last], dim=1).scatter_(1, lengths, last))
            else:
                tokens = step.function(plan, *(t.flatten(0, 1) for t in (logits, *bits)))[0].view(size, width)
                lengths = ((tokens[:, :-1] == draft) & (draft >= 0)).cumprod(1).sum(1, keepdim=True)
            parts = [lengths, tokens]
            if top is not None:
                parts += [
                    logprobs.encode(logits.flatten(0, 1), tokens.flatten(), top, self.exact).view(size, -1)
                ]
            return (torch.cat(parts, dim=1),)

        key = None if step.key is None else (step.key, top)
        result = self.executor.run(Step("sampler", key, function, step.plan), logits, draft.tokens, *bits)[0]
        host, accepted = result.tolist(), {}
        for i, row in rows.items():
            length, ids, before, j = host[i][0], host[i][1:], len(row.tokens), 0
            scored = [None] * width if top is None else np.array(ids[width:]).reshape(width, -1)
            while _append(row, ids[j], scored[j]) and row.settle() and j < length:
                j += 1
            accepted[i] = min(len(row.tokens) - before, length)
        return accepted

    def _commit_stepwise(self, rows: dict[int, Sequence], logits: Tensor, draft: Draft) -> dict[int, int]:
        """Commits a position at a time, since a processor may keep state and must see no rejected token."""
        accepted, going, top = dict.fromkeys(rows, 0), list(rows), _most_logprobs(rows)
        for j, guesses in enumerate([*draft.tokens.T.tolist(), [-1] * len(logits)]):
            for chunk in chunks(len(going), logits.shape[2]):
                self._append_each([(rows[i], logits[i, j]) for i in going[chunk]], top)
            matched = [i for i in going if not rows[i].error and rows[i].tokens[-1] == guesses[i]]
            for i in matched:
                accepted[i] += 1
            if not (going := [i for i in going if rows[i].settle() and i in matched]):
                break
        return accepted

    def _append_each(self, pairs: list[tuple[Sequence, Tensor]], top: int | None) -> None:
        """Gives each row a token from its logits, even if a later row's processor raises.

        Otherwise its own processors would see the same history again in the next step.
        """
        processed: list[Tensor] = []
        try:
            for row, logits in pairs:
                processed.append(_process(row, logits))
        finally:
            if pairs := pairs[: len(processed)]:
                found = self._choose_each(pairs, processed, top).tolist()
                for (row, _), (token, *scored) in zip(pairs, found, strict=True):
                    _append(row, token, np.array(scored))

    def _choose_each(
        self, pairs: list[tuple[Sequence, Tensor]], processed: list[Tensor], top: int | None
    ) -> Tensor:
        """Each row's token and its encoded log-probabilities. It empties `processed`, to spare the memory."""
        scores = torch.cat(processed)
        processed.clear()
        for n, (row, logits) in enumerate(pairs):
            if row.trace is not None:
                warped = warp(row.warpers, scores[n, None].clone(), self.backend)[0]
                row.trace.append((logits.to(torch.float32, copy=True), warped))
        tokens = draw([Rule.of(row) for row, _ in pairs], scores, backend=self.backend, exact=self.exact)
        if top is None:
            return tokens[:, None]
        del scores
        raw = torch.stack([logits for _, logits in pairs])
        return torch.cat([tokens[:, None], logprobs.encode(raw, tokens, top, self.exact)], dim=1)

    def _guess_in_grammar(self, rows: list[Sequence], ahead: int, logits: Tensor) -> Tensor:
        size, width, vocab_size = logits.shape
        columns = []
        for j in range(width):
            bits = np.full((size, -(-vocab_size // 8)), 0xFF, dtype=np.uint8)
            for i, row in enumerate(rows):
                if row.constraint:
                    allowed = row.constraint.allowed(row.tokens, row.constraint.guesses[: ahead + j])
                    bits[i] = allowed[: bits.shape[1]]  # a draft's vocabulary may be the smaller
            rules = [Rule.of(row, ahead + j) for row in rows]
            tokens = draw(rules, logits[:, j], torch.from_numpy(bits), backend=self.backend, exact=False)
            columns.append(tokens.clamp_(min=0))
            _note_guesses(rows, ahead + j, columns[-1].tolist())
        return torch.stack(columns, dim=1).flatten()


def _note_guesses(rows: list[Sequence], ahead: int, tokens: list[int]) -> None:
    for row, token in zip(rows, tokens, strict=False):
        if row.constraint:
            row.constraint.guesses[ahead:] = [token]


def _most_logprobs(rows: dict[int, Sequence]) -> int | None:
    """The largest `top_logprobs`, or None if no row wants any log-probability."""
    return max((row.num_top_logprobs for row in rows.values() if row.logprobs is not None), default=None)


def _append(row: Sequence, token: int, scored: np.ndarray | None) -> bool:
    """Gives the row its token, or fails it if that is -1. Returns whether it got one."""
    if token < 0:
        row.fail((row.constraint and row.constraint.failure(row.tokens)) or NO_TOKEN)
        return False
    if scored is not None:
        logprobs.record(row, scored)
    row.append(token)
    return True


def _process(row: Sequence, logits: Tensor) -> Tensor:
    """Runs the row's processors. A grammar masks before, as they may warp, and after, as they may unmask."""
    bits, scores = None, logits[None].to(torch.float32, copy=True)
    if row.constraint:
        bits = upload(torch.from_numpy(row.constraint.allowed(row.tokens, [])), scores.device)
        scores = mask(scores, bits)
    history = upload(torch.tensor([row.tokens]), scores.device)
    for processor in row.processors:
        scores = processor(history, scores)
        if len(scores) != 1:
            raise ValueError(f"{processor!r} was given one row and returned {list(scores.shape)}")
    scores = scores.to(logits.device, torch.float32, copy=True)  # a processor may keep what it returns
    return scores if bits is None else mask(scores, bits)
