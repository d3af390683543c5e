"""Sampling as an argmax under Gumbel noise that is a pure function of a key and the token id."""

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
