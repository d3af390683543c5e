"""The C++ products with int8 weights."""

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import DTYPE_CODES, native
from specdec_kernels.int8_weights import Int8Weight, Layer, Norm, codes_shape

PATHS = ("portable", "avx2", "avx512", "avx512_vnni")  # numbered as in `int8/api.h`
path: int = native.best_int8_path()  # this processor also has every path before it


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    codes = matrix.new_empty(codes_shape(*matrix.shape), dtype=torch.uint8)
    scales = matrix.new_empty(len(matrix), dtype=torch.float32)
    fields = _weight_fields(Int8Weight(codes, scales, None, matrix.shape[1]))
    native.quantize(matrix.data_ptr(), fields, DTYPE_CODES[matrix.dtype], path, torch.get_num_threads())
    return codes, scales


def linear(x: Tensor, weight: Int8Weight) -> Tensor:
    fields = _weight_fields(weight)
    out = x.new_empty([*x.shape[:-1], fields[3]])
    rows, dtype = x.numel() // weight.depth, DTYPE_CODES[x.dtype]
    native.int8_linear(x.data_ptr(), rows, fields, out.data_ptr(), dtype, path, torch.get_num_threads())
    return out


def checksum(data: Tensor) -> int:
    result: int = native.checksum(data.data_ptr(), data.nbytes, torch.get_num_threads())
    return result


class Stack:
    def __init__(self, layers: list[Layer], norm: Norm, head: Int8Weight) -> None:
        self._tensors = layers, norm, head  # the native object has only their addresses
        self._native = native.Stack(
            list(map(_layer_fields, layers)), _norm_fields(norm), _weight_fields(head)
        )
        self._vocab_size = len(head.scales)

    def run(
        self, embeddings: Tensor, rotations: Tensor, pages: list[Tensor], table: Tensor, picks: Tensor
    ) -> Tensor:
        logits = rotations.new_empty((picks.shape[0], self._vocab_size))
        self._native.run(
            *(embeddings.data_ptr(), rotations.data_ptr(), [tensor.data_ptr() for tensor in pages]),
            *(table.data_ptr(), picks.data_ptr(), logits.data_ptr()),
            *(rotations.shape[0], rotations.shape[2], pages[0].shape[0], *table.shape, picks.shape[0]),
            *(DTYPE_CODES[embeddings.dtype], path, torch.get_num_threads()),
        )
        return logits


def _weight_fields(weight: Int8Weight) -> tuple[int, ...]:
    codes, scales, bias, depth = weight
    return codes.data_ptr(), scales.data_ptr(), 0 if bias is None else bias.data_ptr(), scales.numel(), depth


def _norm_fields(norm: Norm | None) -> tuple[int, float]:
    return (0, 0.0) if norm is None else (norm.weight.data_ptr(), norm.epsilon)


def _layer_fields(layer: Layer) -> tuple[object, ...]:
    norms = layer.attention_norm, layer.query_norm, layer.key_norm, layer.mlp_norm
    lists = layer.query_key_value, [layer.output], layer.gate_up, [layer.down]
    return (
        list(map(_norm_fields, norms)),
        [list(map(_weight_fields, weights)) for weights in lists],
        *(layer.query_heads, layer.heads, layer.dim, layer.window, layer.scale),
    )
