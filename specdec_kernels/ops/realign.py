"""Compaction of a ragged batch: of its KV cache in place, and of its ids, mask and positions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import (
    as_int,
    by_device,
    check_backend,
    check_cache,
    check_memory,
    check_tensor,
)
from specdec_kernels.ops.library import define
from specdec_kernels.transfer import upload


class Realigned(NamedTuple):
    kv: list[Tensor]
    attention_mask: Tensor
    position_ids: Tensor


class Rebuilt(NamedTuple):
    input_ids: Tensor
    attention_mask: Tensor
    position_ids: Tensor


def realign(
    kv: Sequence[Tensor],
    keep: Tensor,
    backend: str = "auto",
    *,
    width: int | None = None,
    start: int | None = None,
) -> Realigned:
    """Pack each row's live slots to the right of a common width, in place, with zeros to their left.

    Args:
        kv: `[B, H, S, D]` tensors. H, D, dtype and device may differ between them.
        keep: `[B, S]`, nonzero for live slots; on the CPU or on the device of one of the tensors.
        width: W, at least the largest count of live slots, which is the default. With it nothing waits for
            the device, so a `keep` on a GPU goes unchecked: a row with too many keeps its last W.
        start: the column where the result begins. The default moves the fewest bytes, or is 0 where finding
            that out would wait for the device or break a compiled graph.

    Returns:
        `[B, H, W, D]` views of `kv`, and the int64 `[B, W]` mask and positions on the device of `keep`.
    """
    check_backend(backend)
    tensors = check_cache(kv)
    check_tensor("keep", keep, "B, S")
    if width is None or (start is None and keep.is_cpu and not torch.compiler.is_compiling()):
        live = _on_host(keep)
        width = _largest_count(live) if width is None else width
        start = _cheapest_start(live, as_int(width)) if start is None else start
    width, start = as_int(width), 0 if start is None else as_int(start)
    mask, positions = _realign_op(tensors, keep, width, start, backend)
    return Realigned([tensor.narrow(2, start, width) for tensor in tensors], mask, positions)


def rebuild(
    input_ids: Tensor, keep: Tensor, pad_token_id: int, backend: str = "auto", *, width: int | None = None
) -> Rebuilt:
    """Left-pad the live tokens of int64 `[B, S]` ids into new ids, mask and positions, in one pass.

    `keep` and `width` are as in `realign`, but `keep` is on the device of the ids.
    """
    check_backend(backend)
    check_tensor("input_ids", input_ids, "B, S")
    check_tensor("keep", keep, "B, S")
    width = _largest_count(_on_host(keep)) if width is None else as_int(width)
    return Rebuilt(*_rebuild_op(input_ids, keep, as_int(pad_token_id), width, backend))


def _on_host(keep: Tensor) -> np.ndarray:
    if not torch.compiler.is_compiling():
        check_memory("keep", keep)
    live: np.ndarray = keep.detach().cpu().bool().numpy()
    return live


def _largest_count(live: np.ndarray) -> int:
    return int(live.sum(1).max(initial=0))


def _cheapest_start(live: np.ndarray, width: int) -> int:
    """Each live slot stays where it is for exactly one start. Take the start that most slots vote for."""
    rank = live.cumsum(1)
    votes = (np.arange(live.shape[1]) - (width - rank[:, -1:] + rank - 1))[live]
    votes = votes[(votes >= 0) & (votes <= live.shape[1] - width)]
    return int(np.bincount(votes, minlength=1).argmax())


def _checked_keep(keep: Tensor, width: int, start: int) -> Tensor:
    """`keep` in a dtype in which a value is zero only if all its bytes are."""
    if width < 0 or start < 0 or start + width > keep.shape[1]:
        raise ValueError(f"width {width} from column {start} does not fit in {keep.shape[1]} slots")
    if keep.shape[1] >= 2**31 - 2**16:  # plans are int32, and kernels step past the end by up to a tile
        raise ValueError(f"rows of {keep.shape[1]} slots are too long")
    if keep.is_cpu and (count := _largest_count(_on_host(keep))) > width:
        raise ValueError(f"width is {width}, but a row has {count} live slots")
    return keep != 0 if keep.is_floating_point() or keep.is_complex() else keep


def _realign(kv: list[Tensor], keep: Tensor, width: int, start: int, backend: str) -> tuple[Tensor, Tensor]:
    if kv and kv[0].shape[::2] != keep.shape:
        raise ValueError(f"keep must have shape [B, S] = {list(kv[0].shape[::2])}, not {list(keep.shape)}")
    if kv and not keep.is_cpu and all(tensor.device != keep.device for tensor in kv):
        raise ValueError(f"keep is on {keep.device}, but kv is on {kv[0].device}")
    keep = _checked_keep(keep, width, start)
    groups = by_device(kv)
    movers = {device: select(backend, "realign", device) for device in groups}
    planner = movers.get(keep.device) or select("auto" if groups else backend, "realign", keep.device)

    plan, mask, positions, _ = planner.plan_slots(keep, width, start, None, 0)
    # Before any move: a copy can fail, and one that follows a move would make the next device wait for it.
    plans = {device: upload(plan, device) for device in groups}
    for device, tensors in groups.items():
        movers[device].move_slots(tensors, plans[device], start)
    torch.autograd.graph.increment_version(kv)
    return mask, positions


def _rebuild(
    input_ids: Tensor, keep: Tensor, pad_token_id: int, width: int, backend: str
) -> tuple[Tensor, Tensor, Tensor]:
    if input_ids.dtype != torch.int64:
        raise TypeError(f"input_ids must be int64, not {input_ids.dtype}")
    if input_ids.shape != keep.shape or input_ids.device != keep.device:
        raise ValueError(
            f"input_ids is {list(input_ids.shape)} on {input_ids.device}, "
            f"but keep is {list(keep.shape)} on {keep.device}"
        )
    keep = _checked_keep(keep, width, 0)
    kernels = select(backend, "realign", keep.device)
    _, mask, positions, ids = kernels.plan_slots(keep, width, 0, input_ids, pad_token_id)
    return ids, mask, positions


def _outputs(keep: Tensor, width: int, count: int) -> tuple[Tensor, ...]:
    return tuple(keep.new_empty((keep.shape[0], width), dtype=torch.int64) for _ in range(count))


_realign_op = define(
    "realign_(Tensor(a!)[] kv, Tensor keep, SymInt width, SymInt start, str backend) -> (Tensor, Tensor)",
    _realign,
    lambda kv, keep, width, start, backend: _outputs(keep, width, 2),
    bytewise=True,
)
_rebuild_op = define(
    "rebuild(Tensor ids, Tensor keep, int pad, SymInt width, str backend) -> (Tensor, Tensor, Tensor)",
    _rebuild,
    lambda ids, keep, pad, width, backend: _outputs(keep, width, 3),
    bytewise=True,
)
