"""From GGUF's blocks to codes and scales. The layouts are ggml's, as the `gguf` package decodes them."""

from collections.abc import Callable, Iterator

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from batchspec.checkpoints.gguf_file import GgufTensor
from batchspec.checkpoints.stored import CodedMatrix, Codes, FloatMatrix
from batchspec.model.weights.packed import slices
from specdec_kernels.quantized_weights import Format

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}


def matrix_of(tensor: GgufTensor, rows: np.ndarray) -> CodedMatrix | FloatMatrix:
    """The matrix of some rows of a tensor, in that order."""
    shape = len(rows), tensor.shape[-1]

    def raw() -> Iterator[tuple[range, np.ndarray]]:
        for some in slices(shape):
            wanted = rows[some.start : some.stop]
            first, last = int(wanted.min()), int(wanted.max())
            yield some, tensor.read(first, last + 1)[wanted - first]

    def values(dtype: torch.dtype) -> Tensor:
        out = torch.empty(shape, dtype=dtype, device="cpu")
        for some, data in raw():
            out[some.start : some.stop] = _floats(tensor, data)
        return out

    def codes() -> Iterator[Codes]:
        for _, data in raw():
            blocks = torch.from_numpy(data).view(-1, gguf.GGML_QUANT_SIZES[tensor.type][1])
            parts = (part if part is None else part.reshape(len(data), -1) for part in unpack(blocks))
            yield Codes._make(parts)

    if tensor.type not in _BLOCKS:
        return FloatMatrix(shape, values, None if tensor.type in FLOATS else tensor.type.name)
    format, unpack = _BLOCKS[tensor.type]
    return CodedMatrix(f"{tensor.name} in {tensor.path}", shape, format, codes)


def vector_of(tensor: GgufTensor) -> Tensor:
    return _floats(tensor, tensor.read(0, 1))[0]


def _floats(tensor: GgufTensor, data: np.ndarray) -> Tensor:
    if tensor.type in FLOATS:
        values = torch.from_numpy(data).view(FLOATS[tensor.type])
    else:
        try:
            values = torch.from_numpy(gguf.dequantize(data, tensor.type))
        except NotImplementedError:
            kind = tensor.type.name
            raise ValueError(
                f"{tensor.path} has {kind} tensors, which the gguf package cannot read"
            ) from None
    if not values.isfinite().all():
        raise ValueError(f"{tensor.name} in {tensor.path} is damaged: it has values that are not finite")
    return values


# Each of these takes uint8 `[blocks, bytes]`.


def _half(blocks: Tensor, start: int) -> Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16)


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Cuts bytes into fields. Each `run` of bytes gives all its lowest fields, and then all the next."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([runs >> shift for shift in range(0, 8, bits)], 2).flatten(1) & ((1 << bits) - 1)


def _q4_0(blocks: Tensor) -> Codes:
    return Codes(_fields(blocks[:, 2:], 4, 16), _half(blocks, 0))


def _q5_0(blocks: Tensor) -> Codes:
    high = torch.from_numpy(np.unpackbits(blocks[:, 2:6].numpy(), axis=1, bitorder="little"))
    return Codes(_fields(blocks[:, 6:], 4, 16) | high << 4, _half(blocks, 0))


def _q8_0(blocks: Tensor) -> Codes:
    return Codes(blocks[:, 2:] ^ 128, _half(blocks, 0))


def _q4_k(blocks: Tensor) -> Codes:
    """Eight scales and eight minima of 6 bits: four of each are whole, and the others lie in what is left."""
    first, last = blocks[:, 4:12].unflatten(1, (2, 4)), _fields(blocks[:, 12:16], 4, 4).unflatten(1, (2, 4))
    scales, minima = torch.cat([first & 63, last | first >> 6 << 4], 2).to(torch.int8).unbind(1)
    return Codes(_fields(blocks[:, -128:], 4, 32), _half(blocks, 0), -_half(blocks, 2), scales, minima)


def _q5_k(blocks: Tensor) -> Codes:
    low = _q4_k(blocks)
    return low._replace(codes=low.codes | _fields(blocks[:, 16:48], 1, 32) << 4)


def _q6_k(blocks: Tensor) -> Codes:
    codes = _fields(blocks[:, :128], 4, 64) | _fields(blocks[:, 128:192], 2, 32) << 4
    return Codes(codes, _half(blocks, 208), None, blocks[:, 192:208].view(torch.int8))


_BLOCKS: dict[Type, tuple[Format, Callable[[Tensor], Codes]]] = {
    Type.Q4_0: (Format(4, 32), _q4_0),
    Type.Q5_0: (Format(5, 32), _q5_0),
    Type.Q8_0: (Format(8, 32), _q8_0),
    Type.Q4_K: (Format(4, 32, offsets=True, multipliers=True), _q4_k),
    Type.Q5_K: (Format(5, 32, offsets=True, multipliers=True), _q5_k),
    Type.Q6_K: (Format(6, 16, multipliers=True), _q6_k),
}
