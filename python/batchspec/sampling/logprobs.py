"""Log-probabilities under the model itself."""

import numpy as np
import torch
from torch import Tensor

from batchspec.sampling.choice import arithmetic, chunks
from batchspec.sampling.sequence import Sequence
from specdec_kernels.transfer import upload


def encode(logits: Tensor, tokens: Tensor, top: int, exact: bool) -> Tensor:
    """Turns `[N, V]` logits into int64 rows that can share a download with the tokens.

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


def of_tokens(
    logits: Tensor, places: list[int], tokens: list[int], top: int, exact: bool
) -> tuple[list[float], list[int], list[dict[int, float]]]:
    """Each token's log-probability at its place in `[N, V]` logits, and the best and `top` tokens there."""
    at, wanted = upload(torch.tensor([places, tokens]), logits.device)
    wanted = wanted.clamp(max=logits.shape[1] - 1)  # an image's placeholder need not be in the vocabulary
    with arithmetic(exact):
        logprobs = logits.float().log_softmax(-1)
        values, ids = logprobs.topk(top) if top else (logprobs[:, :0], logprobs[:, :0])
    tops = zip(ids[at].tolist(), values[at].tolist(), strict=True)
    best = logits.argmax(-1)[at].tolist()
    return logprobs[at, wanted].tolist(), best, [dict(zip(*pair, strict=True)) for pair in tops]


def record(row: Sequence, encoded: np.ndarray) -> None:
    """Notes one row of `encode` for the token that the row is about to commit."""
    if row.logprobs is not None:
        top = len(encoded) // 2
        own, *values = encoded[: top + 1].astype(np.int32).view(np.float32).tolist()
        row.logprobs.append(own)
        if row.top_logprobs is not None:
            ids = encoded[top + 1 :][: row.num_top_logprobs].tolist()
            row.top_logprobs.append(dict(zip(ids, values, strict=False)))
