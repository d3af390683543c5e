"""Loading models and tokenizers by name."""

import contextlib
import copy
import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file

from batchspec.checkpoints.build import Contents, build
from batchspec.checkpoints.load import folder_contents, gguf_contents, open_gguf
from batchspec.checkpoints.names import locate_gguf
from batchspec.draft_names import DRAFT_NAMES, MTP, NOTHING_TO_LOAD
from batchspec.drafters.heads.head import Head
from batchspec.drafters.heads.load import load_head, load_mtp
from batchspec.errors import UnsupportedModelError
from batchspec.model.weights.formats import FORMATS
from batchspec.model.weights.packed import give_floats
from batchspec.model.wrappers import unwrap
from batchspec.requests.settings import suggest

Keywords = dict[str, Any]  # of transformers' `from_pretrained`

# These say how to reach any repository, and `_HUB` also where in one the files lie.
_ACCESS = ("token", "cache_dir", "local_files_only", "force_download", "proxies")
_HUB = (*_ACCESS, "revision", "subfolder")
_SOURCE = (*_HUB, "trust_remote_code", "code_revision", "gguf_file")  # for a config or a tokenizer
_SHARED = (*_ACCESS, "trust_remote_code", "attn_implementation")  # with a draft
_PLACEMENT = ("device_map", "distributed_config", "tp_plan", "tp_size")
# Packed weights are loaded with these, and not at all with the next.
_FOR_PACKED = ("attn_implementation", "experts_implementation", "generation_config", "key_mapping")
_NOT_FOR_PACKED = ("quantization_config", "distributed_config", "tp_plan", "tp_size", "max_memory")
_WITH_VISION_TOWER = ("qwen3_5", "qwen3_5_moe")
# transformers takes any other keyword for a field of the config, and so would take a mistyped option.
KEYWORDS = (
    *(*_SOURCE, *_PLACEMENT, "device_mesh", "max_memory", "offload_folder", "offload_buffers"),
    *("config", "generation_config", "quantization_config", "fusion_config", "torch_dtype"),
    *("attn_implementation", "experts_implementation", "adapter_kwargs", "adapter_name"),
    *("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels"),
    *("variant", "use_safetensors", "weights_only", "disable_mmap", "key_mapping", "ignore_mismatched_sizes"),
    *("tqdm_class", "low_cpu_mem_usage", "offload_state_dict"),
)

# Put before a chat template, it turns each message's text into a list of one part.
_TEXT_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set m = dict(m, content=[dict(type='text', text=m.content)]) if m.content is string else m -%}"
    "{%- set given.messages = given.messages + [m] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)


