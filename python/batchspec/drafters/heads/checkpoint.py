"""A head's files, read as data. No code in them is ever run."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from batchspec.drafters.heads.config import Config
from batchspec.errors import UnsupportedModelError

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
_PICKLED = ("pytorch_model.bin", "pytorch_model.bin.index.json")

HubOptions = Mapping[str, object]  # `revision`, `token`, `cache_dir` and `local_files_only`


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a folder, or a name on the Hub
    hub: HubOptions

    def config(self) -> Config:
        return PreTrainedConfig.get_config_dict(self.name, **self.hub)[0]

    def tensors(self, wanted: Callable[[str], object] = bool) -> dict[str, Tensor]:
        """The tensors whose names are wanted. Shards that hold none are neither fetched nor opened."""
        found: dict[str, Tensor] = {}
        for path in self.files(wanted):
            if path.endswith(".safetensors"):
                with safe_open(path, framework="pt") as file:
                    found |= {key: file.get_tensor(key) for key in filter(wanted, file.keys())}
            else:
                stored = torch.load(path, map_location="cpu", weights_only=True)
                found |= {key: stored[key] for key in filter(wanted, stored)}
        return found

    def optional_pickle(self, name: str) -> Tensor | dict[str, Any] | None:
        """The contents of a file that `torch.save` wrote, or None if the checkpoint has no such file."""
        try:
            path = cached_file(self.name, name, **self.hub)
        except OSError:
            return None
        return torch.load(path, map_location="cpu", weights_only=True)

    def files(self, wanted: Callable[[str], object] = bool, variant: str | None = None) -> list[str]:
        """The local paths of the files that hold wanted tensors."""
        causes = []
        for name in (*_WEIGHTS, *_PICKLED):
            stem, _, suffix = name.rpartition(".")
            name = f"{stem}.{variant}.{suffix}" if variant else name
            try:
                path = cached_file(self.name, name, **self.hub)
            except OSError as error:
                causes.append(error)
                continue
            if not name.endswith(".json"):
                return [path]
            with open(path, encoding="utf-8") as file:
                shards = {shard for key, shard in json.load(file)["weight_map"].items() if wanted(key)}
            return [cached_file(self.name, shard, **self.hub) for shard in sorted(shards)]
        raise OSError(f"found neither {_WEIGHTS[0]} nor {_PICKLED[0]} in {self.name}") from causes[0]


def fill(network: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """Gives a network on the meta device its weights. Every tensor must have its place, and the reverse."""
    places = network.state_dict()
    misfits = [
        f"{name} is {list(tensors[name].shape)}, not {list(place.shape)}"
        for name, place in places.items()
        if name in tensors and tensors[name].shape != place.shape
    ]
    refuse_tensors(places.keys() - tensors.keys(), tensors.keys() - places.keys(), misfits)
    network.load_state_dict(tensors, assign=True)


def refuse_tensors(missing: Collection[str], unknown: Collection[str], misfits: Collection[str]) -> None:
    """Refuses a checkpoint with any of these faults, and names the first few tensors of each."""
    faults = {"missing tensors": missing, "unknown tensors": unknown, "tensors of the wrong shape": misfits}
    if found := [f"{fault} ({_few(names)})" for fault, names in faults.items() if names]:
        raise UnsupportedModelError(f"it has {' and '.join(found)}")


def _few(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return "; ".join([first, *others[:3]]) + (f"; {len(others) - 3} more" if len(others) > 3 else "")
