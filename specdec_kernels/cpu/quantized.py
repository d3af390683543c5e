"""The C++ kernels for quantised weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec_kernels.cpu.paths import DTYPE_CODES, native
from specdec_kernels.quantized_weights import GROUP, Layer, Norm, QuantizedWeight

PATHS = ("portable", "avx2", "avx512", "avx512_vnni")  # numbered as in `quantized/api.h`
path: int = native.best_quantized_path()  # this processor also has every path before it


def pack(codes: Tensor, weight: QuantizedWeight, start: int) -> None:
    native.pack_codes(codes.data_ptr(), start, len(codes), _weight_fields(weight), torch.get_num_threads())


def fit(values: Tensor, bits: int) -> Tensor:
    scales = values.new_empty(values.shape[:2], dtype=torch.float32)
    native.fit_groups(_rounding_fields(values, bits, scales), path, torch.get_num_threads())
    return scales


def encode(values: Tensor, bits: int, scales: Tensor) -> Tensor:
    codes = torch.empty_like(values, dtype=torch.uint8)
    native.encode_groups(
        _rounding_fields(values, bits, scales), codes.data_ptr(), path, torch.get_num_threads()
    )
    return codes


def dequantize(weight: QuantizedWeight, rows: Tensor) -> Tensor:
    out = weight.column_scales.new_empty((len(rows), weight.depth))
    native.dequantize(
        _weight_fields(weight), rows.data_ptr(), len(rows), out.data_ptr(), torch.get_num_threads()
    )
    return out


def linear(x: Tensor, weight: QuantizedWeight) -> Tensor:
    fields, out = _weight_fields(weight), x.new_empty([*x.shape[:-1], weight.columns])
    rows, dtype = x.numel() // weight.depth, DTYPE_CODES[x.dtype]
    native.quantized_linear(x.data_ptr(), rows, fields, out.data_ptr(), dtype, path, torch.get_num_threads())
    return out


def checksum(data: Tensor) -> int:
    result: int = native.checksum(data.data_ptr(), data.nbytes, torch.get_num_threads())
    return result


class Stack:
    def __init__(self, layers: list[Layer], norm: Norm, head: QuantizedWeight) -> None:
        self._tensors = layers, norm, head  # the native object has only their addresses
        self._native = native.Stack(
            list(map(_layer_fields, layers)), _norm_fields(norm), _weight_fields(head)
        )
        self._vocab_size, self._num_states = head.columns, len(layers) + 1

    def run(
        self,
        embeddings: Tensor,
        rotations: Tensor,
        pages: list[Tensor],
        table: Tensor,
        logits_indices: Tensor,
        hidden_states: Sequence[int],
    ) -> tuple[Tensor, ...]:
        logits = rotations.new_empty((logits_indices.shape[0], self._vocab_size))
        states = {number: torch.empty_like(embeddings) for number in hidden_states}
        self._native.run(
            *(embeddings.data_ptr(), rotations.data_ptr(), [tensor.data_ptr() for tensor in pages]),
            *(table.data_ptr(), logits_indices.data_ptr(), logits.data_ptr()),
            [_address(states.get(number)) for number in range(self._num_states)],
            *(rotations.shape[0], rotations.shape[2], pages[0].shape[0], *table.shape, logits.shape[0]),
            *(DTYPE_CODES[embeddings.dtype], DTYPE_CODES[pages[0].dtype], path, torch.get_num_threads()),
        )
        return logits, *(states[number] for number in hidden_states)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _weight_fields(weight: QuantizedWeight) -> tuple[int, ...]:
    *tensors, depth, format = weight
    sizes = weight.columns, depth, format.bits, format.span(depth)
    return *map(_address, tensors), *sizes, bool(format.offsets), format.group == GROUP // 2


def _rounding_fields(values: Tensor, bits: int, scales: Tensor) -> tuple[int, ...]:
    return (
        values.data_ptr(),
        scales.data_ptr(),
        scales.numel(),
        values.shape[2],
        bits,
        DTYPE_CODES[values.dtype],
    )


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
