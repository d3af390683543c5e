"""transformers' warpers. The common ones work in place here, on rows that each have their own values."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessor

from specdec_kernels.ops.sampling import drop_tail, keep_top_k
from specdec_kernels.transfer import upload


def _temperature(scores: Tensor, temperatures: Tensor, backend: str) -> None:
    scores.div_(temperatures[:, None])


def _top_k(scores: Tensor, counts: Tensor, backend: str) -> None:
    keep_top_k(scores, counts.long(), backend)


def _min_p(scores: Tensor, gaps: Tensor, backend: str) -> None:
    scores.masked_fill_(scores < (scores.amax(-1) + gaps)[:, None], -math.inf)


def _epsilon(scores: Tensor, floors: Tensor, backend: str) -> None:
    rare = scores.softmax(-1) < floors[:, None]
    scores.masked_fill_(rare.logical_and_(scores < scores.amax(-1, keepdim=True)), -math.inf)


def _eta(scores: Tensor, floors: Tensor, backend: str) -> None:
    terms = scores.softmax(-1)
    floors = floors.minimum(floors.sqrt() * terms.xlogy_(terms).sum(-1).exp())
    del terms
    _epsilon(scores, floors, backend)


def _stock(scores: Tensor, steps: list[LogitsProcessor]) -> None:
    """Applies each row's warper, or None. They are equal. Sorts take many copies, so it goes by quarters."""
    most = -(-len(scores) // 4)
    for (_, lacks), run in itertools.groupby(range(len(steps)), lambda i: (i // most, steps[i] is None)):
        if not lacks:
            rows = list(run)
            part = scores[rows[0] : rows[-1] + 1]
            part.copy_(steps[rows[0]](part.new_empty((len(part), 0), dtype=torch.int64), part))


class _Kind(NamedTuple):
    apply: Callable[[Tensor, Tensor, str], None]  # to scores, each row's fp32 value, and a backend
    value: Callable[[LogitsProcessor], float]  # of a warper
    neutral: float = 0.0


# In the order of `generate`. The kinds without an entry run transformers' own code.
_KINDS = {
    "Temperature": _Kind(_temperature, lambda step: step.temperature, 1.0),
    "TopH": None,
    "TopK": _Kind(_top_k, lambda step: min(step.top_k, 2**31)),
    "TopP": _Kind(drop_tail, lambda step: 1 - step.top_p),
    "MinP": _Kind(_min_p, lambda step: math.log(step.min_p) if step.min_p else -math.inf, -math.inf),
    "Typical": None,
    "Epsilon": _Kind(_epsilon, lambda step: step.epsilon),
    "Eta": _Kind(_eta, lambda step: float(step.epsilon)),
}
WARPERS = tuple(getattr(transformers, f"{name}LogitsWarper") for name in _KINDS)
_OURS: tuple[Any, ...] = tuple(_KINDS.values())


class Stage(NamedTuple):
    """A warper's place in an order that suits all rows."""

    lap: int  # a caller's own warpers may come in any order, and twice
    kind: int  # in WARPERS
    stock: str = ""  # the settings of one that runs transformers' own code


@dataclass(frozen=True, eq=False)
class Warpers:
    """A row's processors that read no history."""

    steps: dict[Stage, LogitsProcessor] = field(default_factory=dict)

    @classmethod
    def of(cls, steps: Iterable[LogitsProcessor]) -> "Warpers":
        staged, stage = {}, Stage(0, -1)
        for step in steps:
            kind = WARPERS.index(type(step))
            # A tensor's repr has four digits, which would make one stage of different warpers.
            settings = {name: x.tolist() if isinstance(x, Tensor) else x for name, x in vars(step).items()}
            usual = settings.get("filter_value", -math.inf), settings.get("min_tokens_to_keep", 1)
            ours = _OURS[kind] and usual == (-math.inf, 1)
            stage = Stage(stage.lap + (kind <= stage.kind), kind, "" if ours else repr(settings))
            staged[stage] = step
        return cls(staged)


_TEMPERATURE = Stage(0, 0)


class Warping:
    """What a batch goes through: the stages of all its rows, where a row that lacks one has a neutral value.

    Each row has `width` positions in the scores.
    """

    def __init__(self, rows: list[Warpers], size: int, width: int = 1) -> None:
        self._rows, self._width = rows, width
        used = {stage for row in rows for stage in row.steps}
        self.stages = sorted(used | {_TEMPERATURE}) if used else []  # `generate` omits a temperature of 1
        values = np.zeros((len(self.stages), size, width), dtype=np.float32)
        for table, stage in zip(values, self.stages, strict=True):
            if not stage.stock:
                _, value, neutral = _OURS[stage.kind]
                own = [neutral if (step := row.steps.get(stage)) is None else value(step) for row in rows]
                table.T[:] = own + [neutral] * (size - len(rows))
        self.values = values.reshape(len(values), size * width)

    def apply(self, scores: Tensor, values: Tensor, backend: str, first: int = 0) -> None:
        """Warps in place contiguous fp32 scores from the position `first` on, with their part of `values`."""
        for stage, own in zip(self.stages, values, strict=True):
            if stage.stock:
                steps = [row.steps.get(stage) for row in self._rows for _ in range(self._width)]
                _stock(scores, steps[first : first + len(scores)])
            else:
                _OURS[stage.kind].apply(scores, own, backend)


def warp(warpers: Warpers, scores: Tensor, backend: str = "auto") -> Tensor:
    """Applies one row's warpers in place to contiguous fp32 `[N, V]` scores."""
    warping = Warping([warpers], 1, len(scores))
    warping.apply(scores, upload(torch.from_numpy(warping.values), scores.device), sampling_backend(backend))
    return scores


def sampling_backend(backend: str) -> str:
    return "auto" if backend == "cuda" else backend  # which has no kernels for sampling
