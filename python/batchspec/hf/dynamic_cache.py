"""Realignment of a stock `DynamicCache`, for decoding loops written elsewhere."""

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from batchspec.errors import UnsupportedModelError
from specdec_kernels import realign
from specdec_kernels.ops.checks import by_device, check_cache, check_tensor
from specdec_kernels.transfer import upload


def realign_cache(
    cache: DynamicCache, keep: Tensor, backend: str = "auto"
) -> tuple[DynamicCache, Tensor, Tensor]:
    """Drop the dead slots of a cache and left-pad its rows to the longest, in place.

    A cache that would not come out right is refused before any of it changes.

    Args:
        cache: a `DynamicCache` of full-attention and sliding-window layers.
        keep: `[B, cache.get_seq_length()]`, nonzero for live slots and zero for padding and rejected drafts.

    Returns:
        The same cache, and the int64 `[B, W]` attention mask and positions of its slots, on the device of
        `keep`. W is the largest count of live slots.
    """
    check_tensor("keep", keep, "B, S")
    live = keep.detach().cpu() != 0  # the one wait for the device
    groups = _layers_by_slots_held(cache, live)
    tensors = {held: check_cache(_tensors(layers)) for held, layers in groups.items()}
    if len(groups) > 1:  # each call below refuses shared memory in its own group alone, and too late
        by_device([tensor[:, :, -1:] for group in tensors.values() for tensor in group])

    length = live.shape[1]
    results = {held: realign(kv, live[:, length - held :], backend) for held, kv in tensors.items()}
    _, mask, positions = results.get(length) or realign([], live)
    width = mask.shape[1]
    for held, layers in groups.items():
        kv = results[held].kv
        for layer, keys, values in zip(layers, kv[::2], kv[1::2], strict=True):
            if layer.is_sliding:  # its next update expects no more than the window's past
                extra = max(keys.shape[2] - (layer.sliding_window - 1), 0)
                keys, values = keys[:, :, extra:], values[:, :, extra:]
                layer.cumulative_length = width
            layer.keys, layer.values = keys, values
    return cache, upload(mask, keep.device), upload(positions, keep.device)


def _tensors(layers: list[DynamicLayer]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in (layer.keys, layer.values)]


def _layers_by_slots_held(cache: DynamicCache, live: Tensor) -> dict[int, list[DynamicLayer]]:
    """The layers that have entries. A sliding-window layer may hold only the last of the slots."""
    # Subclasses, of the cache and of its layers, exist to hold state that this would leave behind.
    if type(cache) is not DynamicCache:
        raise TypeError(f"cache must be a plain DynamicCache, not {type(cache).__name__}")
    if cache.offloading:
        raise ValueError("an offloading cache cannot be realigned: its layers may be in transit")
    groups: dict[int, list[DynamicLayer]] = {}
    for i, layer in enumerate(cache.layers):
        if type(layer).__name__ == "DummyLayer":  # stores nothing; transformers 5.17 has no such class
            continue
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer):
            raise UnsupportedModelError(
                f"layer {i} is a {type(layer).__name__}, whose state is not plain keys and values per token"
            )
        if layer.get_seq_length():
            shape = [len(layer.keys), layer.get_seq_length()]
            if shape != list(live.shape):
                raise ValueError(
                    f"keep must have shape [B, S] = {shape} of layer {i}, not {list(live.shape)}"
                )
            held = layer.keys.shape[-2]
            if held < live.shape[1]:
                _check_window(i, layer.sliding_window, held, live)
            groups.setdefault(held, []).append(layer)
    if not groups and live.shape[1]:
        raise ValueError(f"keep has {live.shape[1]} slots, but the cache is empty")
    return groups


def _check_window(index: int, window: int, held: int, live: Tensor) -> None:
    """Dropping a slot brings an older one back into the window, and the layer must still have it."""
    needed = torch.clamp(live.sum(1), max=window - 1)
    if (live[:, live.shape[1] - held :].sum(1) < needed).any():
        raise ValueError(
            f"layer {index} has a sliding window of {window} and has lost entries that are needed again; "
            "call cache.activate_past_recording() before the first forward, or use DynamicCache() without "
            "a config, which keeps every entry"
        )
