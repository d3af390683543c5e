"""Sampling in two launches: the best token of each part of the vocabulary, then the best of the parts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.reference.sampling import FIRST, GOLDEN, SECOND
from specdec_kernels.triton.accept import NO_TOKEN, best_token, load_scores
from specdec_kernels.triton.libdevice import log, log1p
from specdec_kernels.triton.truncate import drop_tail, keep_top_k

__all__ = ["drop_tail", "gumbel_argmax", "keep_top_k"]

_BLOCK = 2048
_MAX_PARTS = 32  # one warp compares them
_GOLDEN, _FIRST, _SECOND = map(tl.constexpr, (GOLDEN, FIRST, SECOND))


def gumbel_argmax(scores: Tensor, keys: Tensor, greedy: Tensor) -> Tensor:
    rows, positions, vocabulary = scores.shape
    tokens = keys.new_empty((rows, positions))
    if not (count := rows * positions):
        return tokens
    parts = min(-(-vocabulary // _BLOCK), _MAX_PARTS)
    candidates = keys.new_empty((count, parts), dtype=torch.int32)
    totals = keys.new_empty((count, parts), dtype=torch.promote_types(scores.dtype, torch.float32))
    shared = candidates, totals, positions, parts, greedy.view(torch.uint8), *greedy.stride()
    with torch.cuda.device_of(scores):
        _find_samples[(count * parts,)](
            *shared, keys, *keys.stride(), scores, *scores.stride(), vocabulary, _BLOCK, num_warps=4
        )
        _pick_sample[(count,)](*shared, tokens, _MAX_PARTS, num_warps=1)
    return tokens


@triton.jit
def _noise(key: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    bits = key + tokens * _GOLDEN
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND
    uniform = tl.minimum(tl.maximum(tl.abs(bits.to(tl.float32)) * 2.0**-63, 2.0**-63), 1 - 2.0**-24)
    return -log(-log1p(-uniform))


@triton.jit(do_not_specialize=range(10))  # all that comes before the scores
def _find_samples(
    candidates: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    greedy: tl.tensor,
    greedy_row_stride: tl.tensor,
    greedy_position_stride: tl.tensor,
    keys: tl.tensor,
    key_row_stride: tl.tensor,
    key_position_stride: tl.tensor,
    scores: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    token_stride: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Part p is blocks p, p + parts, and so on."""
    program = tl.program_id(0).to(tl.int64)
    row, position = program // parts // positions, program // parts % positions
    scores += row * row_stride + position * position_stride
    key = tl.load(keys + row * key_row_stride + position * key_position_stride)
    sampled = tl.load(greedy + row * greedy_row_stride + position * greedy_position_stride) == 0
    first = program % parts * BLOCK
    best_tokens = (first + tl.arange(0, BLOCK)).to(tl.int32)
    best = tl.full([BLOCK], float("-inf"), totals.dtype.element_ty)
    while first < vocabulary:
        tokens = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        total = load_scores(scores + tokens * token_stride, tokens < vocabulary)
        if sampled:
            total = (total.to(tl.float32) + _noise(key, tokens)).to(total.dtype)
        better = (total > best) | ((total != total) & (best == best))
        best, best_tokens = tl.where(better, total, best), tl.where(better, tokens.to(tl.int32), best_tokens)
        first += parts * BLOCK
    token = best_token(best, best_tokens)
    tl.store(candidates + program, token)
    tl.store(totals + program, tl.sum(tl.where(best_tokens == token, best, 0)))


@triton.jit(do_not_specialize=range(8))  # all but MAX_PARTS
def _pick_sample(
    candidates: tl.tensor,
    totals: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    greedy: tl.tensor,
    greedy_row_stride: tl.tensor,
    greedy_position_stride: tl.tensor,
    out: tl.tensor,
    MAX_PARTS: tl.constexpr,
) -> None:
    index, part = tl.program_id(0).to(tl.int64), tl.arange(0, MAX_PARTS)
    tokens = tl.load(candidates + index * parts + part, part < parts, NO_TOKEN)
    best = tl.load(totals + index * parts + part, part < parts, float("-inf"))
    token = best_token(best, tokens)
    possible = tl.sum(tl.where(tokens == token, best, 0)) > float("-inf")  # NaN wins, and fails this too
    greedy += index // positions * greedy_row_stride + index % positions * greedy_position_stride
    tl.store(out + index, tl.where(possible | (tl.load(greedy) != 0), token, -1).to(tl.int64))
