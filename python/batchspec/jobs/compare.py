"""Is it faster, and is it the same? A decoder measured beside the target's own `generate`."""

import inspect
import json
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from batchspec.decoder import Decoder, _many
from batchspec.messages import Request

Tokens = list[int]
_WORTH_A_DRAFT = 1.05  # a smaller gain is within the noise of one run


def plain_generate(
    model: Any, prompts: Sequence[Tokens], batch_size: int, max_new_tokens: int, **options: Any
) -> list[Tokens]:
    """Greedy `model.generate` in left-padded batches: each prompt's new tokens, EOS included, in input order.

    Prompts of similar length share a batch, so that the baseline pays for as little padding as it can.
    """
    eos = model.generation_config.eos_token_id
    eos_ids = [] if eos is None else [eos] if isinstance(eos, int) else list(eos)
    pad_id = model.generation_config.pad_token_id
    if pad_id is None or pad_id < 0:
        pad_id = eos_ids[0] if eos_ids else 0

    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    outputs: list[Tokens] = [[] for _ in prompts]
    for start in range(0, len(order), batch_size):
        indices = order[start : start + batch_size]
        rows = [prompts[index] for index in indices]
        width = len(rows[-1])
        ids = [[pad_id] * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        sequences = model.generate(
            input_ids=torch.tensor(ids, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=max_new_tokens,
            pad_token_id=pad_id,
            return_dict_in_generate=False,
            **{"do_sample": False} | options,
        )
        for index, tokens in zip(indices, sequences[:, width:].tolist(), strict=True):
            end = next((i + 1 for i, token in enumerate(tokens) if token in eos_ids), len(tokens))
            outputs[index] = tokens[:end]
    return outputs


def first_difference(expected: Tokens, actual: Tokens) -> int | None:
    """The length of the common prefix, or None if the two are equal."""
    if expected == actual:
        return None
    differing = (i for i, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b)
    return next(differing, min(len(expected), len(actual)))


def match(expected: Sequence[Tokens], actual: Sequence[Tokens]) -> tuple[float, float]:
    """Exact and partial match.

    The first is the share of outputs that are wholly equal. The second is the mean share of an expected
    output that comes before the first difference.
    """
    positions = [first_difference(a, b) for a, b in zip(expected, actual, strict=True)]
    shares = [1.0 if at is None else at / len(row) for at, row in zip(positions, expected, strict=True)]
    return positions.count(None) / len(positions), statistics.fmean(shares)


@dataclass(frozen=True)
class Mismatch:
    """Where one prompt's two outputs part. A token is None if its output had ended."""

    index: int
    position: int
    plain_token: int | None
    batchspec_token: int | None
    # The target's logit of `plain_token` less that of `batchspec_token`, from a forward of this row alone.
    logit_margin: float | None

    def __str__(self) -> str:
        margin = "" if self.logit_margin is None else f", logit margin {self.logit_margin:+.4g}"
        return (
            f"prompt {self.index}, new token {self.position}: "
            f"generate has {self.plain_token}, batchspec has {self.batchspec_token}{margin}"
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

    def report(self) -> str:
        stats = self.stats
        acceptance = "no tokens were drafted"
        if stats["num_draft_tokens"]:
            acceptance = (
                f"{stats['draft_acceptance_rate']:.1%} of {stats['num_draft_tokens']} draft tokens, "
                f"{stats['mean_acceptance_length']:.2f} tokens a draft"
            )
        lines = [
            _heading(self),
            f"generate       {self.plain_tokens_per_second:.1f} tok/s",
            f"batchspec      {self.tokens_per_second:.1f} tok/s ({self.speedup:.2f}x)",
            f"acceptance     {acceptance}",
        ]
        return "\n".join(lines + _agreement({"": self}))

    def to_json(self) -> str:
        return json.dumps(_fields(self), indent=2)


def compare(
    decoder: Decoder,
    prompts: Iterable[Any],
    max_new_tokens: int,
    repeats: int = 1,
    *,
    temperature: float = 0.0,
) -> Comparison:
    """Decode `prompts` with `decoder` and with its target's `generate`, at the same batch size."""
    return Ranking(max_new_tokens, repeats, temperature).add(None, decoder, prompts)


@dataclass
class Ranking:
    """Decoders of one target on the same prompts, by the name of their draft. `generate` is measured once."""

    max_new_tokens: int
    repeats: int = 1
    temperature: float = 0.0
    found: dict[str | None, Comparison] = field(default_factory=dict)
    _expected: list[Tokens] = field(default_factory=list)
    _plain_speeds: list[float] = field(default_factory=list)

    def add(self, draft: str | None, decoder: Decoder, prompts: Iterable[Any]) -> Comparison:
        if self.repeats < 1:
            raise ValueError(f"repeats must be at least 1, got {self.repeats}")
        target, batch_size, length = decoder.target, decoder.batch_size, self.max_new_tokens
        sampling = (
            {"do_sample": True, "temperature": self.temperature} if self.temperature else {"do_sample": False}
        )
        ids = _token_ids(decoder, prompts, length)

        # The decoder's warm-up is a whole batch, which meets the shapes that it may compile; `generate` only
        # needs its weights and threads woken.
        decoder.generate(ids[:batch_size], max_new_tokens=length, seed=1, **sampling)
        if not self.found:
            plain_generate(target, ids[:batch_size], batch_size, min(length, 4), **sampling)

        speeds = []
        for _ in range(self.repeats):
            # Both calls return lists on the host, so the device has finished when the clock is read.
            start = time.perf_counter()
            results = decoder.generate(ids, max_new_tokens=length, seed=0, **sampling)
            middle = time.perf_counter()
            actual = [list(result.token_ids) for result in results]
            speeds.append(sum(map(len, actual)) / (middle - start))
            if not self.found:
                self._expected = plain_generate(target, ids, batch_size, length, **sampling)
                self._plain_speeds.append(sum(map(len, self._expected)) / (time.perf_counter() - middle))

        stats = decoder.stats.to_dict()
        if not stats["num_draft_tokens"]:
            stats |= dict.fromkeys(("draft_acceptance_rate", "mean_acceptance_length"))
        exact_match, partial_match = (None, None) if self.temperature else match(self._expected, actual)
        self.found[draft] = Comparison(
            batch_size=batch_size,
            max_new_tokens=length,
            repeats=self.repeats,
            plain_tokens_per_second=statistics.median(self._plain_speeds),
            tokens_per_second=statistics.median(speeds),
            exact_match=exact_match,
            partial_match=partial_match,
            mismatches=None if self.temperature else _mismatches(target, ids, self._expected, actual),
            stats=stats,
            texts=[result.text for result in results],
            temperature=self.temperature,
        )
        return self.found[draft]

    @property
    def recommended(self) -> str | None:
        """The fastest draft, if it beats no draft. One that had no token accepted can only seem to."""
        least = _WORTH_A_DRAFT * self.found[None].tokens_per_second
        speeds = {
            draft: found.tokens_per_second
            for draft, found in self.found.items()
            if found.stats["num_accepted_draft_tokens"] and found.tokens_per_second >= least
        }
        return max(speeds, key=speeds.__getitem__, default=None)

    def recommendation(self) -> str:
        best, plain = self.found[self.recommended], self.found[None]
        if best.speedup * _WORTH_A_DRAFT < 1:
            return f"Use generate: on these prompts batchspec reaches only {best.speedup:.2f}x its speed."
        if self.recommended:
            gain = best.tokens_per_second / plain.tokens_per_second
            return f"Use --draft {self.recommended}: it is {gain:.2f}x as fast as no draft."
        if len(self.found) == 1:
            return "No draft was measured. Try --draft ngram, or a smaller model of the same family."
        return f"Use no draft: none gains {_WORTH_A_DRAFT - 1:.0%} on these prompts at this batch size."

    def report(self) -> str:
        plain, named = self.found[None], {draft or "no draft": found for draft, found in self.found.items()}
        rows = [
            ("", "tok/s", "speed-up", "acceptance", "tokens a draft"),
            ("generate", f"{plain.plain_tokens_per_second:.1f}", "1.00x", "-", "-"),
        ]
        for name, found in named.items():
            rate, length = found.stats["draft_acceptance_rate"], found.stats["mean_acceptance_length"]
            drafts = ("-", "-") if rate is None else (f"{rate:.1%}", f"{length:.2f}")
            rows.append((name, f"{found.tokens_per_second:.1f}", f"{found.speedup:.2f}x", *drafts))
        width = max(len(row[0]) for row in rows)
        table = ["{:<{}} {:>8} {:>9} {:>11} {:>15}".format(row[0], width, *row[1:]) for row in rows]
        return "\n".join([_heading(plain), "", *table, "", *_agreement(named), "", self.recommendation()])

    def to_json(self) -> str:
        """The fields at the top are those of the fastest draft, or of no draft if none was given."""
        rows = [{"draft": draft, **_fields(found)} for draft, found in self.found.items()]
        top = max(rows, key=lambda row: (row["draft"] is not None, row["tokens_per_second"]))
        advice = {"recommended_draft": self.recommended, "recommendation": self.recommendation()}
        return json.dumps(top | {"decoders": rows} | advice, indent=2)


def _fields(found: Comparison) -> dict[str, Any]:
    return {"speedup": found.speedup, **asdict(found)}


def _heading(found: Comparison) -> str:
    how = f"temperature {found.temperature:g}" if found.temperature else "greedy"
    sizes = f"batch size {found.batch_size}, up to {found.max_new_tokens} new tokens"
    return f"{len(found.texts)} prompts, {sizes}, {how}"


def _agreement(named: dict[str, Comparison]) -> list[str]:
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


def _token_ids(decoder: Decoder, prompts: Iterable[Any], max_new_tokens: int) -> list[Tokens]:
    """The prompts as the decoder itself reads them, with its errors for bad ones."""
    prompts = list(_many(prompts))
    if not prompts:
        raise ValueError("there are no prompts to compare")
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, Request) and prompt.settings:
            raise ValueError(
                f"prompt {index} has settings of its own, which a batch of `generate` cannot honour"
            )
    with decoder.engine(max_new_tokens=max_new_tokens, do_sample=False) as engine:
        return [list(row.tokens) for prompt in prompts for row in engine._add(prompt, {})]


def _mismatches(
    model: Any, prompts: list[Tokens], expected: list[Tokens], actual: list[Tokens]
) -> list[Mismatch]:
    found = []
    for index, (prompt, plain, ours) in enumerate(zip(prompts, expected, actual, strict=True)):
        position = first_difference(plain, ours)
        if position is None:
            continue
        plain_token, our_token = (row[position] if position < len(row) else None for row in (plain, ours))
        margin = None
        if plain_token is not None and our_token is not None:
            logits = _next_logits(model, prompt + plain[:position])
            margin = float(logits[plain_token] - logits[our_token])
        found.append(Mismatch(index, position, plain_token, our_token, margin))
    return found


@torch.no_grad()
def _next_logits(model: Any, tokens: Tokens) -> torch.Tensor:
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **options).logits[0, -1].float()
