"""Loading targets and drafts."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from batchspec.checkpoints.build import Contents, build
from batchspec.checkpoints.load import folder_contents, gguf_contents, open_gguf
from batchspec.checkpoints.names import locate_gguf
from batchspec.draft_names import DRAFT_NAMES, MTP, NOTHING_TO_LOAD
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.load import load_head, load_mtp
from batchspec.errors import UnsupportedModelError
from batchspec.loading.source import (
    ACCESS,
    HUB,
    PLACEMENT,
    SHARED,
    SOURCE,
    Keywords,
    base_of,
    only,
    read_json,
    without_prompt,
)
from batchspec.loading.tokenizers import load_tokenizer
from batchspec.model.weights.formats import FORMATS
from batchspec.model.weights.packed import give_floats
from batchspec.model.wrappers import unwrap
from batchspec.requests.settings import suggest

# Packed weights are loaded with these, and not at all with the next.
_FOR_PACKED = ("attn_implementation", "experts_implementation", "generation_config", "key_mapping")
_NOT_FOR_PACKED = ("quantization_config", "distributed_config", "tp_plan", "tp_size", "max_memory")
_WITH_VISION_TOWER = ("qwen3_5", "qwen3_5_moe")


def is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def load_pair(
    target: str,
    draft: Any,
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: torch.dtype | str,
    device: torch.device | str | None,
    keywords: Keywords,
    quantization: str | None = None,
) -> tuple[PreTrainedModel, Any, PreTrainedTokenizerBase | None]:
    """Loads the target, a draft that is given by name, and the tokenizer unless there is one already.

    The configs come first, so that a model of the wrong kind costs no download of weights.
    """
    keywords = {name: value for name, value in keywords.items() if value is not None}
    if (older_name := keywords.pop("torch_dtype", None)) and dtype == "auto":
        dtype = older_name
    _check_quantization(quantization, keywords | _placement(dtype, device, keywords))
    if not locate_gguf(target, keywords.get("gguf_file")):
        if (file := min(Path(target).glob("*.gguf"), default=None)) and not any(
            Path(target).rglob("*config.json")
        ):
            raise ValueError(f"{target} has no config.json; name its GGUF file, such as {file}")
        _auto_class(*base_of(target, keywords) or (target, keywords))
    if is_name(draft) and draft not in DRAFT_NAMES:
        if place := locate_gguf(draft):
            open_gguf(*place, only(ACCESS, keywords))
        else:
            stored = read_json(draft, "config.json", only(ACCESS, keywords)) or {}
            _refuse_encoder_decoder(draft, stored.get("is_encoder_decoder"))
            if not (stored or os.path.exists(draft)) and (hint := suggest(os.fspath(draft), DRAFT_NAMES)):
                raise OSError(f"there is no draft model {draft}{hint}")
    tokenizer = tokenizer or load_tokenizer(target, **keywords)
    model = load_model(target, dtype, device, quantization, **keywords)
    if is_name(draft) and draft not in NOTHING_TO_LOAD:
        shared = (*SHARED, *HUB) if draft == MTP else SHARED  # which lies in the target's own files
        draft = _load_draft(os.fspath(draft), model, dtype, only(shared, keywords))
    return model, draft, tokenizer


def load_model(
    name: str,
    dtype: torch.dtype | str,
    device: torch.device | str | None,
    quantization: str | None = None,
    **keywords: Any,
) -> PreTrainedModel:
    """Loads a causal language model, a multimodal model around one, or either with the adapter in `name`."""
    keywords = {keyword: value for keyword, value in keywords.items() if value is not None}
    keywords |= _placement(dtype, device, keywords)
    if place := locate_gguf(name, keywords.get("gguf_file")):
        name, keywords["gguf_file"] = place
    base, options = base_of(name, keywords) or (name, keywords)
    own = keywords.get("adapter_kwargs", {})
    # The search for an adapter goes by these alone.
    options = options | {"adapter_kwargs": only(HUB, options) | (own if base == name else {})}
    if contents := _packable(base, quantization, options):
        model = build(contents, dtype, quantization, only(_FOR_PACKED, options))
    elif quantization:
        raise ValueError(f'quantization="{quantization}" cannot round {base}, which only transformers loads')
    else:
        model = _auto_class(base, options).from_pretrained(base, **without_prompt(options))
    if base != name:
        hub = only(HUB, keywords) | own
        # transformers 5.17 does not look for an adapter in a folder's subfolder.
        folder = os.path.join(name, hub.pop("subfolder", "")) if os.path.isdir(name) else name
        report = model.load_adapter(folder, keywords.get("adapter_name"), adapter_kwargs=hub)
        if unused := sorted(report.unexpected_keys):
            raise ValueError(f"the adapter in {name} does not fit {base}, which has no {unused[0]}")
    if contents:  # only now, since loading an adapter asks for the state too
        model.register_state_dict_post_hook(give_floats)
    return model


def _packable(name: str, quantization: str | None, keywords: Keywords) -> Contents | None:
    """A checkpoint's contents, if it is to be loaded into packed weights and not by transformers."""
    hub, config = only(HUB, keywords), keywords.get("config")
    gguf = keywords.get("gguf_file") and open_gguf(name, keywords["gguf_file"], hub)
    if _why_not_packed(keywords):
        return None
    if gguf:
        return gguf_contents(gguf, config and _config(name, keywords | {"gguf_file": None}))
    config = _config(name, keywords)
    return folder_contents(
        name, _auto_class(name, {"config": config}), config, bool(quantization), hub, keywords
    )


