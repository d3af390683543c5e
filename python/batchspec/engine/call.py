"""One call of a decoder: its settings, its memory budget and its engine."""

import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from batchspec.cache.ragged import RaggedCache
from batchspec.engine.engine import Engine
from batchspec.engine.memory import default_budget
from batchspec.engine.noise import derive
from batchspec.engine.scheduler import EqSpec, ExSpec, Scheduler
from batchspec.engine.sequence import Sequence
from batchspec.messages import Request
from batchspec.options import Options
from batchspec.requests.intake import Intake
from batchspec.requests.settings import check_integer, override, resolve

_SORTED_BATCHES = 32  # how far ahead a lazy source is read in order to sort it


@dataclass
class Call:
    engine: Engine
    intake: Intake
    options: Options
    model_config: Any
    given: dict[str, Any]

    def __post_init__(self) -> None:
        seed = self.given.pop("seed", None)
        seed = seed.tolist() if hasattr(seed, "tolist") else seed
        self.seeds = seed if seed is None or isinstance(seed, list | tuple) else check_integer("seed", seed)
        self._settings = resolve(self.model_config, self.given)
        self._budget = self.options.kv_budget or default_budget(self.engine.cache.model.device)
        # Refuses what only the processors' own constructors check, before any prompt is blamed for it.
        trial = self._settings | {"seed": 0, "max_new_tokens": 1, "stopping_criteria": None}
        self.intake.sequences(0, [0], trial, self.engine.cache.model)

    def prepare(self, index: int, prompt: Any) -> list[Sequence]:
        """The prompt's sequences. A `ValueError` or `TypeError` concerns this prompt alone."""
        request = prompt if isinstance(prompt, Request) else Request(prompt)
        own = dict(request.settings)
        if (seed := own.pop("seed", None)) is None:
            seed = self._seed(index)
        settings = resolve(self.model_config, override(self.given, own)) if own else self._settings
        rows = self.intake.sequences(
            index, request.prompt, settings | {"seed": seed}, self.engine.cache.model
        )
        if (needed := self._bytes_needed(rows[:1])) > self._budget:
            raise ValueError(
                f"its {rows[0].max_length} tokens need {needed:,} bytes of KV cache, "
                f"but kv_budget is {self._budget:,}"
            )
        return rows

    def prepare_each(self, prompts: Iterable[Any]) -> Iterator[Sequence]:
        """Like `prepare`, lazily, and with errors that name the prompt."""
        for index, prompt in enumerate(prompts):
            try:
                rows = self.prepare(index, prompt)
            except (ValueError, TypeError) as error:
                kind = ValueError if isinstance(error, UnicodeError) else type(error)
                raise kind(f"prompt {index}: {error}") from error
            yield from rows

    def run(self, source: Iterable[Sequence | None]) -> Generator[list[Sequence], None, None]:
        """The rows that each round advanced."""
        if self.options.sort_by_length:
            block = len(source) if isinstance(source, list) else _SORTED_BATCHES * self.options.batch_size
            source = _longest_first(iter(source), block)
        stats, rounds = self.engine.meter.stats, self.engine.run(self._scheduler(iter(source)))
        try:
            began = time.perf_counter()
            for rows in rounds:
                stats.seconds += time.perf_counter() - began
                yield rows
                began = time.perf_counter()
        finally:
            rounds.close()

    def _scheduler(self, source: Iterator[Sequence | None]) -> Scheduler:
        size = self.options.batch_size
        if self.options.schedule == "eqspec":
            return EqSpec(source, size, size, self._fits)
        # Rows that wait for others of their length gain nothing in the ragged layout.
        default = size if isinstance(self.engine.cache, RaggedCache) else 2 * size
        return ExSpec(source, size, self.options.window or default, self._fits)

    def _seed(self, index: int) -> int | None:
        if self.seeds is None or isinstance(self.seeds, int):
            return None if self.seeds is None else derive(self.seeds, index)
        if index >= len(self.seeds):
            raise ValueError(f"seed has only {len(self.seeds)} entries")
        seed: int | None = self.seeds[index]
        return seed

    def _fits(self, rows: list[Sequence]) -> bool:
        return self._bytes_needed(rows) <= self._budget

    def _bytes_needed(self, rows: list[Sequence]) -> int:
        return sum(cache.bytes_needed(rows) for cache in self.engine.caches)


def _longest_first(source: Iterator[Sequence | None], size: int) -> Iterator[Sequence | None]:
    """Sorts a block at a time. A block ends early where the source has nothing ready."""
    for first in source:
        if first is None:
            yield None
        else:
            block = filter(None, [first, *takewhile(bool, islice(source, size - 1))])
            yield from sorted(block, key=lambda row: -len(row.tokens))
