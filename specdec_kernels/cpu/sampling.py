"""The C++ sampling."""

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import native
from specdec_kernels.cpu.realign import INFINITY_BITS, strided
from specdec_kernels.reference import sampling as reference


def gumbel_argmax(scores: Tensor, keys: Tensor, greedy: Tensor) -> Tensor:
    tokens = keys.new_empty(keys.shape)
    address, *strides = strided(scores)
    undecided = native.gumbel_argmax(
        *(address, scores.shape, strides, scores.element_size(), INFINITY_BITS[scores.dtype]),
        *(strided(keys), strided(greedy), tokens.data_ptr(), torch.get_num_threads()),
    )
    # Where the two best are so close that the last bits of torch's logarithms decide, torch must.
    for index in undecided:
        row, position = divmod(index, keys.shape[1])
        one = slice(row, row + 1), slice(position, position + 1)
        tokens[one] = reference.gumbel_argmax(scores[one], keys[one], greedy[one])
    return tokens


def keep_top_k(scores: Tensor, counts: Tensor) -> None:
    native.keep_top_k(scores.data_ptr(), *scores.shape, counts.data_ptr(), torch.get_num_threads())


def drop_tail(scores: Tensor, shares: Tensor) -> None:
    bits = reference.mass_bits(scores.shape[1])
    native.drop_tail(scores.data_ptr(), *scores.shape, shares.data_ptr(), bits, torch.get_num_threads())
