"""A tensor that stands for a weight whose values are packed, so that a model's own modules can hold it."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.quantized import QuantizedLinear, dequantize
from specdec_kernels.quantized_weights import PANEL, QuantizedWeight

aten = torch.ops.aten
_SLICE_VALUES = 1 << 21


class Matrix(Protocol):
    """`[N, K]` values that are not held as floats."""

    @property
    def shape(self) -> tuple[int, int]: ...

    def values(self, dtype: torch.dtype) -> Tensor: ...


@dataclass(eq=False)
class PackedMatrix:
    weight: QuantizedWeight

    def __post_init__(self) -> None:
        self.multiply = QuantizedLinear(self.weight)

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight.columns, self.weight.depth

    def values(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.shape, dtype=dtype, device="cpu")
        for rows in slices(self.shape):
            out[rows.start : rows.stop] = self.rows(rows)
        return out

    def rows(self, rows: range) -> Tensor:
        return dequantize(self.weight, torch.arange(rows.start, rows.stop, device="cpu"))


class PackedTensor(Tensor):
    """A read-only `[N, K]` weight or `[experts, N, K]` stack of them, of floats to all appearances.

    Products and lookups run on the packed values, and a change of dtype copies nothing. Any other op gets
    floats that are made for it. While a model loads, the matrices are still in their files.

    Attributes:
        blocks: for each expert, the matrices whose rows lie one after another.
        is_transposed: the tensor is `[K, N]`.
    """

    blocks: Sequence[Sequence[Matrix]]
    is_transposed: bool
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        blocks: Sequence[Sequence[Matrix]],
        dtype: torch.dtype,
        is_stack: bool = False,
        is_transposed: bool = False,
    ) -> "PackedTensor":
        shape = [sum(part.shape[0] for part in blocks[0]), blocks[0][0].shape[1]]
        shape = [len(blocks)] * is_stack + (shape[::-1] if is_transposed else shape)
        with torch.inference_mode(False):  # torch takes it for a view of one that was made outside
            tensor: PackedTensor = Tensor._make_wrapper_subclass(
                PackedTensor, shape, dtype=dtype, device=torch.device("cpu")
            )
        tensor.blocks, tensor.is_transposed = blocks, is_transposed
        return tensor

    @property
    def data(self) -> Tensor:
        return _alias(self)

    @data.setter
    def data(self, other: Tensor) -> None:
        """Becomes the other, as `Module.to` asks. torch alone would leave the old blocks to answer."""
        if isinstance(other, PackedTensor):
            vars(torch._C.TensorBase)["data"].__set__(self, other)
            self.blocks, self.is_transposed = other.blocks, other.is_transposed
        else:
            torch.utils.swap_tensors(self, nn.Parameter(other.detach(), self.requires_grad))

    @property
    def weights(self) -> list[QuantizedWeight]:
        return [part.weight for block in self.blocks for part in block if isinstance(part, PackedMatrix)]

    def floats(self) -> Tensor:
        blocks = [_joined([part.values(self.dtype) for part in block], 0) for block in self.blocks]
        whole = torch.stack(blocks) if self.dim() == 3 else blocks[0]
        return whole.t().contiguous() if self.is_transposed else whole

    def packed_linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor | None:
        """`F.linear` with this weight, if the kernel can take it. A token's bits depend on no other token."""
        parts = [part for part in self.blocks[0] if isinstance(part, PackedMatrix)]
        if self.dim() != 2 or self.is_transposed or not parts or x.dtype not in DTYPES:
            return None
        out = _joined([part.multiply(x) for part in parts], -1)
        return out if bias is None else out + bias

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedTensor({list(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        alias = _alias(self)
        return nn.Parameter(alias, False) if isinstance(self, nn.Parameter) else alias

    def __reduce_ex__(self, protocol: object) -> Any:
        """It is saved as its floats."""
        floats = nn.Parameter(self.floats(), False) if isinstance(self, nn.Parameter) else self.floats()
        return floats.__reduce_ex__(protocol)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _OPS and (result := _OPS[func](*args, **kwargs)) is not None:
            return result
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if func._schema.is_mutable and any(isinstance(leaf, PackedTensor) for leaf in tree_leaves(args[0])):
            raise RuntimeError("a packed weight cannot be changed; load the model with transformers for that")
        with torch.inference_mode(False) if func.is_view else nullcontext():
            args, kwargs = tree_map_only(PackedTensor, PackedTensor.floats, (args, kwargs))
            return func(*args, **kwargs)


def packed_tensors(model: nn.Module) -> list[PackedTensor]:
    return [weight for weight in model.parameters() if isinstance(weight, PackedTensor)]


def give_floats(model: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    """A hook for `state_dict`, since whoever saves a tensor needs its memory. Tied weights stay tied."""
    floats: dict[int, Tensor] = {}
    for name, tensor in state.items():
        if isinstance(tensor, PackedTensor):
            if id(tensor.blocks) not in floats:
                floats[id(tensor.blocks)] = tensor.floats()
            state[name] = floats[id(tensor.blocks)]


def slices(shape: tuple[int, int]) -> list[range]:
    """A matrix's rows, in runs that are small as floats and that `pack_rows` takes."""
    rows, depth = shape
    step = max(1, _SLICE_VALUES // (depth * PANEL)) * PANEL
    return [range(start, min(start + step, rows)) for start in range(0, rows, step)]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


# Each of these gives None for a call that needs the floats.


def _alias(tensor: PackedTensor, dtype: torch.dtype | None = None) -> PackedTensor:
    return PackedTensor.of(tensor.blocks, dtype or tensor.dtype, tensor.dim() == 3, tensor.is_transposed)


def _to_copy(
    tensor: PackedTensor, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor | None:
    stays = (dtype or tensor.dtype) in DTYPES and (device or tensor.device).type == "cpu"
    return _alias(tensor, dtype) if stays else None


def _transpose(tensor: PackedTensor, first: int = 0, second: int = 1) -> Tensor | None:
    if tensor.dim() != 2 or first % 2 == second % 2:
        return None
    return PackedTensor.of(tensor.blocks, tensor.dtype, is_transposed=not tensor.is_transposed)


def _select(tensor: PackedTensor, dim: int, index: int) -> Tensor | None:
    return PackedTensor.of([tensor.blocks[index]], tensor.dtype) if (tensor.dim(), dim) == (3, 0) else None


def _stack(tensors: list[PackedTensor], dim: int = 0) -> Tensor | None:
    if dim or not _are_upright(tensors, 2) or len({tensor.shape for tensor in tensors}) > 1:
        return None
    return PackedTensor.of([tensor.blocks[0] for tensor in tensors], tensors[0].dtype, is_stack=True)


def _cat(tensors: list[PackedTensor], dim: int = 0) -> Tensor | None:
    dims, others = tensors[0].dim(), {(*tensor.shape[:-2], *tensor.shape[-1:]) for tensor in tensors}
    if not _are_upright(tensors, dims) or dim % dims != dims - 2 or len(others) > 1:
        return None
    experts = zip(*(tensor.blocks for tensor in tensors), strict=True)
    blocks = [[part for block in expert for part in block] for expert in experts]
    return PackedTensor.of(blocks, tensors[0].dtype, is_stack=dims == 3)


def _are_upright(tensors: Sequence[Tensor], dims: int) -> bool:
    return all(
        isinstance(one, PackedTensor) and one.dim() == dims and not one.is_transposed for one in tensors
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    takes = isinstance(weight, PackedTensor) and not isinstance(x, PackedTensor)
    return weight.packed_linear(x, bias) if takes else None  # type: ignore[attr-defined]


def _addmm(bias: Tensor | None, x: Tensor, other: Tensor, **scales: float) -> Tensor | None:
    upright = _transpose(other) if isinstance(other, PackedTensor) and not scales else None
    return None if upright is None else _linear(x, upright, bias)


def _embedding(table: PackedTensor, ids: Tensor, *_: object) -> Tensor | None:
    if not _are_upright([table], 2) or len(weights := table.weights) != 1:
        return None
    return dequantize(weights[0], ids.long()).to(table.dtype)


_OPS: dict[object, Callable[..., Tensor | None]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten._to_copy.default: _to_copy,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: lambda tensor, dims: _transpose(tensor, *dims[:2]),
    aten.select.int: _select,
    aten.stack.default: _stack,
    aten.cat.default: _cat,
    aten.linear.default: _linear,
    aten.addmm.default: _addmm,
    aten.mm.default: lambda x, other: _addmm(None, x, other),
    aten.embedding.default: _embedding,
}
