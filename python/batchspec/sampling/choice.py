"""The device's part of sampling: from logits to one token for each position, in bounded memory."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.exact.mode import Invariant
from batchspec.runtime.step import Executor, Step
from batchspec.sampling.noise import derive_many
from batchspec.sampling.sequence import Sequence
from batchspec.sampling.warpers import Warpers, Warping, sampling_backend
from specdec_kernels import gumbel_argmax

AT_ONCE = 2**23  # scores that are worked on together, which is 32 MB a copy
_EACH_BYTE, _ONE_BIT_EACH = 0x0101010101010101, 0x8040201008040201 - 2**64


class Rule(NamedTuple):
    """How one row chooses. The default is greedy."""

    warpers: Warpers = Warpers()
    seed: int | None = None
    position: int = 0  # of its first token among the new ones

    @classmethod
    def of(cls, row: Sequence, ahead: int = 0) -> "Rule":
        return cls(row.warpers, row.seed, len(row.tokens) - row.num_prompt_tokens + ahead)


def rules_of(rows: list[Sequence], ahead: int = 0) -> list[Rule]:
    """Each row's rule; or none if all rows are greedy, which comes to the same."""
    if [row for row in rows if row.seed is not None or row.warpers.steps]:
        return [Rule.of(row, ahead) for row in rows]
    return []


def replayable(rules: list[Rule]) -> bool:
    """Whether no row needs a warper of transformers' own, whose shapes depend on the rows that ask for it."""
    return not any(stage.stock for rule in rules for stage in rule.warpers.steps)


def choice(rules: list[Rule], size: int, width: int, backend: str, exact: bool) -> Step:
    """From `[size * width, V]` logits, and any bits of allowed tokens, to `[size * width]` tokens.

    A token is -1 where all are banned, or a sampled row has a NaN. Rows past the rules are padding.
    """
    return _choice(rules, size, width, backend, exact) if rules else _greedy(size, width, backend, exact)


@functools.lru_cache(maxsize=256)
def _greedy(size: int, width: int, backend: str, exact: bool) -> Step:
    return _choice([], size, width, backend, exact)


def _choice(rules: list[Rule], size: int, width: int, backend: str, exact: bool) -> Step:
    warping, count = Warping([rule.warpers for rule in rules], size, width), size * width
    plan = np.zeros((2 + len(warping.stages), size, width), dtype=np.int64)  # keys, sampled or not, values
    sampled = [rule.seed is not None for rule in rules]
    if samples := any(sampled):
        seeds, positions = [rule.seed or 0 for rule in rules], [rule.position for rule in rules]
        plan[0, : len(rules)], plan[1, : len(rules)].T[:] = derive_many(seeds, positions, width), sampled
    plan[2:] = warping.values.view(np.int32).reshape(-1, size, width)
    backend = sampling_backend(backend)

    def choose(first: int, plan: Tensor, scores: Tensor, *bits: Tensor) -> Tensor:
        if bits or warping.stages:
            dtype = torch.float32 if warping.stages else scores.dtype
            scores = scores.to(dtype, memory_format=torch.contiguous_format, copy=True)
            scores = mask(scores, *bits) if bits else scores
            with arithmetic(exact):
                warping.apply(scores, plan[2:].int().view(torch.float32), backend, first)
        tokens = gumbel_argmax(scores, plan[0], plan[1] == 0, backend) if samples else scores.argmax(-1)
        return checked(scores, tokens)

    def function(plan: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        plan, parts = plan.view(-1, count), chunks(count, inputs[0].shape[1])
        tokens = [choose(part.start, plan[:, part], *(t[part] for t in inputs)) for part in parts]
        return (torch.cat(tokens) if len(tokens) > 1 else tokens[0],)

    replays = not any(stage.stock for stage in warping.stages)
    return Step("sampler", (samples, *warping.stages) if replays else None, function, plan.ravel())


def draw(rules: list[Rule], scores: Tensor, *bits: Tensor, backend: str, exact: bool) -> Tensor:
    """A token, or -1, for each row of `[N, V]` scores."""
    return Executor(scores.device).run(choice(rules, len(scores), 1, backend, exact), scores, *bits)[0]


def chunks(count: int, vocab_size: int) -> list[slice]:
    step = max(1, AT_ONCE // vocab_size)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def mask(scores: Tensor, bits: Tensor) -> Tensor:
    """Bans in place the tokens whose bit is clear."""
    spread = bits.long().mul_(_EACH_BYTE).bitwise_and_(_ONE_BIT_EACH).view(torch.uint8)
    return scores.masked_fill_(spread[..., : scores.shape[-1]] == 0, -torch.inf)


def checked(scores: Tensor, tokens: Tensor) -> Tensor:
    """-1 in place of a token that won only as the first of all that are banned."""
    won = scores.gather(-1, tokens.clamp(0, scores.shape[-1] - 1)[..., None])[..., 0]
    return torch.where(won != -torch.inf, tokens, -1)


def arithmetic(exact: bool) -> AbstractContextManager[object]:
    return Invariant() if exact else nullcontext()
