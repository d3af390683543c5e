"""What a GGUF file holds, under transformers' names."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase

from batchspec.checkpoints.build import Contents
from batchspec.checkpoints.gguf_blocks import FLOATS, matrix_of, vector_of
from batchspec.checkpoints.gguf_config import MODEL_TYPES, ROPE_TENSORS, config_of, generation_config_of
from batchspec.checkpoints.gguf_file import GgufTensor, read_gguf
from batchspec.checkpoints.gguf_tokenizer import tokenizer_of
from batchspec.model.weights.packed import PackedTensor


class GgufModel:
    """A model's file, or its parts in order. Raises `ValueError` if one is cut or damaged."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.path, (self._metadata, self._tensors) = paths[0], read_gguf(paths)
        if not isinstance(architecture := self._metadata.get("general.architecture"), str):
            raise ValueError(f"{self.path} holds no model: it names no architecture")
        self.architecture, self.is_known = architecture, architecture in MODEL_TYPES

    def contents(self, config: PreTrainedConfig | None = None) -> Contents:
        with self._reading():
            config = config or config_of(self._metadata, self._tensors)
            if config.num_hidden_layers > len(self._tensors):
                raise KeyError(f"the tensors of {config.num_hidden_layers} layers")
            with torch.device("meta"):
                empty = AutoModelForCausalLM.from_config(config)
            tensors = self._named([name for name, _ in empty.named_parameters()], config)
            return Contents(self.path, empty, tensors, self._dtype(), generation_config_of(self._metadata))

    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The file's tokenizer with its chat template, if it has one."""
        if "tokenizer.ggml.tokens" not in self._metadata:
            return None
        with self._reading():
            ours = tokenizer_of(self._metadata) if self.is_known else None
        folder, file = os.path.split(self.path)
        return ours or AutoTokenizer.from_pretrained(folder, gguf_file=file)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except KeyError as error:
            raise ValueError(f"{self.path} is incomplete: it lacks {error.args[0]}") from error
        except Exception as error:  # libraries raise many types for values that make no sense
            raise ValueError(f"{self.path} is damaged: {error}") from error

    def _dtype(self) -> torch.dtype:
        """That of a float file's matrices. Otherwise fp16, in which llama.cpp keeps keys and values too."""
        types = {tensor.type for tensor in self._tensors.values()}
        if not types <= FLOATS.keys():
            return torch.float16
        return min(map(FLOATS.__getitem__, types), key=lambda dtype: dtype.itemsize)

    def _named(self, names: list[str], config: PreTrainedConfig) -> dict[str, Tensor]:
        (architecture,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        theirs = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
        left = {name: tensor for name, tensor in self._tensors.items() if name not in ROPE_TENSORS}

        def take(name: str) -> Tensor:
            tensor = left.pop(theirs.get_name(name, (".weight", ".bias")) or name)
            rotated = self.architecture == "llama" and tensor.name.split(".")[-2] in ("attn_q", "attn_k")
            return _tensor(tensor, config.head_dim if rotated else None)

        found = {}
        for name in names:
            if name.endswith("experts.gate_up_proj"):
                parts = [take(name.replace("gate_up_proj", f"{part}_proj.weight")) for part in ("gate", "up")]
                found[name] = torch.cat(parts, 1)
            else:
                found[name] = take(f"{name}.weight" if name.endswith("experts.down_proj") else name)
        if left:
            raise ValueError(f"a {config.model_type} model has no place for its tensor {min(left)}")
        return found


def _tensor(tensor: GgufTensor, head_dim: int | None) -> Tensor:
    """With `head_dim`, llama.cpp has put the outputs that turn together side by side, which is undone."""
    shape = tensor.shape
    rows = np.arange(math.prod(shape[:-1] or shape))
    if head_dim:
        rows = rows.reshape(-1, head_dim // 2, 2).swapaxes(1, 2).flatten()
    if len(shape) == 1:
        return vector_of(tensor)[torch.from_numpy(rows)]
    blocks = [[matrix_of(tensor, some)] for some in rows.reshape(-1, shape[-2])]
    return PackedTensor.of(blocks, torch.float32, is_stack=len(shape) > 2)