def _why_not_packed(keywords: Keywords) -> str | None:
    """Why these keywords, which include the placement, leave a quantised checkpoint to transformers."""
    if others := list(only(_NOT_FOR_PACKED, keywords)):
        return f"cannot go with {others[0]}"
    if (dtype := str(keywords["dtype"]).removeprefix("torch.")) in ("float64", "double"):
        return f"cannot go with dtype={dtype}"
    places = given.values() if isinstance(given := keywords.get("device_map"), dict) else [given]
    spreads = ("auto", "balanced", "balanced_low_0", "sequential")
    if all(not torch.accelerator.is_available() if one in spreads else str(one) == "cpu" for one in places):
        return None
    return (
        'is for a CPU, so give device="cpu". On a GPU, load a GPTQ, AWQ, FP8 or compressed-tensors '
        "checkpoint, or pass transformers' quantization_config, such as bitsandbytes' or torchao's"
    )


def _check_quantization(quantization: str | None, keywords: Keywords) -> None:
    if quantization not in (None, *FORMATS):
        raise ValueError(f"quantization must be one of {(*FORMATS, None)}, not {quantization!r}")
    if quantization and (reason := _why_not_packed(keywords)):
        raise ValueError(f'quantization="{quantization}" {reason}')


def _placement(dtype: torch.dtype | str, device: torch.device | str | None, keywords: Keywords) -> Keywords:
    """Checks a dtype and a device, and returns transformers' keywords for them."""
    if isinstance(dtype, str) and dtype != "auto" and type(getattr(torch, dtype, None)) is not torch.dtype:
        raise ValueError(f'dtype must be "auto" or the name of a torch dtype, not {dtype!r}')
    if not (placed := list(only(PLACEMENT, keywords))):
        return {"dtype": dtype, "device_map": device if device == "auto" else _usable(device)}
    if device is not None:
        raise ValueError(f"device and {placed[0]} both say where the model goes, so give only one")
    return {"dtype": dtype}


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error


def _refuse_encoder_decoder(name: str, is_one: bool | None) -> None:
    if is_one:
        raise UnsupportedModelError(f"{name} is not supported: it is an encoder-decoder model")


def _config(name: str, keywords: Keywords) -> PreTrainedConfig:
    if isinstance(config := keywords.get("config", name), PreTrainedConfig):
        return config
    return AutoConfig.from_pretrained(config, **without_prompt(only(SOURCE, keywords)))


def _auto_class(name: str, keywords: Keywords) -> type[AutoModelForCausalLM]:
    """The class that loads a model, by its config. Refuses a model that is of no kind that we decode."""
    config = _config(name, keywords)
    _refuse_encoder_decoder(name, config.is_encoder_decoder)
    # Where a checkpoint serves both, the causal class may leave its vision tower on disk. That suits the
    # families whose images we cannot read.
    if config.model_type in _WITH_VISION_TOWER:
        return AutoModelForImageTextToText
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(
        config, "auto_map", ()
    ):
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise UnsupportedModelError(f"{name} is not supported: {config.model_type} is no causal language model")


def load_draft(
    name: str | os.PathLike[str],
    target: torch.nn.Module,
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> PreTrainedModel | Head:
    """Loads the draft in a folder or on the Hub, for a loaded target. Its config tells which kind it is.

    A DFlash or EAGLE-3 head, or with "mtp" the target's own prediction layer, gets the target's device and
    dtype. An ordinary model gets its device, and alone takes `dtype` and the last two keywords.
    """
    if not is_name(name):
        raise TypeError(f"a draft's name must be a string or a path, not {type(name).__name__}")
    if name in NOTHING_TO_LOAD and not os.path.exists(name):
        raise ValueError(f'"{name}" has nothing to load: give that word to the decoder as its draft')
    keywords: Keywords = {"revision": revision, "token": token, "cache_dir": cache_dir}
    keywords |= {"local_files_only": local_files_only, "trust_remote_code": trust_remote_code}
    keywords["attn_implementation"] = attn_implementation
    return _load_draft(os.fspath(name), unwrap(target), dtype, keywords)


def _load_draft(
    name: str, target: PreTrainedModel, dtype: torch.dtype | str, keywords: Keywords
) -> PreTrainedModel | Head:
    hub = only(HUB, keywords)
    if locate_gguf(name):
        return load_model(name, dtype, target.device, **keywords)
    if head := load_mtp(target, hub) if name == MTP else load_head(name, target, hub):
        return head
    return load_model(name, dtype, target.device, **keywords)
