"""The tensors of a checkpoint in transformers' layout, each read when it is asked for."""

import functools
import pickle
from collections.abc import Callable, Sequence

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor


class TensorFiles:
    """Raises `ValueError` if a file is cut or damaged."""

    def __init__(self, name: str, paths: Sequence[str]) -> None:
        self.name = name
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._readers: dict[str, Callable[[str], Tensor]] = {}
        for path in paths:
            try:
                shapes, read = _open(path)
            except (SafetensorError, RuntimeError, pickle.UnpicklingError, EOFError) as error:
                raise ValueError(f"{path} is cut short or damaged: {error}") from error
            self.shapes |= shapes
            self._readers |= dict.fromkeys(shapes, read)

    def read(self, key: str) -> Tensor:
        return self._readers[key](key)

    def reader_of_experts(self) -> Callable[[str], Tensor]:
        """A `read` that holds the last two tensors, for those that are taken an expert at a time."""
        return functools.lru_cache(2)(self.read)


def _open(path: str) -> tuple[dict[str, tuple[int, ...]], Callable[[str], Tensor]]:
    if path.endswith(".safetensors"):
        # The pages of a memory map would count against the process until it was closed.
        file = safe_open(path, framework="pt", backend="pread")
        return {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}, file.get_tensor  # noqa: SIM118
    stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return {key: tuple(tensor.shape) for key, tensor in stored.items()}, lambda key: stored[key].clone()
