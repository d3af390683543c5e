"""Top-k, top-p, and sampling as an argmax under Gumbel noise that follows from a key and the token id."""

from collections.abc import Callable

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.accept import DTYPES, MOST_TOKENS
from specdec_kernels.ops.checks import check_backend
from specdec_kernels.ops.library import define


def gumbel_argmax(scores: Tensor, keys: Tensor, greedy: Tensor, backend: str = "auto") -> Tensor:
    """A sample from the softmax of each row of scores. The noise is never stored, and nothing waits.

    Args:
        scores: `[..., V]` floats, to which the noise is added in fp32.
        keys: int64 `[...]`. A row's noise depends on its key alone, which should look random.
        greedy: bool `[...]`. These rows get no noise, and their token is `torch.argmax`'s, NaN or not.

    Returns:
        int64 `[...]`: the tokens, and -1 for a sampled row that has a NaN or nothing above -inf.
    """
    check_backend(backend)
    if not all(isinstance(tensor, Tensor) for tensor in (scores, keys, greedy)):
        raise TypeError("scores must be a tensor, and so must keys and greedy")
    result: Tensor = _gumbel_argmax_op(scores.detach(), keys, greedy, backend)
    return result


def keep_top_k(scores: Tensor, counts: Tensor, backend: str = "auto") -> None:
    """Top-k in place: sets to -inf the scores below their row's k-th best. NaN ranks first.

    Args:
        scores: contiguous fp32 `[N, V]`.
        counts: int64 `[N]`, each row's k. A row whose k is not positive stays as it is.
    """
    _truncate(_keep_top_k_op, scores, counts, backend)


def drop_tail(scores: Tensor, shares: Tensor, backend: str = "auto") -> None:
    """Top-p in place: sets to -inf the worst tokens that together have at most a share of the probability.

    Of equal scores the lower ids go first, and the last of the best always stays. Probabilities are summed
    as integers, so a row has the same bits in any batch and on any backend.

    Args:
        scores: contiguous fp32 `[N, V]`. A row whose maximum is NaN or infinite stays as it is.
        shares: fp32 `[N]`, each row's `1 - top_p`. A row whose share is not positive stays as it is.
    """
    _truncate(_drop_tail_op, scores, shares, backend)


def _truncate(op: Callable[..., None], scores: Tensor, limits: Tensor, backend: str) -> None:
    check_backend(backend)
    if not isinstance(scores, Tensor) or not isinstance(limits, Tensor):
        raise TypeError("scores must be a tensor, and so must each row's limit")
    op(scores.detach(), limits.detach(), backend)


def _truncation(name: str, label: str, dtype: torch.dtype) -> Callable[..., None]:
    def run(scores: Tensor, limits: Tensor, backend: str) -> None:
        if scores.dtype != torch.float32 or limits.dtype != dtype:
            raise TypeError(f"scores must be fp32 and {label} {dtype}, not {scores.dtype} and {limits.dtype}")
        if scores.dim() != 2 or not 0 < scores.shape[1] < MOST_TOKENS or limits.shape != scores.shape[:1]:
            shapes = f"{list(scores.shape)} and {list(limits.shape)}"
            raise ValueError(f"scores must have shape [N, V] and {label} [N], not {shapes}")
        if not scores.is_contiguous() or scores.device != limits.device:
            raise ValueError(f"scores must be contiguous, and on the device of {label}")
        # The copy is dense, and no write to the scores can reach it.
        limits = limits.clone(memory_format=torch.contiguous_format)
        getattr(select(backend, "sampling", scores.device), name)(scores, limits)
        torch.autograd.graph.increment_version(scores)

    return define(f"{name}(Tensor(a!) scores, Tensor {label}, str backend) -> ()", run, lambda *_: None)


def _gumbel_argmax(scores: Tensor, keys: Tensor, greedy: Tensor, backend: str) -> Tensor:
    if scores.dtype not in DTYPES or keys.dtype != torch.int64 or greedy.dtype != torch.bool:
        dtypes = f"{scores.dtype}, {keys.dtype} and {greedy.dtype}"
        raise TypeError(f"scores must be floats, keys int64 and greedy bool, not {dtypes}")
    if not (scores.dim() and 0 < scores.shape[-1] < MOST_TOKENS) or not (
        scores.shape[:-1] == keys.shape == greedy.shape
    ):
        shapes = f"{list(scores.shape)}, {list(keys.shape)} and {list(greedy.shape)}"
        raise ValueError(f"scores must have shape [..., V], and keys and greedy [...], not {shapes}")
    if not scores.device == keys.device == greedy.device:
        raise ValueError(f"keys and greedy must be on {scores.device}, as scores is")
    shape = keys.shape
    if keys.dim() != 2:  # kernels take two strided dimensions, so that a slice of [B, T, V] is not copied
        scores, keys, greedy = (
            scores.reshape(-1, 1, scores.shape[-1]),
            keys.reshape(-1, 1),
            greedy.reshape(-1, 1),
        )
    tokens: Tensor = select(backend, "sampling", scores.device).gumbel_argmax(scores, keys, greedy)
    return tokens.view(shape)


_gumbel_argmax_op = define(
    "gumbel_argmax(Tensor scores, Tensor keys, Tensor greedy, str backend) -> Tensor",
    _gumbel_argmax,
    lambda scores, keys, greedy, backend: keys.new_empty(keys.shape),
)
_keep_top_k_op = _truncation("keep_top_k", "counts", torch.int64)
_drop_tail_op = _truncation("drop_tail", "shares", torch.float32)
