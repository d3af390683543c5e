"""Replacements for the alignment functions of the paper's code (eBay/spec_dec), with identical results.

That code runs on transformers 4.51, whose `DynamicCache` has `key_cache` and `value_cache` lists of
`[B, H, S, D]` tensors and a `_seen_tokens` count. Nothing here imports transformers.
"""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from specdec_kernels.ops.realign import realign, rebuild
from specdec_kernels.transfer import upload

__all__ = [
    "install",
    "lazy_align_sequences_and_kv_cache",
    "pad_sequences_for_alignment_fixed",
    "realign_kv_cache",
]


def install() -> None:
    """Put the three functions below into the paper's `src.custom` package, which must be importable."""
    fixed_batch = (pad_sequences_for_alignment_fixed, realign_kv_cache)
    homes = {
        "verification": fixed_batch,
        "batch_speculative": fixed_batch,  # it imports both by name
        "cross_batch_speculative": (lazy_align_sequences_and_kv_cache,),
    }
    patches = []
    for name, functions in homes.items():
        try:
            module = importlib.import_module(f"src.custom.{name}")
        except ImportError as error:
            needs = "a checkout of eBay/spec_dec on sys.path, and transformers 4.51.3"
            raise ImportError(f"install() needs {needs}: {error}") from error
        for function in functions:
            if not hasattr(module, function.__name__):
                raise ImportError(f"{module.__name__} has no {function.__name__} to replace")
            patches.append((module, function.__name__, function))
    for patch in patches:
        setattr(*patch)


def pad_sequences_for_alignment_fixed(
    generated_ids: Tensor,
    accepted_tokens: Sequence[Tensor],
    matched_tokens: object,
    tokenizer: Any,
    device: torch.device | str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Strip each row's leading pads, append its accepted tokens, and left-pad to the longest row.

    Returns:
        The new ids, then each row's length before appending, its new padding and its old padding.
    """
    rows, old_width = generated_ids.shape
    if len(accepted_tokens) != rows:
        raise ValueError(f"accepted_tokens has {len(accepted_tokens)} entries for {rows} rows")
    pad = tokenizer.pad_token_id
    old_padding = (generated_ids != pad).byte().argmax(1).cpu()  # a row of pads alone is all content
    ends = old_width + torch.tensor([len(tokens) for tokens in accepted_tokens])
    ids = torch.cat([generated_ids, pad_sequence(list(accepted_tokens), batch_first=True)], dim=1)
    keep = upload(_spans(old_padding, ends, ids.shape[1]), ids.device)
    width = int((ends - old_padding).max())
    lengths = torch.stack([old_width - old_padding, width - (ends - old_padding), old_padding]).to(device)
    return rebuild(ids, keep, pad, width=width).input_ids, lengths[0], lengths[1], lengths[2]


def realign_kv_cache(
    model: object,
    past_key_values: Any,
    original_content_lengths: Tensor,
    new_padding_lengths: Tensor,
    old_padding_lengths: Tensor,
    accepted_token_lengths: Tensor,
) -> Any:
    """Move each row's entries, but for its last token's, from behind its old padding to behind its new.

    Unlike the original this works in place: it returns the cache that it was given.
    """
    if past_key_values is None:
        return None
    kv = _tensors(past_key_values)
    if not kv:
        return past_key_values
    counts = original_content_lengths + accepted_token_lengths - 1
    counts, old_padding, new_padding = torch.stack([counts, old_padding_lengths, new_padding_lengths]).cpu()
    slots, width = kv[0].shape[2], int(counts.max())
    if (counts < 0).any() or (old_padding < 0).any() or (old_padding + counts > slots).any():
        spans = f"{counts.tolist()} entries from columns {old_padding.tolist()}"
        raise ValueError(f"the lengths ask for {spans} of a cache with {slots} slots")
    if (new_padding + counts != width).any():
        raise ValueError(f"new_padding_lengths must be {(width - counts).tolist()} to align the rows")
    keep = _spans(old_padding, old_padding + counts, slots)
    return _fill(past_key_values, realign(kv, keep, width=width).kv, width)


def lazy_align_sequences_and_kv_cache(
    sequences: Sequence[Tensor],
    individual_kv_caches: Sequence[Any],
    pad_token_id: int,
    device: torch.device | str,
) -> tuple[Tensor, Tensor, Any]:
    """Batch left-padded sequences and their one-row caches, with as little padding as possible.

    Returns:
        `[B, W]` ids, their mask, and a new cache of width W - 1, or None if any sequence has no cache.
    """
    ids = pad_sequence(list(sequences), batch_first=True, padding_value=pad_token_id, padding_side="left")
    lengths = ((ids != pad_token_id).cumsum(1) > 0).sum(1).tolist()
    if 0 in lengths:
        raise ValueError(f"sequence {lengths.index(0)} has nothing but padding")
    ids = ids[:, -max(lengths) :].contiguous()
    mask = (ids != pad_token_id).long()
    if not individual_kv_caches or any(cache is None for cache in individual_kv_caches):
        return ids, mask, None

    rows = [_tensors(cache) for cache in individual_kv_caches]
    if len(rows) != len(sequences):
        raise ValueError(f"there are {len(rows)} caches for {len(sequences)} sequences")
    ends = [len(sequence) - 1 for sequence in sequences]
    for i, (row, end) in enumerate(zip(rows, ends, strict=True)):
        if not row or any(tensor.shape[2] < end for tensor in row):
            raise ValueError(f"cache {i} is too short for a sequence of {end + 1} tokens")
    counts = [length - 1 for length in lengths]
    kv = [_gather(sources, ends, counts) for sources in zip(*rows, strict=True)]
    return ids, mask, _fill(type(individual_kv_caches[0])(), kv, max(counts))


def _gather(sources: Sequence[Tensor], ends: list[int], counts: list[int]) -> Tensor:
    """Into new storage, because the sources are views shared with rows outside this batch."""
    _, heads, _, size = sources[0].shape
    width = max(counts)
    batch = sources[0].new_empty(len(sources), heads, width, size)
    batch.narrow(2, 0, width - min(counts)).zero_()
    for i, (source, end, count) in enumerate(zip(sources, ends, counts, strict=True)):
        batch[i, :, width - count :] = source[0, :, end - count : end]
    return batch


def _spans(begins: Tensor, ends: Tensor, width: int) -> Tensor:
    columns = torch.arange(width, device=begins.device)
    return (columns >= begins[:, None]) & (columns < ends[:, None])


def _tensors(cache: Any) -> list[Tensor]:
    if not hasattr(cache, "key_cache"):
        raise TypeError(
            f"expected a DynamicCache of transformers 4.51, not a {type(cache).__name__} without key_cache; "
            "on transformers 5, use batchspec.realign_cache"
        )
    return [*cache.key_cache, *cache.value_cache]


def _fill(cache: Any, kv: list[Tensor], width: int) -> Any:
    cache.key_cache, cache.value_cache = kv[: len(kv) // 2], kv[len(kv) // 2 :]
    cache._seen_tokens = width
    return cache
