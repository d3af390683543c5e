"""Finds a checkpoint's files, and loads it into packed weights if it can be."""

import copy
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import cached_file, is_gguf_available

from batchspec.checkpoints.build import Contents
from batchspec.checkpoints.folder import tensors_of
from batchspec.checkpoints.groupwise import scheme_of
from batchspec.checkpoints.names import gguf_parts, is_local
from batchspec.checkpoints.tensor_files import TensorFiles
from batchspec.drafters.heads.checkpoint import Checkpoint, HubOptions
from specdec_kernels.ops.linear import DTYPES

if TYPE_CHECKING:
    from batchspec.checkpoints.gguf_model import GgufModel


def open_gguf(name: str, file: str, hub: HubOptions) -> "GgufModel":
    """Checks a model's file, in a folder or on the Hub, without reading its tensors."""
    if not is_gguf_available():
        raise ImportError("a GGUF file needs the gguf package: pip install 'batchspec[gguf]'")
    from batchspec.checkpoints.gguf_model import GgufModel

    def path_of(part: str) -> str:
        if not is_local(name):
            return str(cached_file(name, part, **hub))
        if not os.path.isfile(path := os.path.join(name, str(hub.get("subfolder", "")), part)):
            raise FileNotFoundError(f"there is no file {path}")
        return path

    return GgufModel(list(map(path_of, gguf_parts(file))))


def gguf_contents(model: "GgufModel", config: PreTrainedConfig | None) -> Contents | None:
    """None, with a notice, for an architecture that is left to transformers."""
    if model.is_known:
        return model.contents(config)
    message = f"{model.path} is dequantised by transformers: {model.architecture} files do not stay packed"
    warnings.warn(message, stacklevel=6)
    return None


def folder_contents(
    name: str,
    auto_class: type[AutoModelForCausalLM],
    config: PreTrainedConfig,
    rounds: bool,
    hub: HubOptions,
    keywords: Mapping[str, Any],
) -> Contents | None:
    """None if transformers is to load it: for another scheme, or for floats that nobody `rounds`."""
    config = copy.deepcopy(config)
    found = [vars(part).pop("quantization_config", None) for part in (config, config.get_text_config(True))]
    settings = next((one if isinstance(one, dict) else one.to_dict() for one in found if one), None)
    scheme = scheme_of(settings) if settings else None
    if settings and rounds:
        raise ValueError(f"quantization is for float checkpoints, and {name} is quantised")
    if not (scheme or rounds):
        return None
    with torch.device("meta"):
        empty: PreTrainedModel = auto_class.from_config(
            config, trust_remote_code=bool(keywords.get("trust_remote_code"))
        )
    files = TensorFiles(name, Checkpoint(name, hub).files(variant=keywords.get("variant")))
    try:
        generation_config = GenerationConfig.from_pretrained(name, **hub)
    except OSError:
        generation_config = GenerationConfig.from_model_config(config)
    dtype = config.dtype if config.dtype in DTYPES else torch.float32
    return Contents(name, empty, tensors_of(files, scheme, empty), dtype, generation_config)
