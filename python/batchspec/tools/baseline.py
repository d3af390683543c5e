"""What the target's own `generate` gives, and where another output parts from it."""

from __future__ import annotations

import inspect
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from batchspec.spelling import Spelling

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Tokens = list[int]
_CHARACTERS_BEFORE = 30


def plain_generate(
    model: PreTrainedModel, prompts: Sequence[Tokens], batch_size: int, max_new_tokens: int, **options: object
) -> list[Tokens]:
    """Runs greedy `model.generate` in left-padded batches, and gives each prompt's new tokens, EOS included.

    They are in input order. Prompts of similar length share a batch, so that the baseline pays for as
    little padding as it can.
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
    """Gives the length of the common prefix, or None if the two are equal."""
    if expected == actual:
        return None
    differing = (i for i, (a, b) in enumerate(zip(expected, actual, strict=False)) if a != b)
    return next(differing, min(len(expected), len(actual)))


def match(expected: Sequence[Tokens], actual: Sequence[Tokens]) -> tuple[float, float]:
    """Gives the exact and the partial match.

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
    # With a tokenizer: the two tokens as text, and the end of what both outputs have before them.
    plain_text: str | None = None
    batchspec_text: str | None = None
    text_before: str | None = None

    def __str__(self) -> str:
        def shown(token: int | None, text: str | None) -> str:
            return "no more" if token is None else f"token {token}" if text is None else repr(text)

        after = f", after {self.text_before!r}" if self.text_before else ""
        margin = "" if self.logit_margin is None else f", logit margin {self.logit_margin:+.4g}"
        return (
            f"prompt {self.index}, new token {self.position}{after}: "
            f"generate has {shown(self.plain_token, self.plain_text)}, "
            f"batchspec has {shown(self.batchspec_token, self.batchspec_text)}{margin}"
        )


def find_mismatches(
    model: PreTrainedModel, prompts: list[Tokens], expected: list[Tokens], actual: list[Tokens]
) -> list[Mismatch]:
    """Locates the first difference of each output that has one."""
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


def with_text(found: Mismatch, expected: Tokens, tokenizer: PreTrainedTokenizerBase) -> Mismatch:
    """Adds the text of a mismatch's tokens, and of the last few before them."""
    spelling = Spelling(tokenizer)
    tokens = found.plain_token, found.batchspec_token
    plain, ours = (None if token is None else spelling.name(token) for token in tokens)
    before = tokenizer.decode(expected[: found.position])[-_CHARACTERS_BEFORE:]
    return replace(found, plain_text=plain, batchspec_text=ours, text_before=before)


@torch.no_grad()
def _next_logits(model: PreTrainedModel, tokens: Tokens) -> torch.Tensor:
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
    ids = torch.tensor([tokens], device=model.device)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **options).logits[0, -1].float()
