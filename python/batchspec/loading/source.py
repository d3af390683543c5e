"""Where a model's files lie, and which of transformers' keywords go where."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from batchspec.requests.settings import suggest

Keywords = dict[str, Any]  # of transformers' `from_pretrained`

# These say how to reach any repository, and `HUB` also where in one the files lie.
ACCESS = ("token", "cache_dir", "local_files_only", "force_download", "proxies")
HUB = (*ACCESS, "revision", "subfolder")
SOURCE = (*HUB, "trust_remote_code", "code_revision", "gguf_file")  # for a config or a tokenizer
SHARED = (*ACCESS, "trust_remote_code", "attn_implementation")  # with a draft
PLACEMENT = ("device_map", "distributed_config", "tp_plan", "tp_size")
# transformers takes any other keyword for a field of the config, and so would take a mistyped option.
KEYWORDS = (
    *(*SOURCE, *PLACEMENT, "device_mesh", "max_memory", "offload_folder", "offload_buffers"),
    *("config", "generation_config", "quantization_config", "fusion_config", "torch_dtype"),
    *("attn_implementation", "experts_implementation", "adapter_kwargs", "adapter_name"),
    *("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels"),
    *("variant", "use_safetensors", "weights_only", "disable_mmap", "key_mapping", "ignore_mismatched_sizes"),
    *("tqdm_class", "low_cpu_mem_usage", "offload_state_dict"),
)


def take_keywords(given: Keywords, options: Iterable[str]) -> Keywords:
    """Removes transformers' keywords from `given` and returns them. All the rest must be among `options`."""
    for name in given:
        if name not in (known := (*options, *KEYWORDS)):
            hint = suggest(name, known) or "; to change a field of the model's config, pass config="
            raise TypeError(f"{name!r} is neither an option nor a loading keyword of transformers{hint}")
    return {name: given.pop(name) for name in KEYWORDS if name in given}


def only(names: Iterable[str], keywords: Keywords) -> Keywords:
    return {name: keywords[name] for name in names if name in keywords}


def without_prompt(keywords: Keywords) -> Keywords:
    """The keywords with `trust_remote_code` decided. Otherwise transformers would ask on the terminal."""
    return keywords | {"trust_remote_code": bool(keywords.get("trust_remote_code"))}


def base_of(name: str, keywords: Keywords) -> tuple[str, Keywords] | None:
    """If `name` holds an adapter alone, its base model and the keywords for that, which lies elsewhere."""
    if keywords.get("gguf_file") or read_json(name, "config.json", keywords) is not None:
        return None
    if (adapter := read_json(name, "adapter_config.json", keywords)) is None:
        return None
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"the adapter in {name} does not name its base model")
    return base, keywords | {"revision": adapter.get("revision"), "subfolder": ""}


def read_json(name: str, file: str, keywords: Keywords) -> dict[str, Any] | None:
    """A model's JSON file, or None if it cannot be had. Where that matters, transformers gives the reason."""
    try:
        path = cached_file(name, file, **only(HUB, keywords))
    except OSError:
        return None
    content: dict[str, Any] | None = path and json.loads(Path(path).read_bytes())
    return content
