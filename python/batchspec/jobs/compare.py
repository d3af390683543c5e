"""Is it faster, and is it the same? A decoder measured beside the target's own `generate`."""

import inspect
import json
import statistics
import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from batchspec.decoder import Decoder, _many
from batchspec.messages import Request

Tokens = list[int]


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
            do_sample=False,
            pad_token_id=pad_id,
            return_dict_in_generate=False,
            **options,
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
    """What `compare` found. Speeds are medians over whole calls, prefill included."""

    batch_size: int
    max_new_tokens: int
    repeats: int
    plain_tokens_per_second: float
    tokens_per_second: float
    exact_match: float
    partial_match: float
    mismatches: list[Mismatch]
    stats: dict[str, Any]
    texts: list[str | None]

    @property
    def speedup(self) -> float:
        return self.tokens_per_second / self.plain_tokens_per_second

    def report(self) -> str:
        stats = self.stats
        acceptance = "no tokens were drafted"
        if stats["num_draft_tokens"]:
            acceptance = (
                f"{stats['draft_acceptance_rate']:.1%} of {stats['num_draft_tokens']} draft tokens, "
                f"{stats['mean_acceptance_length']:.2f} tokens a round"
            )
        lines = [
            f"{len(self.texts)} prompts, batch size {self.batch_size}, "
            f"up to {self.max_new_tokens} new tokens, greedy",
            f"generate       {self.plain_tokens_per_second:.1f} tok/s",
            f"batchspec      {self.tokens_per_second:.1f} tok/s ({self.speedup:.2f}x)",
            f"acceptance     {acceptance}",
            f"exact match    {self.exact_match:.1%}",
            f"partial match  {self.partial_match:.1%}",
        ]
        if self.mismatches:
            lines.append("First differences (a margin near the dtype's rounding step is a near-tie):")
            lines += [f"  {mismatch}" for mismatch in self.mismatches]
        return "\n".join(lines)

    def to_json(self) -> str:
        return json.dumps({"speedup": self.speedup, **asdict(self)}, indent=2)


def compare(decoder: Decoder, prompts: Iterable[Any], max_new_tokens: int, repeats: int = 1) -> Comparison:
    """Decode `prompts` greedily with `decoder` and with its target's `generate`, at the same batch size."""
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, got {repeats}")
    target, batch_size = decoder.target, decoder.batch_size
    ids = _token_ids(decoder, prompts, max_new_tokens)

    # The decoder's warm-up is a whole batch, which meets the shapes that it may compile; `generate` only
    # needs its weights and threads woken.
    decoder.generate(ids[:batch_size], max_new_tokens=max_new_tokens, do_sample=False)
    plain_generate(target, ids[:batch_size], batch_size, min(max_new_tokens, 4))

    speeds, plain_speeds = [], []
    for _ in range(repeats):
        # Both calls return lists on the host, so the device has finished when the clock is read.
        start = time.perf_counter()
        results = decoder.generate(ids, max_new_tokens=max_new_tokens, do_sample=False)
        middle = time.perf_counter()
        expected = plain_generate(target, ids, batch_size, max_new_tokens)
        end = time.perf_counter()
        actual = [list(result.token_ids) for result in results]
        speeds.append(sum(map(len, actual)) / (middle - start))
        plain_speeds.append(sum(map(len, expected)) / (end - middle))

    exact_match, partial_match = match(expected, actual)
    return Comparison(
        batch_size=batch_size,
        max_new_tokens=max_new_tokens,
        repeats=repeats,
        plain_tokens_per_second=statistics.median(plain_speeds),
        tokens_per_second=statistics.median(speeds),
        exact_match=exact_match,
        partial_match=partial_match,
        mismatches=_mismatches(target, ids, expected, actual),
        stats=decoder.stats.to_dict(),
        texts=[result.text for result in results],
    )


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
