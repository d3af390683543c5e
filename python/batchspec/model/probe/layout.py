"""The last check of a model under a cache layout, before it is trusted with a prompt."""

import functools
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.probe.survey import check_logits
from batchspec.model.rewrite.clone import clone
from batchspec.runtime.capture import Screen
from batchspec.runtime.runner import Runner


@dataclass(eq=False)
class _Row:
    tokens: list[int]
    max_length: int
    index: int = 0
    num_prompt_tokens: int = 16  # all of it, as for the plain forward
    shares_prefix: bool = False


@dataclass
class LayoutCheck:
    """Two uneven rows, a rejected draft and a second round, against a plain forward of one row alone."""

    facts: ModelFacts
    module: Any
    tolerance: float = 0  # for logits that are noisier than their dtype

    @functools.cached_property
    def _tokens(self) -> list[int]:
        count = min(12, self.facts.max_length - 1)
        return [(self.facts.vocab_size // 3 + 7 * i) % self.facts.vocab_size for i in range(count)]

    @functools.cached_property
    def _expected(self) -> Tensor:
        ids = torch.tensor([self._tokens[:-4]], device=self.facts.device)
        return self.facts.logits(clone(self.module), input_ids=ids, attention_mask=torch.ones_like(ids))[0]

    def run(self, cache: KVCache, runner: Runner, for_graphs: bool = False) -> None:
        """Raises `UnsupportedModelError` with the reason, if the model fails."""
        tokens, limit = self._tokens, min(self.facts.max_length, 16)
        rows = other, row = _Row(tokens[::-1][:-3], limit), _Row(tokens[:-9] or tokens[:1], limit)
        cache.reserve(rows)
        with refusing(only_its_own=True):
            for batch in cache.plan(rows, [range(1), range(2)]):
                runner.forward(batch, torch.tensor([0, 0]))
            other.tokens += [0, 0]
            row.tokens.append(tokens[len(row.tokens)])
            cache.roll_back(rows)
            first, draft = len(row.tokens) - 1, torch.tensor(tokens[len(row.tokens) : -4], dtype=torch.int64)
            for batch in cache.plan(rows, [range(0), range(len(draft))]):
                output = runner.forward(batch, draft)
            found = output.logits.get()
            check_logits(
                "in a batch", found[1], self._expected[first:], self.facts, self.module, self.tolerance
            )
            if for_graphs:
                inputs = [part.to(self.facts.device) for part in (torch.from_numpy(batch.plan), draft)]
                if fault := Screen(self.facts.device).watch(lambda: runner.step(batch).function(*inputs)):
                    raise UnsupportedModelError(fault)


@contextmanager
def refusing(only_its_own: bool = False) -> Iterator[None]:
    """A model that cannot take our inputs fails in ways of its own. A fault of the machine is no refusal.

    With `only_its_own`, neither is a fault in our code, unless it is a kernel's refusal of its arguments.
    """
    try:
        yield
    except (UnsupportedModelError, torch.OutOfMemoryError, torch.AcceleratorError, MemoryError):
        raise
    except Exception as error:
        homes = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        in_kernel = any(home.startswith("specdec_kernels.") for home in homes)
        refused = homes[-1].startswith("specdec_kernels.ops.") and isinstance(error, TypeError | ValueError)
        if only_its_own and not refused and (in_kernel or homes[-1].startswith("batchspec.cache.")):
            raise
        raise UnsupportedModelError(f"it raises {error!r}") from error
