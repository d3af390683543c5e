"""The ops on recurrent state. A program owns some channels, or some columns of a head, of one row.

So no program reads what another writes. Within one, a barrier stands between reading a state and writing it:
Triton does not promise that the same thread handles an element in each access.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec_kernels.triton.products import aligned, narrow, times

_CHANNELS, _TOKENS = 256, 8  # the tile of a convolution
_ELEMENTS = 4096  # of a head's matrix in a program's registers


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor, journal: Tensor, table: Tensor
) -> Tensor:
    out, (channels, width) = torch.zeros_like(x), weight.shape
    if len(table) and out.numel():
        with torch.cuda.device_of(x):
            _convolve[(len(table), triton.cdiv(channels, _CHANNELS))](
                *(x, weight, bias, state, journal, out, table, journal.shape[1], channels, width),
                *(triton.next_power_of_2(width), _TOKENS, _CHANNELS),
                enable_fp_fusion=False,
            )
    return out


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
    out, (heads, key_dim, value_dim) = torch.zeros_like(value), state.shape[1:]
    lines, columns = _tile(key_dim, value_dim)
    if len(table) and len(out):
        with torch.cuda.device_of(value):
            _scan[(len(table), heads, triton.cdiv(value_dim, columns))](
                *(aligned(query), aligned(key), aligned(value), decay, beta, state, journal, out, table),
                *(journal.shape[1], key.shape[1], heads, key_dim, value_dim, lines, columns),
                enable_fp_fusion=False,
            )
    return out


def shift(states: Tensor, journals: Tensor, table: Tensor) -> None:
    layers, slots, length, channels = states.shape
    if len(table) and states.numel():
        with torch.cuda.device_of(states):
            _shift[(len(table), layers, triton.cdiv(channels, _CHANNELS))](
                *(states, journals, table, slots, journals.shape[2], channels, length),
                *(triton.next_power_of_2(length), _CHANNELS),
                num_warps=2,
                enable_fp_fusion=False,
            )


def replay(states: Tensor, journals: Tensor, key_heads: int, table: Tensor) -> None:
    layers, slots, heads, key_dim, value_dim = states.shape
    lines, columns = _tile(key_dim, value_dim)
    if len(table) and layers:
        with torch.cuda.device_of(states):
            _replay[(len(table), layers, heads * triton.cdiv(value_dim, columns))](
                *(states, journals, table, slots, journals.shape[2]),
                *(key_heads, heads, key_dim, value_dim, lines, columns),
                enable_fp_fusion=False,
            )


def _tile(key_dim: int, value_dim: int) -> tuple[int, int]:
    lines = triton.next_power_of_2(key_dim)
    return lines, min(triton.next_power_of_2(value_dim), max(1, _ELEMENTS // lines))


@triton.jit
def _read_row(table: tl.tensor) -> tl.tuple:
    row = table + 5 * tl.program_id(0)
    first, slot = tl.load(row).to(tl.int64), tl.load(row + 2).to(tl.int64)
    return first, tl.load(row + 1), slot, tl.load(row + 3), tl.load(row + 4)


@triton.jit
def _history(
    state: tl.tensor,
    journal: tl.tensor,
    x: tl.tensor,
    places: tl.tensor,
    pending: tl.tensor,
    wanted: tl.tensor,
    C: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tl.tensor:
    """A row's inputs by their place: first its state, then its journal, then its new tokens."""
    places = places.to(tl.int64)
    past = places - LENGTH
    oldest = tl.load(state + places * C, wanted & (past < 0), 0.0)
    drafted = tl.load(journal + past * C, wanted & (past >= 0) & (past < pending), 0.0)
    newest = tl.load(x + (past - pending) * C, wanted & (past >= pending), 0.0)
    return tl.where(past < 0, oldest, tl.where(past < pending, drafted, newest))


