"""The C++ ops on recurrent state."""

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import BEST_PATH, DTYPE_CODES, native


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    journal: Tensor,
    table: Tensor,
    *,
    path: int = BEST_PATH,
) -> Tensor:
    out = torch.zeros_like(x)
    native.convolve(
        *_addresses(x, weight, bias, state, journal, out, table),
        *(len(table), len(x), *journal.shape[:2], *weight.shape),
        *(DTYPE_CODES[x.dtype], path, torch.get_num_threads()),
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
    *,
    path: int = BEST_PATH,
) -> Tensor:
    out = torch.zeros_like(value)
    native.scan(
        *_addresses(query, key, value, decay, beta, state, journal, out, table),
        *(len(table), len(value), *journal.shape[:2], (key.shape[1], *state.shape[1:])),
        *(path, torch.get_num_threads()),
    )
    return out


def shift(states: Tensor, journals: Tensor, table: Tensor) -> None:
    native.shift_states(
        *_addresses(states, journals, table),
        *(len(table), *journals.shape[:3], states.shape[2], states.shape[3] * states.itemsize),
    )


def replay(states: Tensor, journals: Tensor, key_heads: int, table: Tensor, *, path: int = BEST_PATH) -> None:
    native.replay_states(
        *_addresses(states, journals, table),
        *(len(table), *journals.shape[:3], (key_heads, *states.shape[2:])),
        *(path, torch.get_num_threads()),
    )


def _addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