def is_name(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def take_keywords(given: Keywords, options: Iterable[str]) -> Keywords:
    """Removes transformers' keywords from `given` and returns them. All the rest must be among `options`."""
    for name in given:
        if name not in (known := (*options, *KEYWORDS)):
            hint = suggest(name, known) or "; to change a field of the model's config, pass config="
            raise TypeError(f"{name!r} is neither an option nor a loading keyword of transformers{hint}")
    return {name: given.pop(name) for name in KEYWORDS if name in given}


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
        _auto_class(*_base_of(target, keywords) or (target, keywords))
    if is_name(draft) and draft not in DRAFT_NAMES:
        if place := locate_gguf(draft):
            open_gguf(*place, _only(_ACCESS, keywords))
        else:
            stored = _read_json(draft, "config.json", _only(_ACCESS, keywords)) or {}
            _refuse_encoder_decoder(draft, stored.get("is_encoder_decoder"))
            if not (stored or os.path.exists(draft)) and (hint := suggest(os.fspath(draft), DRAFT_NAMES)):
                raise OSError(f"there is no draft model {draft}{hint}")
    tokenizer = tokenizer or load_tokenizer(target, **keywords)
    model = load_model(target, dtype, device, quantization, **keywords)
    if is_name(draft) and draft not in NOTHING_TO_LOAD:
        shared = (*_SHARED, *_HUB) if draft == MTP else _SHARED  # which lies in the target's own files
        draft = _load_draft(os.fspath(draft), model, dtype, _only(shared, keywords))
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
    base, options = _base_of(name, keywords) or (name, keywords)
    own = keywords.get("adapter_kwargs", {})
    # The search for an adapter goes by these alone.
    options = options | {"adapter_kwargs": _only(_HUB, options) | (own if base == name else {})}
    if contents := _packable(base, quantization, options):
        model = build(contents, dtype, quantization, _only(_FOR_PACKED, options))
    elif quantization:
        raise ValueError(f'quantization="{quantization}" cannot round {base}, which only transformers loads')
    else:
        model = _auto_class(base, options).from_pretrained(base, **_without_prompt(options))
    if base != name:
        hub = _only(_HUB, keywords) | own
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
    hub, config = _only(_HUB, keywords), keywords.get("config")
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
    if others := list(_only(_NOT_FOR_PACKED, keywords)):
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


def load_tokenizer(name: str, **keywords: Any) -> PreTrainedTokenizerBase | None:
    """Loads a model's tokenizer. A subfolder without one has its repository's, and an adapter its base's."""
    if place := locate_gguf(name, keywords.get("gguf_file")):
        return open_gguf(*place, _only(_HUB, keywords)).tokenizer()
    base = _base_of(name, keywords)
    places = [(name, keywords), *[(name, keywords | {"subfolder": ""})] * bool(keywords.get("subfolder"))]
    found = (place for place in places if _read_json(place[0], "tokenizer_config.json", place[1]) is not None)
    name, keywords = next(found, base or places[0])
    tokenizer = AutoTokenizer.from_pretrained(name, **_without_prompt(_only(_SOURCE, keywords)))
    # Some multimodal checkpoints keep their template in a file that only a processor reads.
    file = None if tokenizer.chat_template else _read_json(name, "chat_template.json", keywords)
    return _with_template(tokenizer, tokenizer.chat_template or (file or {}).get("chat_template"))


def load_processor(name: str, keywords: Keywords) -> ProcessorMixin:
    """Loads the processor of a model that takes images. An adapter has its base model's."""
    keywords = {keyword: value for keyword, value in keywords.items() if value is not None}
    name, keywords = _base_of(name, keywords) or (name, keywords)
    try:
        processor = AutoProcessor.from_pretrained(name, **_without_prompt(_only(_SOURCE, keywords)))
    except (ImportError, OSError, ValueError) as error:
        raise ValueError(
            f"the processor of {name} does not load: {' '.join(str(error).split()):.400}"
        ) from error
    if not isinstance(processor, ProcessorMixin):
        raise ValueError(f"{name} has no processor for images")
    return processor


class Preprocessors(NamedTuple):
    """A tokenizer, and what finds the processor when an image comes. Text must not need Pillow."""

    tokenizer: PreTrainedTokenizerBase | None
    processor: Callable[[], ProcessorMixin]


def preprocessors(given: PreTrainedTokenizerBase | ProcessorMixin | Preprocessors | None) -> Preprocessors:
    def processor() -> ProcessorMixin:
        if not isinstance(given, ProcessorMixin):
            raise ValueError("images need the model's processor: give the decoder that for its tokenizer")
        return given

    return given if isinstance(given, Preprocessors) else Preprocessors(text_tokenizer(given), processor)


def text_tokenizer(given: PreTrainedTokenizerBase | ProcessorMixin | None) -> PreTrainedTokenizerBase | None:
    """The tokenizer inside a processor, with the processor's chat template. Any other stays as it is."""
    if not isinstance(given, ProcessorMixin):
        return given
    return _with_template(given.tokenizer, given.chat_template or given.tokenizer.chat_template)


def _with_template(
    tokenizer: PreTrainedTokenizerBase, template: str | dict[str, str] | None
) -> PreTrainedTokenizerBase:
    """The tokenizer with this template. One that reads only lists of parts is made to read strings too."""
    if isinstance(template, str) and not _shows_text(tokenizer, template):
        adapted = _TEXT_AS_PARTS + template
        template = adapted if _shows_text(tokenizer, adapted) else template
    if template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def _shows_text(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    chat = [{"role": "user", "content": "Some words."}]
    with contextlib.suppress(Exception):  # a template is a program, and raises what it likes
        return "Some words." in tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    return False


def _only(names: Iterable[str], keywords: Keywords) -> Keywords:
    return {name: keywords[name] for name in names if name in keywords}


def _without_prompt(keywords: Keywords) -> Keywords:
    """The keywords with `trust_remote_code` decided. Otherwise transformers would ask on the terminal."""
    return keywords | {"trust_remote_code": bool(keywords.get("trust_remote_code"))}


def _placement(dtype: torch.dtype | str, device: torch.device | str | None, keywords: Keywords) -> Keywords:
    """Checks a dtype and a device, and returns transformers' keywords for them."""
    if isinstance(dtype, str) and dtype != "auto" and type(getattr(torch, dtype, None)) is not torch.dtype:
        raise ValueError(f'dtype must be "auto" or the name of a torch dtype, not {dtype!r}')
    if not (placed := list(_only(_PLACEMENT, keywords))):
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
    return AutoConfig.from_pretrained(config, **_without_prompt(_only(_SOURCE, keywords)))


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


def _base_of(name: str, keywords: Keywords) -> tuple[str, Keywords] | None:
    """If `name` holds an adapter alone, its base model and the keywords for that, which lies elsewhere."""
    if keywords.get("gguf_file") or _read_json(name, "config.json", keywords) is not None:
        return None
    if (adapter := _read_json(name, "adapter_config.json", keywords)) is None:
        return None
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"the adapter in {name} does not name its base model")
    return base, keywords | {"revision": adapter.get("revision"), "subfolder": ""}


def _read_json(name: str, file: str, keywords: Keywords) -> dict[str, Any] | None:
    """A model's JSON file, or None if it cannot be had. Where that matters, transformers gives the reason."""
    try:
        path = cached_file(name, file, **_only(_HUB, keywords))
    except OSError:
        return None
    content: dict[str, Any] | None = path and json.loads(Path(path).read_bytes())
    return content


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
    hub = _only(_HUB, keywords)
    if locate_gguf(name):
        return load_model(name, dtype, target.device, **keywords)
    if head := load_mtp(target, hub) if name == MTP else load_head(name, target, hub):
        return head
    return load_model(name, dtype, target.device, **keywords)


def load_draft_tokenizer(name: object, draft: object, keywords: Keywords) -> PreTrainedTokenizerBase | None:
    """The tokenizer of a draft model that was loaded by name, if it has one."""
    shared = _only(_SHARED, keywords)
    if not isinstance(name, str | os.PathLike) or not isinstance(draft, PreTrainedModel):
        return None
    if not locate_gguf(name) and _read_json(os.fspath(name), "tokenizer_config.json", shared) is None:
        return None
    with contextlib.suppress(OSError, ValueError, ImportError):  # the draft then has the target's tokens
        return _unless_empty(load_tokenizer(os.fspath(name), **shared))
    return None


def local_tokenizer(model: PreTrainedModel) -> PreTrainedTokenizerBase | None:
    """The tokenizer that came with a model, if it is on disk."""
    if not model.name_or_path:
        return None
    try:
        if locate_gguf(model.name_or_path):
            return load_tokenizer(model.name_or_path, local_files_only=True)
        tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # a model need not come with a tokenizer
        return None
    return _unless_empty(tokenizer)


def _unless_empty(tokenizer: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase | None:
    """The tokenizer, unless it has only its special tokens, as one may that loaded without its files."""
    return tokenizer if tokenizer and len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None