@triton.jit(do_not_specialize=["depth"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    depth: tl.tensor,
    C: tl.constexpr,
    W: tl.constexpr,
    PLACES: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    first, new, slot, firm, pending = _read_row(table)
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    exists = channel < C
    x += first * C + channel
    out += first * C + channel
    state += slot * (W - 1) * C + channel
    journal += slot * depth * C + channel

    done = 0
    while done < new:
        token = (done + tl.arange(0, TOKENS)).to(tl.int64)[:, None]
        inside = exists & (token < new)
        total = tl.zeros((TOKENS, CHANNELS), tl.float32)
        for tap in tl.static_range(W):
            inputs = _history(state, journal, x, pending + token + tap, pending, inside, C, W - 1)
            taps = tl.load(weight + channel * W + tap, exists, 0.0)
            total += times(inputs.to(tl.float32), taps.to(tl.float32))
        if bias is not None:
            total += tl.load(bias + channel, exists, 0.0).to(tl.float32)
        tl.store(out + token * C, narrow(total, out.dtype.element_ty), inside)
        drafts = inside & (token >= firm)  # their entries lie past those that are read
        tl.store(journal + (pending + token - firm) * C, tl.load(x + token * C, drafts, 0.0), drafts)
        done += TOKENS

    if (new > 0) & (firm > 0):
        place = tl.arange(0, PLACES)[:, None]
        held = exists & (place < W - 1)
        last = _history(state, journal, x, firm + place, pending, held, C, W - 1)
        tl.debug_barrier()
        tl.store(state + place * C, last, held)


@triton.jit(do_not_specialize=["slots", "depth"])
def _shift(
    states: tl.tensor,
    journals: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
    C: tl.constexpr,
    LENGTH: tl.constexpr,
    PLACES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = table + 2 * tl.program_id(0)
    slot, count = tl.program_id(1).to(tl.int64) * slots + tl.load(row), tl.load(row + 1)
    channel = (tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    place = tl.arange(0, PLACES)[:, None]
    held = (channel < C) & (place < LENGTH)
    state, journal = states + slot * LENGTH * C + channel, journals + slot * depth * C + channel
    last = _history(state, journal, journal, count + place, count, held, C, LENGTH)
    tl.debug_barrier()
    tl.store(state + place * C, last, held)


@triton.jit
def _apply(
    matrix: tl.tensor,
    entry: tl.tensor,
    count: tl.tensor,
    head: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
    G: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """The matrix after `count` entries of a journal."""
    done = 0
    while done < count:
        write = tl.load(entry + head * V + column, column < V, 0.0)
        key = tl.load(entry + H * V + head // (H // G) * K + line, line < K, 0.0)
        matrix = times(matrix, tl.load(entry + H * V + G * K + head)) + times(key[:, None], write[None, :])
        entry += H * V + G * K + H
        done += 1
    return matrix


@triton.jit(
    do_not_specialize=["depth"], do_not_specialize_on_alignment=["decays", "betas", "journal", "table"]
)
def _scan(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    decays: tl.tensor,
    betas: tl.tensor,
    state: tl.tensor,
    journal: tl.tensor,
    out: tl.tensor,
    table: tl.tensor,
    depth: tl.tensor,
    G: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ENTRY: tl.constexpr = H * V + G * K + H
    first, new, slot, firm, pending = _read_row(table)
    if new > 0:
        head, band = tl.program_id(1), tl.program_id(2)
        line, column = tl.arange(0, LINES), band * COLUMNS + tl.arange(0, COLUMNS)
        inside = (line < K)[:, None] & (column < V)[None, :]
        held = state + ((slot * H + head) * K + line[:, None]) * V + column[None, :]
        journal += slot * depth * ENTRY
        matrix = _apply(tl.load(held, inside, 0.0), journal, pending, head, line, column, G, H, K, V)
        tl.debug_barrier()

        step = 0
        while step < new:
            own, shared = (first + step) * H + head, ((first + step) * G + head // (H // G)) * K + line
            key, decay = tl.load(keys + shared, line < K, 0.0), tl.load(decays + own)
            query = tl.load(queries + shared, line < K, 0.0)
            write = tl.load(values + own * V + column, column < V, 0.0)
            if betas is not None:
                write = (write - times(tl.sum(times(matrix, key[:, None]), 0), decay)) * tl.load(betas + own)
            matrix = times(matrix, decay) + times(key[:, None], write[None, :])
            tl.store(out + own * V + column, tl.sum(times(matrix, query[:, None]), 0), column < V)
            if step + 1 == firm:
                tl.store(held, matrix, inside)
            if step >= firm:
                entry = journal + (pending + step - firm).to(tl.int64) * ENTRY
                tl.store(entry + head * V + column, write, column < V)
                if band == 0:
                    tl.store(entry + H * V + G * K + head, decay)
                    if head % (H // G) == 0:
                        tl.store(entry + H * V + head // (H // G) * K + line, key, line < K)
            step += 1


@triton.jit(do_not_specialize=["slots", "depth"])
def _replay(
    states: tl.tensor,
    journals: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    depth: tl.tensor,
    G: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = table + 2 * tl.program_id(0)
    slot, count = tl.program_id(1).to(tl.int64) * slots + tl.load(row), tl.load(row + 1)
    head, band = tl.program_id(2) % H, tl.program_id(2) // H
    line, column = tl.arange(0, LINES), band * COLUMNS + tl.arange(0, COLUMNS)
    inside = (line < K)[:, None] & (column < V)[None, :]
    state = states + ((slot * H + head) * K + line[:, None]) * V + column[None, :]
    journal = journals + slot * depth * (H * V + G * K + H)
    matrix = _apply(tl.load(state, inside, 0.0), journal, count, head, line, column, G, H, K, V)
    tl.debug_barrier()
    tl.store(state, matrix, inside)
