"""The matrices of GPTQ, AWQ and compressed-tensors checkpoints: codes in int32 words, lowest bits first.

A value is `(code - zero) * scale`, with a zero and a scale for each group of a row's inputs.

| | codes | zeros | scales |
| GPTQ | `qweight` [K / n, N] | `qzeros` [G, N / n], less one in version 1 | `scales` [G, N] |
| AWQ | `qweight` [K, N / 8], even outputs first | `qzeros` [G, N / 8], likewise | `scales` [G, N] |
| compressed-tensors | `weight_packed` [N, K / n] | `weight_zero_point` [N / n, G] | `weight_scale` [N, G] |
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from batchspec.checkpoints.stored import CodedMatrix, Codes, FloatMatrix
from batchspec.checkpoints.tensor_files import TensorFiles
from batchspec.model.weights.packed import slices
from specdec_kernels.quantized_weights import GROUP, Format

Settings = Mapping[str, Any]  # a `quantization_config`
_BITS = (2, 4, 8)


@dataclass
class _Layer:
    """One matrix of any of the three kinds. The functions read it from its file."""

    shape: tuple[int, int]
    bits: int
    groups: Tensor  # [K]: the group of each input
    codes: Callable[[], Callable[[slice], Tensor]]  # to uint8 [n, K] of some rows
    zeros: Callable[[], Tensor]  # [N, G]
    scales: Callable[[], Tensor]  # [N, G]


@dataclass(frozen=True)
class Scheme:
    parts: tuple[str, ...]  # the last names of a layer's tensors. Every quantised layer has the first.
    layer: Callable[[TensorFiles, str], _Layer]

    def matrix(self, files: TensorFiles, prefix: str) -> CodedMatrix | FloatMatrix:
        name = f"{prefix}{self.parts[0]} in {files.name}"
        try:
            return _matrix(name, self.layer(files, prefix))
        except KeyError as error:
            raise ValueError(f"{files.name} is incomplete: it lacks {error.args[0]}") from error
        except (ValueError, RuntimeError, IndexError, ZeroDivisionError) as error:
            raise ValueError(f"{name} is damaged: {error}") from error


def scheme_of(settings: Settings) -> Scheme | None:
    """How to read a checkpoint with this `quantization_config`. None unless it is one of the three kinds."""
    method = str(settings.get("quant_method")).lower()
    named = (settings.get(name) for name in ("checkpoint_format", "format", "version"))
    form = str(next(filter(None, named), "marlin" if settings.get("is_marlin_format") else method)).lower()
    sizes = [part.get("group_size") for part in (settings, *(settings.get("dynamic") or {}).values())]
    if method == "gptq" and settings.get("bits") in _BITS and form in ("gptq", "gptq_v2"):
        parts: tuple[str, ...] = "qweight", "qzeros", "scales", "g_idx"
        return Scheme(parts, lambda files, prefix: _gptq(files, prefix, sizes, form == "gptq"))
    is_gemm = form in ("awq", "gemm") and settings.get("backend") != "llm-awq"
    if method == "awq" and settings.get("bits", 4) == 4 and is_gemm:
        return Scheme(("qweight", "qzeros", "scales"), lambda files, prefix: _awq(files, prefix, sizes))
    if method == "compressed-tensors" and _is_weight_only(settings):
        sizes = [group["weights"].get("group_size") for group in settings["config_groups"].values()]
        parts = tuple(f"weight_{part}" for part in ("packed", "scale", "shape", "zero_point", "g_idx"))
        return Scheme(parts, lambda files, prefix: _compressed(files, prefix, sizes))
    return None


def _is_weight_only(settings: Settings) -> bool:
    """Whether compressed-tensors does nothing to the model but pack its weights as integers."""
    if (
        not settings.get("config_groups")
        or settings.get("kv_cache_scheme")
        or settings.get("transform_config")
    ):
        return False
    return (settings.get("sparsity_config") or {}).get("format", "dense") == "dense" and all(
        (group.get("format") or settings.get("format")) == "pack-quantized"
        and not (group.get("input_activations") or group.get("output_activations"))
        and group["weights"].get("num_bits") in _BITS
        and group["weights"].get("strategy") in ("group", "channel", "tensor")
        for group in settings["config_groups"].values()
    )


def _gptq(files: TensorFiles, prefix: str, sizes: list[int | None], is_version_1: bool) -> _Layer:
    (count, columns), words = files.shapes[f"{prefix}scales"], files.shapes[f"{prefix}qweight"][0]
    bits = files.shapes[f"{prefix}qzeros"][1] * 32 // columns  # which may differ from layer to layer
    depth = words * 32 // bits
    _expect(files, prefix, qweight=(words, columns), qzeros=(count, columns * bits // 32))

    def codes() -> Callable[[slice], Tensor]:
        whole = files.read(f"{prefix}qweight")
        return lambda rows: _unpack(whole[:, rows].t(), bits)

    def zeros() -> Tensor:
        return (_unpack(files.read(f"{prefix}qzeros"), bits).t() + is_version_1) & ((1 << bits) - 1)

    groups = _groups(files, f"{prefix}g_idx", depth, count, sizes)
    return _Layer((columns, depth), bits, groups, codes, zeros, lambda: files.read(f"{prefix}scales").t())


def _awq(files: TensorFiles, prefix: str, sizes: list[int | None]) -> _Layer:
    (count, columns), depth = files.shapes[f"{prefix}scales"], files.shapes[f"{prefix}qweight"][0]
    _expect(files, prefix, qweight=(depth, columns // 8), qzeros=(count, columns // 8))

    def by_output(words: Tensor) -> Tensor:
        return _unpack(words, 4).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)

    def codes() -> Callable[[slice], Tensor]:
        whole = files.read(f"{prefix}qweight")
        return lambda rows: by_output(whole[:, rows.start // 8 : rows.stop // 8])

    return _Layer(
        *((columns, depth), 4, _groups(files, None, depth, count, sizes), codes),
        zeros=lambda: by_output(files.read(f"{prefix}qzeros")),
        scales=lambda: files.read(f"{prefix}scales").t(),
    )


def _compressed(files: TensorFiles, prefix: str, sizes: list[int | None]) -> _Layer:
    prefix += "weight_"
    columns, depth = files.read(f"{prefix}shape").tolist()
    bits = files.shapes[f"{prefix}packed"][1] * 32 // depth
    count = (1, *files.shapes[f"{prefix}scale"])[-1]
    _expect(files, prefix, packed=(columns, -(-depth * bits // 32)))

    def codes() -> Callable[[slice], Tensor]:
        whole = files.read(f"{prefix}packed")
        return lambda rows: _unpack(whole[rows], bits)[:, :depth]

    def zeros() -> Tensor:
        """Signed integers, which are packed after half their range has been added, as the codes are."""
        key = f"{prefix}zero_point"
        stored = files.read(key) if key in files.shapes else torch.zeros((), dtype=torch.int8, device="cpu")
        if stored.dtype == torch.int32:
            return _unpack(stored.t(), bits).t()[:columns]
        return (stored.int() + (1 << bits - 1)).expand(columns, count)

    groups = _groups(files, f"{prefix}g_idx", depth, count, sizes)
    return _Layer(
        (columns, depth),
        bits,
        groups,
        codes,
        zeros,
        lambda: files.read(f"{prefix}scale").expand(columns, count),
    )


def _expect(files: TensorFiles, prefix: str, **shapes: tuple[int, int]) -> None:
    for name, shape in shapes.items():
        if (found := files.shapes[prefix + name]) != shape:
            raise ValueError(f"{prefix}{name} is {list(found)}, not {list(shape)}")


def _unpack(words: Tensor, bits: int) -> Tensor:
    """From int32 `[n, W]` to uint8 `[n, W * 32 / bits]`."""
    if words.dtype != torch.int32 or bits not in _BITS:
        raise ValueError(f"codes of {bits} bits in words of {words.dtype} cannot be read")
    data = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([data >> shift for shift in range(0, 8, bits)], 2).flatten(1) & ((1 << bits) - 1)


def _groups(files: TensorFiles, key: str | None, depth: int, count: int, sizes: list[int | None]) -> Tensor:
    """The group of each input: as the tensor `key` says, or else in runs of one of the config's sizes."""
    if key and key in files.shapes and ((groups := files.read(key).long()) != -1).any():
        if groups.shape != (depth,) or groups.min() < 0 or groups.max() >= count:
            raise ValueError(f"{key} does not give each of {depth} inputs one of {count} groups")
        return groups
    for size in (depth, *sizes):
        if size and -(-depth // size) == count:
            return torch.arange(depth, device="cpu") // size
    raise ValueError(f"the config has no group size that cuts {depth} inputs into {count} groups")


def _matrix(name: str, layer: _Layer) -> CodedMatrix | FloatMatrix:
    (columns, depth), (in_order, order) = layer.shape, layer.groups.sort(stable=True)
    inputs, size, zeros = torch.arange(depth, device="cpu"), int(layer.groups.bincount().max()), layer.zeros()
    if zeros.shape != layer.scales().shape or len(zeros) != columns:
        raise ValueError("its zeros and scales do not fit its codes")
    reorders = not torch.equal(order, inputs)
    bits = max(layer.bits, 4)
    format = Format(bits, 0 if size == depth else size, offsets=bool((zeros != 1 << bits - 1).any()))

    def read() -> Iterator[Codes]:
        codes, scales = layer.codes(), layer.scales().float()
        offsets = -scales * layer.zeros() if format.offsets else None
        for rows in (slice(some.start, some.stop) for some in slices(layer.shape)):
            own = codes(rows)[:, order] if reorders else codes(rows)
            yield Codes(own, scales[rows], None if offsets is None else offsets[rows])

    def values(dtype: torch.dtype) -> Tensor:
        centred = layer.codes()(slice(0, columns)).float() - layer.zeros()[:, layer.groups]
        return (centred * layer.scales()[:, layer.groups]).to(dtype)

    if not torch.equal(in_order, inputs // size) or zeros.shape[1] != -(-depth // size):
        return FloatMatrix(layer.shape, values, "with uneven groups")
    if format.group % GROUP:
        return FloatMatrix(layer.shape, values, f"with groups of {size}")
    return CodedMatrix(name, layer.shape, format, read, order if reorders else None)
