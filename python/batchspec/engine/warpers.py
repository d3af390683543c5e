"""transformers' warpers. The common ones work in place here, and top-p after top-k sorts only k scores."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from batchspec.engine.sequence import Warpers

_REPLAYABLE = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)


def warp(warpers: Warpers, scores: Tensor) -> Tensor:
    """What the steps make of fp32 `[N, V]` scores, which this may overwrite."""
    for step, top_p in _paired(warpers):
        if not _is_ours(step):
            scores = step(scores.new_empty((len(scores), 0), dtype=torch.int64), scores)
        elif type(step) is TemperatureLogitsWarper:
            scores.div_(step.temperature)
        elif type(step) is MinPLogitsWarper:
            gap = math.log(step.min_p) if step.min_p else -math.inf
            scores.masked_fill_(scores < scores.amax(-1, keepdim=True) + gap, -math.inf)
        else:
            top = scores.topk(min(step.top_k, scores.shape[1])).values.flip(-1)
            scores.masked_fill_(scores < top[:, :1], -math.inf)
            if top_p is not None:
                _keep_nucleus(scores, top, top_p)
    return scores


def in_place(warpers: Warpers) -> bool:
    """Whether `warp` needs less than two more copies of the scores. A full sort needs six."""
    return all(_is_ours(step) for step, _ in _paired(warpers))


def replayable(warpers: Warpers) -> bool:
    return all(type(step) in _REPLAYABLE for step in warpers.steps)


def _keep_nucleus(scores: Tensor, top: Tensor, top_p: float) -> None:
    """`top` holds the k best scores in rising order. Like a stable sort, this cuts a tie at its low ids."""
    weights = (top - top[:, -1:]).exp()
    # Top-k has kept every token that ties with the k-th, and in bf16 there often are some.
    beyond = _count(scores == top[:, :1])[:, -1:] - (top == top[:, :1]).sum(-1, keepdim=True)
    masses = weights.cumsum(-1) + beyond * weights[:, :1]
    spare = (1 - top_p) * masses[:, -1:]
    first = (masses[:, :-1] <= spare).sum(-1, keepdim=True)  # of those kept
    cut = top.gather(1, first)
    below = torch.where(top < cut, masses, 0).amax(-1, keepdim=True)
    dropped = ((spare - below) / weights.gather(1, first)).nan_to_num(0, 0, 0).int()
    scores.masked_fill_(scores < cut, -math.inf)
    ties = scores == cut
    ranks = _count(ties)
    scores.masked_fill_(ties.logical_and_(ranks <= dropped.minimum(ranks[:, -1:] - 1)), -math.inf)


def _count(flags: Tensor) -> Tensor:
    """A running count. `sum` would first copy the flags to int64."""
    return flags.int().cumsum_(-1)


def _paired(warpers: Warpers) -> list[tuple[Any, float | None]]:
    """The steps, where a top-k takes in the top-p that follows it."""
    pairs: list[tuple[Any, float | None]] = []
    step: Any
    for step in warpers.steps:
        last, taken = pairs[-1] if pairs else (None, None)
        follows = type(last) is TopKLogitsWarper and taken is None and _is_plain(last)
        if follows and type(step) is TopPLogitsWarper and _is_plain(step):
            pairs[-1] = last, step.top_p
        else:
            pairs.append((step, None))
    return pairs


def _is_ours(step: Any) -> bool:
    return type(step) in (TemperatureLogitsWarper, TopKLogitsWarper, MinPLogitsWarper) and _is_plain(step)


def _is_plain(step: Any) -> bool:
    """As `generate` builds it. A caller's may differ."""
    return (
        getattr(step, "filter_value", -math.inf) == -math.inf and getattr(step, "min_tokens_to_keep", 1) == 1
    )
