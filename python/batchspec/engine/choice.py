"""The device's part of sampling: from logits to one token for each position, in bounded memory."""

from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from batchspec.engine import warpers as warping
from batchspec.engine.noise import derive
from batchspec.engine.sequence import Sequence, Warpers
from batchspec.exact.mode import Invariant
from batchspec.model.graphs import Step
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


def replayable(rules: list[Rule]) -> bool:
    """With more than one set of warpers, the shapes would depend on the rows."""
    kinds = {rule.warpers for rule in rules if rule.warpers.steps}
    return len(kinds) <= 1 and all(map(warping.replayable, kinds))


def choice(rules: list[Rule], size: int, width: int, backend: str, exact: bool) -> Step:
    """From `[size * width, V]` logits, and any bits of allowed tokens, to `[size * width]` tokens.

    A token is -1 where all are banned, or a sampled row has a NaN. Rows past the rules are padding.
    """
    members: dict[Warpers, list[int]] = defaultdict(list)
    keys, greedy = np.zeros((size, width), dtype=np.int64), np.ones((size, width), dtype=np.int64)
    for i, rule in enumerate(rules):
        members[rule.warpers if rule.warpers.steps else Warpers()] += range(i * width, (i + 1) * width)
        if rule.seed is not None:
            keys[i], greedy[i] = [derive(rule.seed, rule.position + j) for j in range(width)], 0
    groups, steady = sorted(members, key=lambda group: group.key), replayable(rules)
    # For a graph, each group is filled up with its first place.
    places = [members[g] + members[g][:1] * (size * width - len(members[g])) * steady for g in groups]
    places, samples = places if len(groups) > 1 else [], not greedy.all()

    def choose(warpers: Warpers, scores: Tensor, keys: Tensor, greedy: Tensor, *bits: Tensor) -> Tensor:
        if bits or warpers.steps:
            scores = scores.to(torch.float32 if warpers.steps else scores.dtype, copy=not places)
            scores = mask(scores, *bits) if bits else scores
            with arithmetic(exact):
                scores = warping.warp(warpers, scores)
        if not samples:
            return checked(scores, scores.argmax(-1))
        return checked(scores, gumbel_argmax(scores, keys, greedy, "auto" if backend == "cuda" else backend))

    def function(plan: Tensor, logits: Tensor, *bits: Tensor) -> tuple[Tensor, ...]:
        keys, greedy, *indices = plan.split([size * width, size * width, *map(len, places)])
        inputs, tokens = (logits, keys, greedy.bool(), *bits), torch.zeros_like(keys)
        for n, group in enumerate(groups):
            count = len(indices[n]) if indices else len(keys)
            most = count if warping.in_place(group) and not indices else -(-count // 4)
            for chunk in chunks(count, logits.shape[1], most):
                part = indices[n][chunk] if indices else chunk
                tokens[part] = choose(group, *(tensor[part] for tensor in inputs))
        return (tokens,)

    plan = np.concatenate([keys.ravel(), greedy.ravel(), *places], dtype=np.int64)
    return Step("sampler", (samples, *groups) if steady else None, function, plan)


def chunks(count: int, vocab_size: int, most: int | None = None) -> list[slice]:
    step = max(1, min(AT_ONCE // vocab_size, most or count))
    return [slice(first, first + step) for first in range(0, count, step)]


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
