"""The last check of a model under a cache layout, before it is trusted with a prompt."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from batchspec.cache.batch import Inputs
from batchspec.cache.memory import Memory
from batchspec.cache.meter import Meter
from batchspec.cache.row import Media
from batchspec.errors import UnsupportedModelError
from batchspec.model.forward.protocol import Forward
from batchspec.model.model import Model
from batchspec.model.probe.refusal import check_logits, refusing
from batchspec.model.probe.screen import Screen
from batchspec.model.rewrite.clone import clone
from batchspec.stats import Stats

_QUANTIZED = 0.15  # how far logits may be off, where a last bit can tip an input over to the next code
# Most vocabularies have their commonest words here. On rare ones, rounding alone can move logits by half.
_COMMON_TOKENS = 1100


@dataclass(eq=False)
class Sample:
    """A row of a probe."""

    tokens: list[int]
    max_length: int
    index: int = 0
    num_prompt_tokens: int = 16  # all of it, as for the plain forward
    shares_prefix: bool = False
    media: Media | None = None


def check_batch(
    model: Model,
    forward: Forward | None = None,
    bucket: Callable[[int], int] | None = None,
    for_graphs: bool = False,
) -> None:
    """Runs two uneven rows, a rejected draft and a second round, against a plain forward of one row alone.

    Raises `UnsupportedModelError` with the reason, if the model fails.
    """
    facts, device, run = model.facts, model.facts.device, forward or model.forward(for_graphs)
    count, limit = min(12, facts.max_length - 1), min(facts.max_length, 16)
    start = min(facts.vocab_size // 3, _COMMON_TOKENS)
    tokens = [(start + 7 * i) % facts.vocab_size for i in range(count)]
    rows = other, row = Sample(tokens[::-1][:-3], limit), Sample(tokens[:-9] or tokens[:1], limit)
    cache = model.cache(Memory(), Meter(device, Stats()), bucket)
    cache.reserve(rows)

    def feed(places: list[range], draft: list[int]) -> tuple[Tensor, Callable[[], Inputs]]:
        """The second row's logits, and what unpacks the last batch again."""
        flat = torch.tensor(draft, dtype=torch.int64, device=device)
        while cache.is_behind(rows) and (batch := cache.prefill(rows, {})):
            run(batch.unpack(torch.from_numpy(batch.plan).to(device), flat))
        last = cache.decode(rows, places)
        plan, width = torch.from_numpy(last.plan).to(device), last.scored[1]
        return run(last.unpack(plan, flat)).logits[width : 2 * width], lambda: last.unpack(plan, flat)

    with refusing(only_its_own=True):
        feed([range(1), range(2)], [0, 0])
        other.tokens += [0, 0]
        row.tokens.append(tokens[len(row.tokens)])
        cache.roll_back(rows)
        first, draft = len(row.tokens) - 1, tokens[len(row.tokens) : -4]
        found, inputs = feed([range(0), range(len(draft))], draft)

        ids = torch.tensor([tokens[:-4]], device=device)
        expected = facts.logits(clone(model.module), input_ids=ids, attention_mask=torch.ones_like(ids))[0]
        check_logits(
            "in a batch", found, expected[first:], facts, model.module, _QUANTIZED * bool(model.layers)
        )
        if for_graphs and (fault := Screen(device).watch(lambda: run(inputs()))):
            raise UnsupportedModelError(fault)
