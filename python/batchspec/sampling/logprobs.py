"""Log-probabilities under the model itself, of new tokens and of prompts."""

import numpy as np
import torch
from torch import Tensor

from batchspec.cache.base import KVCache
from batchspec.drafters.proposer import Draft, Proposer
from batchspec.runtime.runner import Runner
from batchspec.sampling.choice import arithmetic, chunks
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload

_PROMPT_TOKENS, _PROMPT_SCORES = 512, 2**25  # the most tokens and logits of a forward that scores prompts


def encode(logits: Tensor, tokens: Tensor, top: int, exact: bool) -> Tensor:
    """For `[N, V]` logits, int64 rows that can share a download with the tokens.

    Each holds the bits of its token's log-probability and of the `top` largest, and then the latter's ids.
    """
    parts = []
    for chunk in chunks(*logits.shape):
        with arithmetic(exact):
            logprobs = logits[chunk].float().log_softmax(-1)
            values, ids = logprobs.topk(top) if top else (logprobs[:, :0], tokens[chunk, None][:, :0])
        own = logprobs.gather(1, tokens[chunk, None].clamp(0, logits.shape[1] - 1))
        parts.append(torch.cat([torch.cat([own, values], dim=1).view(torch.int32).long(), ids], dim=1))
    return torch.cat(parts)


def record(row: Sequence, encoded: np.ndarray) -> None:
    """Note one row of `encode` for the token that the row is about to commit."""
    if row.logprobs is not None:
        top = len(encoded) // 2
        own, *values = encoded[: top + 1].astype(np.int32).view(np.float32).tolist()
        row.logprobs.append(own)
        if row.top_logprobs is not None:
            ids = encoded[top + 1 :][: row.num_top_logprobs].tolist()
            row.top_logprobs.append(dict(zip(ids, values, strict=False)))


def score_prompts(
    rows: list[Sequence], cache: KVCache, target: Runner, proposer: Proposer, exact: bool
) -> None:
    """Prefill the prompts whose log-probabilities are wanted, and fill those in.

    To the cache, each chunk is a draft that turns out right, so a prompt is read once, by its own row. The
    samples of a prompt share one list, which the first to arrive fills.
    """
    unscored = {id(row.prompt_logprobs): row for row in rows[::-1] if row.awaits_prompt_logprobs}
    found: dict[Sequence, list[float | None]] = {row: [None] for row in unscored.values()}
    while going := [row for row in found if len(found[row]) < row.num_prompt_tokens]:
        most = max(1, min(_PROMPT_SCORES // cache.model.vocab_size, _PROMPT_TOKENS) // len(going))
        prompts, starts = [row.tokens for row in going], [len(found[row]) for row in going]
        with cache.meter.stage("prefill"):
            try:
                for row, start in zip(going, starts, strict=True):
                    row.tokens = row.tokens[:start]
                left = [min(most, len(prompt) - n) - 1 for prompt, n in zip(prompts, starts, strict=True)]
                counts = cache.limit(going, left)
                ahead = [p[n : n + count + 1] for p, n, count in zip(prompts, starts, counts, strict=True)]
                draft = Draft.of([tokens[:-1] for tokens in ahead])
                batch = next(cache.plan(going, draft.places))  # they have no backlog
            finally:
                for row, prompt in zip(going, prompts, strict=True):
                    row.tokens = prompt
            output = target.forward(batch, draft.tokens)
            proposer.read(batch, output)
            logits = output.logits.get()
            wanted = upload(torch.as_tensor(Draft.of(ahead).tokens), logits.device)
            bits = encode(logits.flatten(0, 1), wanted.flatten(), 0, exact).view(wanted.shape)
            for row, tokens, values in zip(
                going, ahead, bits.int().view(torch.float32).tolist(), strict=True
            ):
                found[row] += values[: len(tokens)]
        cache.roll_back(going)
        proposer.observe(going, [0] * len(going))
    for row, values in found.items():
        assert row.prompt_logprobs is not None
        row.prompt_logprobs[:] = values
