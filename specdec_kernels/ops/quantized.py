"""The product with a quantised weight, and the values of its rows. `packing` makes such weights."""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec_kernels.backends import select
from specdec_kernels.ops.checks import check_memory
from specdec_kernels.ops.library import define
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.quantized_weights import GROUP, PANEL, Format, QuantizedWeight, padded


def quantized_linear(x: Tensor, weight: QuantizedWeight, backend: str = "auto") -> Tensor:
    """`F.linear` of `[..., K]`, with each 32 inputs of a row rounded to 255 levels of their own.

    A group that an outlier coarsens is rounded twice. A row that is not finite gets NaN in every output, and
    leaves the other rows alone.
    """
    result: Tensor = _linear_op(x, *weight[:-1], *weight.format, backend)
    return result


def dequantize(weight: QuantizedWeight, rows: Tensor, backend: str = "auto") -> Tensor:
    """`F.embedding`: the fp32 `[..., K]` values of the rows that int64 `[...]` names."""
    result: Tensor = _dequantize_op(rows, *weight[:-1], *weight.format, backend)
    return result


class QuantizedLinear:
    """`quantized_linear` with a weight that is checked once, since the checks outlast a small product."""

    def __init__(self, weight: QuantizedWeight, backend: str = "auto") -> None:
        self._device = weight.codes.device
        self._weight, self._backend = check_weight(weight, self._device), backend
        self._kernels = select(backend, "quantized", self._device)

    def __call__(self, x: Tensor) -> Tensor:
        weight = self._weight
        if (
            torch.compiler.is_compiling()
            or x.shape[-1:] != (weight.depth,)
            or x.dtype not in DTYPES
            or x.device != self._device
        ):
            return quantized_linear(x, weight, self._backend)
        result: Tensor = self._kernels.linear(x.contiguous(), weight)
        return result


def checksum(tensor: Tensor, backend: str = "auto") -> int:
    """64 bits that follow a tensor's bytes. Unlike its version counter, they see writes through `.data`."""
    check_memory("the tensor", tensor)
    in_memory_order = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    data = in_memory_order.contiguous().view(-1).view(torch.uint8)
    result: int = select(backend, "quantized", tensor.device).checksum(data)
    return result


class Layout(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def layouts(columns: int, depth: int, format: Format) -> dict[str, Layout]:
    """The tensors that hold a weight's values, by field. Raises for a format that no kernel takes."""
    bits, group, offsets, multipliers = format
    if columns < 1 or depth < 1:
        raise ValueError(f"a weight must not be empty, as [{columns}, {depth}] is")
    if bits not in (4, 5, 6, 8):
        raise ValueError(f"codes must have 4, 5, 6 or 8 bits, not {bits}")
    if format != Format(6, 16, multipliers=True) and (group < 0 or group % GROUP):
        raise ValueError(
            f"a group must be a multiple of {GROUP} inputs, a whole row, or Q6_K's, not {format}"
        )
    if multipliers and group not in (16, GROUP):
        raise ValueError(f"multipliers need groups of 16 or {GROUP} inputs, not {group}")
    panels, spans = -(-columns // PANEL), -(-depth // format.span(depth))
    found = {
        "codes": Layout((panels, padded(depth) // GROUP, bits, PANEL, 4), torch.uint8),
        "column_scales": Layout((columns,), torch.float32),
    }
    if bits < 8 or group or offsets:
        found["scales"] = Layout((panels, spans, format.parts, PANEL), torch.float16)
    if multipliers:
        found["multipliers"] = Layout((panels, padded(depth) // group, format.parts, PANEL), torch.int8)
    return found


def check_weight(weight: QuantizedWeight, device: torch.device) -> QuantizedWeight:
    columns, depth, order = weight.column_scales.numel(), weight.depth, weight.order
    expected = layouts(columns, depth, weight.format)
    if weight.bias is not None:
        expected["bias"] = Layout((columns,), torch.float32)
    if order is not None:
        expected["order"] = Layout((depth,), torch.int32)
    tensors = {name: field for name, field in weight._asdict().items() if isinstance(field, Tensor)}
    if tensors.keys() != expected.keys():
        raise ValueError(f"a weight of {weight.format} needs {list(expected)}, not {list(tensors)}")
    for name, tensor in tensors.items():
        check_tensor(f"the {name}", tensor, *expected[name], device)
    if order is not None and (
        order.min() < 0 or order.max() >= depth or not order.bincount(minlength=depth).all()
    ):
        raise ValueError(f"the order must name each of the {depth} inputs once")
    return weight


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device) or not tensor.is_contiguous():
        raise ValueError(
            f"{name} must be contiguous, {list(shape)}, {dtype} and on {device}, "
            f"not {list(tensor.shape)}, {tensor.dtype} and on {tensor.device}"
        )
    check_memory(name, tensor)


def _weight_of(fields: tuple[object, ...], device: torch.device) -> QuantizedWeight:
    """From an op's arguments, where the format's fields follow the others."""
    cut = len(QuantizedWeight._fields) - 1
    return check_weight(QuantizedWeight._make((*fields[:cut], Format._make(fields[cut:]))), device)


def _linear(x: Tensor, *arguments: object) -> Tensor:
    weight, backend = _weight_of(arguments[:-1], x.device), str(arguments[-1])
    if x.shape[-1:] != (weight.depth,):
        raise ValueError(f"x must be [..., {weight.depth}], not {list(x.shape)}")
    if x.dtype not in DTYPES:
        raise TypeError(f"x must be fp32, fp16 or bf16, not {x.dtype}")
    result: Tensor = select(backend, "quantized", x.device).linear(x.contiguous(), weight)
    return result


def _dequantize(rows: Tensor, *arguments: object) -> Tensor:
    weight, backend = _weight_of(arguments[:-1], rows.device), str(arguments[-1])
    if rows.dtype != torch.int64:
        raise TypeError(f"the rows must be named in int64, not {rows.dtype}")
    result: Tensor = select(backend, "quantized", rows.device).dequantize(weight, rows.contiguous().view(-1))
    return result.view(*rows.shape, weight.depth)


_ARGUMENTS = (
    "Tensor codes, Tensor column_scales, Tensor? scales, Tensor? multipliers, Tensor? bias, Tensor? order, "
    "int depth, int bits, int group, bool has_offsets, bool has_multipliers, str backend"
)
_linear_op = define(
    f"quantized_linear(Tensor x, {_ARGUMENTS}) -> Tensor",
    _linear,
    lambda x, codes, column_scales, *_: x.new_empty((*x.shape[:-1], column_scales.shape[0])),
)
_dequantize_op = define(
    f"dequantize(Tensor rows, {_ARGUMENTS}) -> Tensor",
    _dequantize,
    lambda rows, codes, column_scales, scales, multipliers, bias, order, depth, *_: column_scales.new_empty(
        (*rows.shape, depth)
    ),
)
