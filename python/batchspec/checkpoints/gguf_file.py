"""A GGUF file's metadata, and its tensors' bytes.

`gguf.GGUFReader` takes seconds and hundreds of megabytes for a vocabulary, and its memory map would count
the whole file against the process. So the header is read here, and tensors are read in slices.
"""

import itertools
import math
import os
import struct
from collections.abc import Sequence
from typing import Any, BinaryIO, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

_SCALARS = {
    GGUFValueType[name]: struct.Struct(f"<{code}")
    for name, code in zip(
        (
            "UINT8",
            "INT8",
            "UINT16",
            "INT16",
            "UINT32",
            "INT32",
            "UINT64",
            "INT64",
            "FLOAT32",
            "FLOAT64",
            "BOOL",
        ),
        "BbHhIiQqfd?",
        strict=True,
    )
}


class GgufTensor(NamedTuple):
    path: str
    name: str
    shape: tuple[int, ...]  # in torch's order
    type: GGMLQuantizationType
    offset: int

    @property
    def row_bytes(self) -> int:
        values, size = gguf.GGML_QUANT_SIZES[self.type]
        return int(self.shape[-1] // values * size)

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.shape[:-1]) * self.row_bytes

    def read(self, start: int, stop: int) -> np.ndarray:
        """The uint8 `[n, row_bytes]` of some rows, which are counted through all leading dimensions."""
        size = self.row_bytes
        data = np.fromfile(self.path, np.uint8, (stop - start) * size, offset=self.offset + start * size)
        return data.reshape(stop - start, size)


def read_gguf(paths: Sequence[str]) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    """The metadata and the tensors of a model's files. Raises `ValueError` if one is cut or damaged."""
    headers = [_read(path) for path in paths]
    return headers[0][0], {tensor.name: tensor for _, tensors in headers for tensor in tensors}


def _read(path: str) -> tuple[dict[str, Any], list[GgufTensor]]:
    with open(path, "rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError(f"{path} is not a GGUF file: it does not begin with those letters")
        header = _Header(file)
        try:
            metadata, tensors = header.read(path)
        except EOFError:
            raise ValueError(f"{path} is cut short or damaged: its header runs past its end") from None
        except (ValueError, TypeError, RecursionError) as error:
            raise ValueError(f"{path} is damaged, or too new for the gguf package: {error}") from error
    tensors.sort(key=lambda tensor: tensor.offset)
    for before, after in itertools.pairwise(tensors):
        if before.end > after.offset:
            raise ValueError(f"{path} is damaged: its tensors {before.name} and {after.name} overlap")
    if tensors and tensors[-1].end > header.size:
        raise ValueError(f"{path} is cut short: it has {header.size:,} of {tensors[-1].end:,} bytes")
    return metadata, tensors


class _Header:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, os.fstat(file.fileno()).st_size
        self._left = self.size - file.tell()

    def read(self, path: str) -> tuple[dict[str, Any], list[GgufTensor]]:
        version, num_tensors, num_fields = struct.unpack("<IQQ", self._take(20))
        if version not in (2, 3):
            raise ValueError(f"its version is {version}, and only 2 and 3 are read, in little-endian")
        self._require(num_tensors + num_fields)
        metadata = {self._string(): self._value(self._integer(4)) for _ in range(num_fields)}
        tensors = [self._tensor(path) for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment") or gguf.GGUF_DEFAULT_ALIGNMENT
        if any(tensor.offset % alignment for tensor in tensors):
            raise ValueError("a tensor is not aligned")
        start = -(-self._file.tell() // alignment) * alignment
        return metadata, [tensor._replace(offset=start + tensor.offset) for tensor in tensors]

    def _tensor(self, path: str) -> GgufTensor:
        name, dims = self._string(), self._integer(4)
        shape = tuple(np.frombuffer(self._take(8 * dims), "<u8")[::-1].tolist())
        kind = GGMLQuantizationType(self._integer(4))
        if not 0 < dims <= 4 or 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            raise ValueError(f"{name:.80} cannot be {list(shape[:5])} of {kind.name}")
        return GgufTensor(path, name, shape, kind, self._integer(8))

    def _value(self, number: int) -> Any:
        if (kind := GGUFValueType(number)) in _SCALARS:
            return _SCALARS[kind].unpack(self._take(_SCALARS[kind].size))[0]
        if kind == GGUFValueType.STRING:
            return self._string()
        kind, count = GGUFValueType(self._integer(4)), self._integer(8)
        if kind in _SCALARS:
            return np.frombuffer(self._take(count * _SCALARS[kind].size), _SCALARS[kind].format).tolist()
        self._require(8 * count)
        return [self._value(kind) for _ in range(count)]

    def _string(self) -> str:
        return self._take(self._integer(8)).decode()

    def _integer(self, size: int) -> int:
        return int.from_bytes(self._take(size), "little")

    def _take(self, size: int) -> bytes:
        self._require(size)
        self._left -= size
        return self._file.read(size)

    def _require(self, size: int) -> None:
        if size > self._left:
            raise EOFError
