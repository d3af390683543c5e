"""Makes a model of a checkpoint's tensors. transformers finds their places, and then they are packed."""

import ctypes
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchspec.checkpoints.stored import CodedMatrix, FloatMatrix
from batchspec.model.weights.copy import text_modules
from batchspec.model.weights.formats import FORMATS, OUTPUT_BITS
from batchspec.model.weights.packed import Matrix, PackedMatrix, PackedTensor
from specdec_kernels.arena import Arena
from specdec_kernels.ops.linear import DTYPES
from specdec_kernels.ops.packing import quantize

Place = tuple[nn.Module, str]


@dataclass
class Contents:
    """What a checkpoint holds."""

    name: str
    empty: PreTrainedModel  # on the meta device
    tensors: Mapping[str, Tensor]  # by transformers' names. Matrices are `PackedTensor`s of stored ones.
    dtype: torch.dtype  # what "auto" means
    generation_config: GenerationConfig
    matrices: list[CodedMatrix | FloatMatrix] = field(init=False)

    def __post_init__(self) -> None:
        blocks = (block for tensor in self.tensors.values() for block in getattr(tensor, "blocks", ()))
        self.matrices = [matrix for block in blocks for matrix in block]


def build(
    contents: Contents, dtype: torch.dtype | str, quantization: str | None, keywords: Mapping[str, Any]
) -> PreTrainedModel:
    """The model, with `quantization` for its floats. `keywords` are for transformers' `from_pretrained`."""
    name, kind = contents.name, type(contents.empty)
    dtype = contents.dtype if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
    if dtype not in DTYPES:
        raise ValueError(f"packed weights compute in float32, float16 or bfloat16, not in {dtype}")
    if quantization and any(isinstance(one, CodedMatrix) or one.dequantized for one in contents.matrices):
        raise ValueError(f'quantization="{quantization}" is for float checkpoints, and {name} is quantised')
    model, report = kind.from_pretrained(
        None,
        **{"generation_config": contents.generation_config, **keywords},
        config=contents.empty.config,
        state_dict=dict(contents.tensors),
        dtype=dtype,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} is incomplete: it lacks {missing[0]}, of {len(missing)} tensors in all")
    for key, found, wanted in sorted(report["mismatched_keys"]):
        raise ValueError(f"{name} does not fit its config: {key} is {list(found)}, not {list(wanted)}")
    model.name_or_path = model.config.name_or_path = name
    _pack(model, quantization, packs_experts=keywords.get("experts_implementation") in (None, "eager"))
    if forms := Counter(matrix.dequantized for matrix in contents.matrices if matrix.dequantized):
        counts = ", ".join(f"{count} {form}" for form, count in forms.items())
        message = f"{name} has matrices that are dequantised to {dtype}, and so are larger and slower"
        warnings.warn(f"{message}: {counts}", stacklevel=6)
    return model


def _pack(model: PreTrainedModel, quantization: str | None, packs_experts: bool) -> None:
    """Puts a packed weight or floats in the place of each tensor that is still in its file."""
    places: defaultdict[Tensor, list[Place]] = defaultdict(list)  # tied weights have several
    for module in model.modules():
        for key, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                places[tensor].append((module, key))
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    text, arena = set(text_modules(model).values()), Arena()
    # The largest come first, so that one's floats are gone before the model is whole.
    for tensor in sorted(places, key=Tensor.numel, reverse=True):
        modules, packed = [module for module, _ in places[tensor]], None
        if all(_can_pack(tensor, *place, ends[0], packs_experts) for place in places[tensor]):
            bits = None
            if quantization and text.issuperset(modules):
                bits = OUTPUT_BITS if any(module in ends for module in modules) else FORMATS[quantization]
            packed = _packed(tensor, isinstance(modules[0], Conv1D), bits, arena)
        if packed is None and not isinstance(tensor, PackedTensor):
            continue
        value = tensor.floats() if packed is None else packed  # type: ignore[attr-defined]
        value = nn.Parameter(value, packed is None) if isinstance(tensor, nn.Parameter) else value
        for module, key in places[tensor]:
            setattr(module, key, value)
            if packed is not None:
                vars(module)["bits"] = min(weight.format.bits for weight in packed.weights)
        _trim_heap()
    if any(tensor.dim() == 3 and isinstance(tensor, PackedTensor) for tensor in model.parameters()):
        model.set_experts_implementation("eager")  # which alone takes an expert at a time


def _trim_heap() -> None:
    """glibc keeps the holes that each tensor's slices leave, which would add up to a third of the model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def _can_pack(tensor: Tensor, module: nn.Module, key: str, embedding: nn.Module, experts: bool) -> bool:
    """Whether the module does nothing with the tensor but what runs on packed values."""
    if tensor.dim() == 3:
        return experts and key.endswith("_proj") and getattr(module, "is_transposed", None) is False
    is_layer = isinstance(module, nn.Linear | Conv1D) or module is embedding
    return is_layer and key == "weight" and tensor.dim() == 2 and tensor.numel() > 0


def _packed(tensor: Tensor, is_transposed: bool, bits: int | None, arena: Arena) -> PackedTensor | None:
    """The tensor with its own codes, or else rounded to `bits`. None if it is to be floats."""

    def rounded(values: Tensor) -> Matrix:
        return PackedMatrix(quantize(values.t() if is_transposed else values, bits or 0, arena=arena))

    stored = tensor.blocks if isinstance(tensor, PackedTensor) else None
    blocks: list[list[Matrix]]
    if stored and all(isinstance(matrix, CodedMatrix) for block in stored for matrix in block):
        blocks = [[matrix.pack(arena) for matrix in block] for block in stored]  # type: ignore[attr-defined]
    elif not bits:
        return None
    elif stored and tensor.dim() == 3:
        blocks = [[rounded(torch.cat([one.values(tensor.dtype) for one in block]))] for block in stored]
    else:
        values = tensor.floats() if isinstance(tensor, PackedTensor) else tensor.detach()
        blocks = [[rounded(matrix)] for matrix in values.view(-1, *values.shape[-2:])]
    return PackedTensor.of(blocks, tensor.dtype, tensor.dim() == 3, is_transposed)
