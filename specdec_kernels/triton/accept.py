"""Acceptance in two launches: the best token of each part of the vocabulary, then a walk along each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 4096
_MAX_PARTS = 32  # one warp compares them
NO_TOKEN = tl.constexpr(2**31 - 1)


def accept(logits: Tensor, draft: Tensor) -> tuple[Tensor, Tensor]:
    rows, positions, vocabulary = logits.shape
    lengths, next_tokens = draft.new_empty(rows), draft.new_empty(rows)
    if not rows:
        return lengths, next_tokens
    parts = min(-(-vocabulary // _BLOCK), _MAX_PARTS)
    candidates = draft.new_empty((rows, positions, parts), dtype=torch.int32)
    shared = logits, candidates, positions, parts, *logits.stride()
    with torch.cuda.device_of(logits):
        _find_candidates[(rows * positions * parts,)](*shared, vocabulary, _BLOCK, num_warps=8)
        _accept[(rows,)](*shared, draft, *draft.stride(), lengths, next_tokens, _MAX_PARTS, num_warps=1)
    return lengths, next_tokens


@triton.jit
def load_scores(pointers: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Logits as float32 or float64, exactly, and -inf where there are none."""
    values = tl.load(pointers, exists)
    if values.dtype == tl.bfloat16:  # by its bits, because the interpreter's cast changes subnormals
        values = (values.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif values.dtype == tl.float16:
        values = values.to(tl.float32)
    return tl.where(exists, values, float("-inf"))


@triton.jit
def best_token(scores: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The lowest token whose score is NaN or, failing that, the largest."""
    nan = scores != scores
    first_nan = tl.min(tl.where(nan, tokens, NO_TOKEN))
    largest = tl.max(tl.where(nan, float("-inf"), scores))
    return tl.where(first_nan != NO_TOKEN, first_nan, tl.min(tl.where(scores == largest, tokens, NO_TOKEN)))


@triton.jit(do_not_specialize=["candidates", "positions", "parts"])
def _find_candidates(
    logits: tl.tensor,
    candidates: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    token_stride: tl.tensor,
    vocabulary: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Part p is blocks p, p + parts, and so on."""
    program = tl.program_id(0).to(tl.int64)
    logits += program // parts // positions * row_stride + program // parts % positions * position_stride
    first = program % parts * BLOCK
    best_tokens = (first + tl.arange(0, BLOCK)).to(tl.int32)
    best = tl.full(
        [BLOCK], float("-inf"), tl.float64 if logits.dtype.element_ty == tl.float64 else tl.float32
    )
    while first < vocabulary:
        tokens = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        scores = load_scores(logits + tokens * token_stride, tokens < vocabulary)
        better = (scores > best) | ((scores != scores) & (best == best))
        best, best_tokens = tl.where(better, scores, best), tl.where(better, tokens.to(tl.int32), best_tokens)
        first += parts * BLOCK
    tl.store(candidates + program, best_token(best, best_tokens))


@triton.jit(do_not_specialize=range(12))  # all but MAX_PARTS: no access here gains from it
def _accept(
    logits: tl.tensor,
    candidates: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    row_stride: tl.tensor,
    position_stride: tl.tensor,
    token_stride: tl.tensor,
    draft: tl.tensor,
    draft_row_stride: tl.tensor,
    draft_position_stride: tl.tensor,
    lengths: tl.tensor,
    next_tokens: tl.tensor,
    MAX_PARTS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    part = tl.arange(0, MAX_PARTS)
    position, token, agreed = tl.full([], -1, tl.int64), tl.full([], 0, tl.int32), row >= 0
    while agreed:
        position += 1
        tokens = tl.load(candidates + (row * positions + position) * parts + part, part < parts, NO_TOKEN)
        pointers = logits + row * row_stride + position * position_stride + tokens.to(tl.int64) * token_stride
        token = best_token(load_scores(pointers, part < parts), tokens)
        drafted = position < positions - 1
        agreed = token == tl.load(
            draft + row * draft_row_stride + position * draft_position_stride, drafted, -1
        )
    tl.store(lengths + row, position)
    tl.store(next_tokens + row, token.to(tl.int64))
