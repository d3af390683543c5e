"""Tokenizers and processors: loading them, and fitting their chat templates."""

import contextlib
import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import (
    AutoProcessor,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)

from batchspec.checkpoints.load import open_gguf
from batchspec.checkpoints.names import locate_gguf
from batchspec.loading.source import (
    HUB,
    SHARED,
    SOURCE,
    Keywords,
    base_of,
    only,
    read_json,
    without_prompt,
)

# Put before a chat template, it turns each message's text into a list of one part.
_TEXT_AS_PARTS = (
    "{%- set given = namespace(messages=[]) -%}{%- for m in messages -%}"
    "{%- set m = dict(m, content=[dict(type='text', text=m.content)]) if m.content is string else m -%}"
    "{%- set given.messages = given.messages + [m] -%}{%- endfor -%}{%- set messages = given.messages -%}"
)


def load_tokenizer(name: str, **keywords: Any) -> PreTrainedTokenizerBase | None:
    """Loads a model's tokenizer. A subfolder without one has its repository's, and an adapter its base's."""
    if place := locate_gguf(name, keywords.get("gguf_file")):
        return open_gguf(*place, only(HUB, keywords)).tokenizer()
    base = base_of(name, keywords)
    places = [(name, keywords), *[(name, keywords | {"subfolder": ""})] * bool(keywords.get("subfolder"))]
    found = (place for place in places if read_json(place[0], "tokenizer_config.json", place[1]) is not None)
    name, keywords = next(found, base or places[0])
    tokenizer = AutoTokenizer.from_pretrained(name, **without_prompt(only(SOURCE, keywords)))
    # Some multimodal checkpoints keep their template in a file that only a processor reads.
    file = None if tokenizer.chat_template else read_json(name, "chat_template.json", keywords)
    return _with_template(tokenizer, tokenizer.chat_template or (file or {}).get("chat_template"))


def load_processor(name: str, keywords: Keywords) -> ProcessorMixin:
    """Loads the processor of a model that takes images. An adapter has its base model's."""
    keywords = {keyword: value for keyword, value in keywords.items() if value is not None}
    name, keywords = base_of(name, keywords) or (name, keywords)
    try:
        processor = AutoProcessor.from_pretrained(name, **without_prompt(only(SOURCE, keywords)))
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


def load_draft_tokenizer(name: object, draft: object, keywords: Keywords) -> PreTrainedTokenizerBase | None:
    """The tokenizer of a draft model that was loaded by name, if it has one."""
    shared = only(SHARED, keywords)
    if not isinstance(name, str | os.PathLike) or not isinstance(draft, PreTrainedModel):
        return None
    if not locate_gguf(name) and read_json(os.fspath(name), "tokenizer_config.json", shared) is None:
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
