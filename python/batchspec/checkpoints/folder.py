"""What a checkpoint in transformers' layout holds: floats, or GPTQ, AWQ or compressed-tensors layers."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from batchspec.checkpoints.groupwise import Scheme
from batchspec.checkpoints.stored import FloatMatrix
from batchspec.checkpoints.tensor_files import TensorFiles
from batchspec.model.weights.packed import PackedTensor


def tensors_of(files: TensorFiles, scheme: Scheme | None, empty: PreTrainedModel) -> dict[str, Tensor]:
    """The tensors by the names that the float checkpoint had. `empty` is the model without its weights."""
    tensors: dict[str, Tensor] = {}
    left, read_experts = dict(files.shapes), files.reader_of_experts()
    transposed = {name for name, module in empty.named_modules() if isinstance(module, Conv1D)}
    for key in files.shapes:
        layer, _, last = key.rpartition(".")
        if scheme and last == scheme.parts[0]:
            blocks = [[scheme.matrix(files, f"{layer}.")]]
            is_transposed = bool({layer, f"{empty.base_model_prefix}.{layer}"} & transposed)
            tensors[f"{layer}.weight"] = PackedTensor.of(blocks, torch.float32, is_transposed=is_transposed)
            for part in scheme.parts:
                left.pop(f"{layer}.{part}", None)
            if (
                f"{layer}.bias" in left
                and not files.read(f"{layer}.bias").any()
                and _lacks_bias(empty, layer)
            ):
                del left[f"{layer}.bias"]  # AutoGPTQ gave every layer one
    for key, shape in left.items():
        if len(shape) == 2 and key.endswith("weight"):
            matrix = FloatMatrix((shape[0], shape[1]), functools.partial(_values, files.read, key, ...))
            tensors[key] = PackedTensor.of([[matrix]], torch.float32)
        elif len(shape) == 3 and key.endswith("_proj"):
            experts = (functools.partial(_values, read_experts, key, index) for index in range(shape[0]))
            blocks = [[FloatMatrix((shape[1], shape[2]), values)] for values in experts]
            tensors[key] = PackedTensor.of(blocks, torch.float32, is_stack=True)
        else:
            tensors[key] = files.read(key)
    return tensors


def _values(read: Callable[[str], Tensor], key: str, index: object, dtype: torch.dtype) -> Tensor:
    return read(key)[index].to(dtype)  # type: ignore[index]


def _lacks_bias(empty: PreTrainedModel, layer: str) -> bool:
    try:
        return empty.get_submodule(layer).bias is None
    except AttributeError:  # transformers has another name for it
        return False
