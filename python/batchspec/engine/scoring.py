"""Log-probabilities of prompts, made while they are prefilled."""

from collections.abc import Callable

import torch

from batchspec import signals
from batchspec.cache.base import KVCache
from batchspec.cache.batch import Batch
from batchspec.model.forward.protocol import Output
from batchspec.sampling import logprobs
from batchspec.sampling.draft import Draft
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload

_MOST_TOKENS, _MOST_SCORES = 512, 2**25  # the tokens and the logits of one forward


def score_prompts(rows: list[Sequence], cache: KVCache, run: Callable[[Batch], Output], exact: bool) -> None:
    """Prefills the prompts whose log-probabilities are wanted, and fills those in.

    The samples of a prompt share one list, which the first to arrive fills.
    """
    unscored = {id(row.prompt_logprobs): row for row in rows[::-1] if row.awaits_prompt_logprobs}
    found: dict[Sequence, list[float | None]] = {row: [None] for row in unscored.values()}
    while going := [row for row in found if len(found[row]) < row.num_prompt_tokens]:
        signals.deliver()
        most = max(1, min(_MOST_SCORES // cache.model.vocab_size, _MOST_TOKENS) // len(going))
        # A rectangle's filler must stay within the context.
        most = min(most, cache.model.max_length - 1 - max(map(cache.num_cached, going)))
        following = [row.tokens[len(found[row]) :][:most] for row in going]
        with cache.meter.stage("prefill"):
            logits = run(cache.extend(dict(zip(going, map(len, following), strict=True)))).logits
            wanted = upload(Draft.of(following).tokens, logits.device)
            bits = logprobs.encode(logits.flatten(0, 1), wanted.flatten(), 0, exact).view(wanted.shape)
            values = bits.int().view(torch.float32).tolist()
        for row, tokens, own in zip(going, following, values, strict=True):
            found[row] += own[: len(tokens)]
        cache.roll_back(going)  # which lets other rows find the tokens
    for row, scores in found.items():
        assert row.prompt_logprobs is not None
        row.prompt_logprobs[:] = scores
