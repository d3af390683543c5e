"""Is it faster, and is it the same? A decoder measured beside the target's own `generate`."""

import json
import statistics
import time
from collections.abc import Iterable
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

from batchspec.decoder import Decoder, assembly_of, many
from batchspec.messages import Request, as_request
from batchspec.tools.baseline import (
    Mismatch,
    Tokens,
    find_mismatches,
    match,
    plain_generate,
    with_text,
)


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. Speeds are medians over whole calls, prefill included.

    A figure that was not measured is None: agreement when sampling, and acceptance when nothing was drafted.
    """

    batch_size: int
    max_new_tokens: int
    repeats: int
    plain_tokens_per_second: float
    tokens_per_second: float
    exact_match: float | None
    partial_match: float | None
    mismatches: list[Mismatch] | None
    stats: dict[str, Any]
    texts: list[str | None]
    temperature: float = 0.0

    @property
    def speedup(self) -> float:
        return self.tokens_per_second / self.plain_tokens_per_second

    @property
    def heading(self) -> str:
        how = f"temperature {self.temperature:g}" if self.temperature else "greedy"
        sizes = f"batch size {self.batch_size}, up to {self.max_new_tokens} new tokens"
        return f"{len(self.texts)} prompts, {sizes}, {how}"

    def report(self) -> str:
        stats = self.stats
        acceptance = "no tokens were drafted"
        if stats["num_draft_tokens"]:
            acceptance = (
                f"{stats['draft_acceptance_rate']:.1%} of {stats['num_draft_tokens']} draft tokens, "
                f"{stats['mean_acceptance_length']:.2f} tokens a draft"
            )
        lines = [
            self.heading,
            f"generate       {self.plain_tokens_per_second:.1f} tok/s",
            f"batchspec      {self.tokens_per_second:.1f} tok/s ({self.speedup:.2f}x)",
            f"acceptance     {acceptance}",
        ]
        return "\n".join(lines + agreement({"": self}))

    def to_dict(self) -> dict[str, Any]:
        return {"speedup": self.speedup, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)


def compare(
    decoder: Decoder,
    prompts: Iterable[object],
    max_new_tokens: int,
    repeats: int = 1,
    *,
    temperature: float = 0.0,
) -> Comparison:
    """Decode `prompts` with `decoder` and with its target's `generate`, at the same batch size."""
    return Comparer(max_new_tokens, repeats, temperature).measure(decoder, prompts)


@dataclass
class Comparer:
    """Measures decoders of one target on the same prompts. `generate` runs only beside the first."""

    max_new_tokens: int
    repeats: int = 1
    temperature: float = 0.0
    _expected: list[Tokens] = field(default_factory=list)
    _plain_speeds: list[float] = field(default_factory=list)

    def measure(self, decoder: Decoder, prompts: Iterable[object]) -> Comparison:
        """Times the decoder, and compares its output with that of `generate`."""
        if self.repeats < 1:
            raise ValueError(f"repeats must be at least 1, got {self.repeats}")
        target, batch_size, length = decoder.target, decoder.batch_size, self.max_new_tokens
        sampling: dict[str, Any] = {"do_sample": False}
        if self.temperature:
            sampling = {"do_sample": True, "temperature": self.temperature}
        ids, is_first = _token_ids(decoder, prompts, length), not self._expected

        # The decoder's warm-up is a whole batch, which meets the shapes that it may compile; `generate` only
        # needs its weights and threads woken.
        decoder.generate(ids[:batch_size], max_new_tokens=length, seed=1, **sampling)
        if is_first:
            plain_generate(target, ids[:batch_size], batch_size, min(length, 4), **sampling)

        speeds = []
        for _ in range(self.repeats):
            # Both calls return lists on the host, so the device has finished when the clock is read.
            start = time.perf_counter()
            results = decoder.generate(ids, max_new_tokens=length, seed=0, **sampling)
            middle = time.perf_counter()
            actual = [list(result.token_ids) for result in results]
            speeds.append(sum(map(len, actual)) / (middle - start))
            if is_first:
                self._expected = plain_generate(target, ids, batch_size, length, **sampling)
                self._plain_speeds.append(sum(map(len, self._expected)) / (time.perf_counter() - middle))

        stats = decoder.stats.to_dict()
        if not stats["num_draft_tokens"]:
            stats |= dict.fromkeys(("draft_acceptance_rate", "mean_acceptance_length"))
        exact_match, partial_match = (None, None) if self.temperature else match(self._expected, actual)
        mismatches = None if self.temperature else find_mismatches(target, ids, self._expected, actual)
        if mismatches and decoder.tokenizer is not None:
            mismatches = [
                with_text(each, self._expected[each.index], decoder.tokenizer) for each in mismatches
            ]
        return Comparison(
            batch_size=batch_size,
            max_new_tokens=length,
            repeats=self.repeats,
            plain_tokens_per_second=statistics.median(self._plain_speeds),
            tokens_per_second=statistics.median(speeds),
            exact_match=exact_match,
            partial_match=partial_match,
            mismatches=mismatches,
            stats=stats,
            texts=[result.text for result in results],
            temperature=self.temperature,
        )


def agreement(named: dict[str, Comparison]) -> list[str]:
    """Writes the lines of a report that say how far each output is from that of `generate`."""
    if any(found.temperature for found in named.values()):
        return ["Outputs were not compared, since samples differ."]
    labelled = {name and f" ({name})": found for name, found in named.items()}
    lines = [
        "exact match    " + ", ".join(f"{found.exact_match:.1%}{label}" for label, found in labelled.items()),
        "partial match  "
        + ", ".join(f"{found.partial_match:.1%}{label}" for label, found in labelled.items()),
    ]
    differences = [f"  {each}{label}" for label, found in labelled.items() for each in found.mismatches or ()]
    if differences:
        lines.append("First differences (a margin near the dtype's rounding step is a near-tie):")
    return lines + differences


def _token_ids(decoder: Decoder, prompts: Iterable[object], max_new_tokens: int) -> list[Tokens]:
    """Tokenizes the prompts as the decoder itself does, with its errors for bad ones."""
    prompts = list(many(prompts))
    if not prompts:
        raise ValueError("there are no prompts to compare")
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, Request) and prompt.settings:
            raise ValueError(
                f"prompt {index} has settings of its own, which a batch of `generate` cannot honour"
            )
    with closing(assembly_of(decoder).engine({"max_new_tokens": max_new_tokens, "do_sample": False})) as core:
        rows = [row for prompt in prompts for row in core.add(as_request(prompt, {}))]
    if row := next((row for row in rows if row.media), None):
        raise ValueError(f"prompt {row.index} has an image, and only text can be compared")
    return [list(row.tokens) for row in rows]
