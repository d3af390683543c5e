"""Loading by name, and telling whether two models speak the same tokens.

`hub` stands for the keywords `revision`, `token`, `cache_dir` and `local_files_only`.
"""

import contextlib
import copy
import json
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
    AutoTokenizer,
    ProcessorMixin,
)
from transformers.utils import cached_file

from batchspec.drafters.heads.load import load_head, load_mtp
from batchspec.model.wrappers import unwrap

# Put before a chat template, it turns each message's text into a list of one part.
_TEXT_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set m = dict(m, content=[dict(type='text', text=m.content)]) if m.content is string else m -%}"
    "{%- set given.messages = given.messages + [m] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)


def is_name(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def load_model(
    name: str,
    dtype: torch.dtype | str,
    device: torch.device | str | None,
    *,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
    experts_implementation: str | None = None,
    **hub: Any,
) -> Any:
    """A causal language model, a multimodal model around one, or either with the adapter in `name`."""
    if isinstance(dtype, str) and dtype != "auto" and type(getattr(torch, dtype, None)) is not torch.dtype:
        raise ValueError(f'dtype must be "auto" or the name of a torch dtype, not {dtype!r}')
    choices = {"attn_implementation": attn_implementation, "experts_implementation": experts_implementation}
    options: dict[str, Any] = {option: value for option, value in choices.items() if value is not None}
    options |= {"dtype": dtype, "device_map": device if device == "auto" else _usable(device)}

    base, base_hub = _base_of(name, hub) or (name, hub)
    source = base_hub | {"trust_remote_code": bool(trust_remote_code)}  # None would ask on the terminal
    options["adapter_kwargs"] = dict(base_hub)  # the search for an adapter goes by these alone
    model = _auto_class(AutoConfig.from_pretrained(base, **source)).from_pretrained(base, **source, **options)
    if base != name:
        report = model.load_adapter(os.fspath(name), adapter_kwargs=hub)
        if unused := sorted(report.unexpected_keys):
            raise ValueError(f"the adapter in {name} does not fit {base}, which has no {unused[0]}")
    return model


def load_tokenizer(name: str, *, trust_remote_code: bool = False, **hub: Any) -> Any:
    """An adapter that comes without one has its base model's."""
    if (base := _base_of(name, hub)) and _read_json(name, "tokenizer_config.json", hub) is None:
        name, hub = base
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=bool(trust_remote_code), **hub)
    # Some multimodal checkpoints keep their template in a file that only a processor reads.
    file = None if tokenizer.chat_template else _read_json(name, "chat_template.json", hub)
    return _with_template(tokenizer, tokenizer.chat_template or (file or {}).get("chat_template"))


def text_tokenizer(given: Any) -> Any:
    """The tokenizer inside a processor, with the processor's chat template. Any other stays as it is."""
    if not isinstance(given, ProcessorMixin):
        return given
    return _with_template(given.tokenizer, given.chat_template or given.tokenizer.chat_template)


def _with_template(tokenizer: Any, template: Any) -> Any:
    """A processor's template may read only lists of parts, and drop a message that is a string."""
    if isinstance(template, str) and not _shows_text(tokenizer, template):
        adapted = _TEXT_AS_PARTS + template
        template = adapted if _shows_text(tokenizer, adapted) else template
    if template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def _shows_text(tokenizer: Any, template: str) -> bool:
    chat = [{"role": "user", "content": "Some words."}]
    with contextlib.suppress(Exception):  # a template is a program, and raises what it likes
        return "Some words." in tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    return False


def _usable(device: torch.device | str | None) -> torch.device:
    try:
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {device!r} cannot be used: {error}") from error


def _auto_class(config: Any) -> Any:
    """Where a checkpoint serves both, the causal class may leave its vision tower on disk."""
    remote_classes = getattr(config, "auto_map", ())
    causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in remote_classes
    wraps = not causal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if wraps else AutoModelForCausalLM


def _base_of(name: str, hub: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """If `name` holds an adapter alone, its base model. That has a revision of its own."""
    if _read_json(name, "config.json", hub) is not None:
        return None
    if (adapter := _read_json(name, "adapter_config.json", hub)) is None:
        return None
    if not (base := adapter.get("base_model_name_or_path")):
        raise ValueError(f"the adapter in {name} does not name its base model")
    return base, hub | {"revision": adapter.get("revision")}


def _read_json(name: str, file: str, hub: dict[str, Any]) -> dict[str, Any] | None:
    """None if it cannot be had. Where that matters, transformers then gives the reason."""
    try:
        path = cached_file(name, file, **hub)
    except OSError:
        return None
    content: dict[str, Any] | None = path and json.loads(Path(path).read_bytes())
    return content


def load_draft(
    name: str | os.PathLike[str],
    target: Any,
    *,
    dtype: torch.dtype | str = "auto",
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
) -> Any:
    """The draft in a folder or on the Hub, for a loaded target. Its config tells which kind it is.

    A DFlash or EAGLE-3 head, or with "mtp" the target's own prediction layer, gets the target's device and
    dtype. An ordinary model gets its device, and alone takes `dtype` and the last two keywords.
    """
    if not is_name(name):
        raise TypeError(f"a draft's name must be a string or a path, not {type(name).__name__}")
    name, target = os.fspath(name), unwrap(target)
    hub: dict[str, Any] = {"revision": revision, "token": token, "cache_dir": cache_dir}
    hub["local_files_only"] = local_files_only
    if head := load_mtp(target, hub) if name == "mtp" else load_head(name, target, hub):
        return head
    hub |= {"trust_remote_code": trust_remote_code, "attn_implementation": attn_implementation}
    return load_model(name, dtype, target.device, **hub)


def tokenizer_difference(target: Any, draft: Any, tokenizer: Any) -> str | None:
    """A plain sign that the draft's token ids mean something else, from files that are already on disk."""
    ours = _local_tokenizer(target) if tokenizer is None else tokenizer
    if ours is not None and (theirs := _local_tokenizer(draft)) is not None:
        first, second = ours.get_vocab(), theirs.get_vocab()
        shared = sum(second.get(token) == id_ for token, id_ in first.items())
        differ = shared < 0.9 * min(len(first), len(second))
        return f"the tokenizers differ, and give only {shared} tokens the same id" if differ else None
    sizes = [model.get_input_embeddings().weight.shape[0] for model in (target, draft)]
    if min(sizes) < 0.8 * max(sizes):  # more than padding or added tokens explain
        return f"the tokenizers seem to differ, with vocabularies of {sizes[0]} and {sizes[1]}"
    return None


def _local_tokenizer(model: Any) -> Any:
    if not model.name_or_path:
        return None
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            model.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # this only serves a warning, and a model need not come with a tokenizer
        return None
    # Without its files, a tokenizer may load with its special tokens alone.
    return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 2 else None
