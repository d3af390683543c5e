"""The ops on recurrent state. Backends give the same bits, but for the order of the sums in `scan`."""

import torch
from torch import Tensor


@torch.no_grad()
def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, journal: Tensor, table: Tensor
) -> Tensor:
    out, width = torch.zeros_like(x), weight.shape[1]
    for first, new, slot, firm, pending in table.tolist():
        if not new:
            continue
        own = x[first : first + new]
        history = torch.cat([state[slot], journal[slot, :pending], own])
        total = torch.zeros_like(own, dtype=torch.float32)
        for tap in range(width):
            total += history[pending + tap :][:new].float() * weight[:, tap].float()
        out[first : first + new] = total if bias is None else total + bias.float()
        state[slot] = history[firm : firm + width - 1]
        journal[slot, pending : pending + new - firm] = own[firm:]
    return out


@torch.no_grad()
def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    decay: Tensor,
    beta: Tensor | None,
    state: Tensor,
    journal: Tensor,
    table: Tensor,
) -> Tensor:
    out, key_heads = torch.zeros_like(value), key.shape[1]

    def read(matrices: Tensor, vectors: Tensor) -> Tensor:
        return (matrices * vectors.repeat_interleave(len(matrices) // key_heads, 0)[..., None]).sum(1)

    for first, new, slot, firm, pending in table.tolist():
        if not new:
            continue
        current = state[slot]
        for entry in journal[slot, :pending]:
            current = _apply(current, entry, key_heads)
        for step, token in enumerate(range(first, first + new)):
            write = value[token]
            if beta is not None:
                write = (write - read(current, key[token]) * decay[token, :, None]) * beta[token, :, None]
            entry = torch.cat([write.flatten(), key[token].flatten(), decay[token]])
            current = _apply(current, entry, key_heads)
            out[token] = read(current, query[token])
            if step < firm:
                state[slot] = current
            else:
                journal[slot, pending + step - firm] = entry
    return out


@torch.no_grad()
def shift(states: Tensor, journals: Tensor, table: Tensor) -> None:
    """Rolls back convolutions. `table` is int32 `[R, 2]`: a slot, and how many of its entries are kept."""
    for slot, count in table.tolist():
        states[:, slot] = torch.cat([states[:, slot], journals[:, slot, :count]], 1)[:, count:]


@torch.no_grad()
def replay(states: Tensor, journals: Tensor, key_heads: int, table: Tensor) -> None:
    """Rolls back scans, with the same kind of table."""
    for slot, count in table.tolist():
        for step in range(count):
            states[:, slot] = _apply(states[:, slot], journals[:, slot, step], key_heads)


def _apply(matrices: Tensor, entry: Tensor, key_heads: int) -> Tensor:
    """Two products and a sum, each rounded."""
    heads, key_dim, value_dim = matrices.shape[-3:]
    write, key, decay = entry.split([heads * value_dim, key_heads * key_dim, heads], -1)
    key = key.unflatten(-1, (key_heads, key_dim, 1)).repeat_interleave(heads // key_heads, -3)
    return matrices * decay[..., None, None] + key * write.unflatten(-1, (heads, 1, value_dim))
