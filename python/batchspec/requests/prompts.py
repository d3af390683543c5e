"""From a prompt in any of its forms to token ids. One that cannot fit is refused before it is all read."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from batchspec.cache.row import Media
from batchspec.errors import UnsupportedModelError
from batchspec.model.facts import ModelFacts
from batchspec.model.vision import See
from batchspec.requests.chat import Chat
from batchspec.requests.images import ImageReader
from batchspec.requests.settings import Settings

_CHUNK = 2**15  # characters whose tokens are counted at a time


class Prompt(NamedTuple):
    tokens: list[int]
    is_chat: bool = False
    opens_turn: bool = False  # the answer is a new message, and does not continue the last one
    begun: str = ""  # the content of the message that it continues
    media: Media | None = None


@dataclass(frozen=True)
class Deferred:
    """A prompt that can be made only once it is known how the target takes images."""

    make: Callable[[See], Prompt]


class PromptEncoder:
    """Encodes the prompts of one call."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, facts: ModelFacts, images: ImageReader
    ) -> None:
        self._tokenizer, self._facts, self._images = tokenizer, facts, images
        self._checked: set[str] = set()  # the template's inputs, so that each is warned about only once

    def __call__(self, prompt: object, settings: Settings) -> Prompt:
        if isinstance(prompt, Deferred):
            return prompt.make(self._images.see)
        if hasattr(prompt, "tolist"):
            self._check_count(max(getattr(prompt, "shape", ()), default=0), "tokens")
            prompt = prompt.tolist()
        if not isinstance(prompt, str | list | tuple):
            raise TypeError(f"expected a string, token ids or chat messages, not {type(prompt).__name__}")
        if not prompt:
            return Prompt([])
        if not isinstance(prompt, str) and not isinstance(prompt[0], Mapping):
            self._check_count(len(prompt), "tokens")
            try:
                return Prompt([operator.index(token) for token in prompt])
            except TypeError:
                raise TypeError("token ids must be integers") from None
        if self._tokenizer is None:
            raise ValueError("it is not token ids, and the decoder has no tokenizer")
        if not isinstance(prompt, str):
            return self._encode_chat(self._tokenizer, prompt, settings)
        check_text(self._tokenizer, prompt, self._facts)
        return Prompt(list(self._tokenizer(prompt, verbose=False)["input_ids"]))

    def _encode_chat(
        self, tokenizer: PreTrainedTokenizerBase, messages: Sequence[object], settings: Settings
    ) -> Prompt:
        self._check_count(len(messages), "messages")
        chat = Chat(tokenizer, messages, settings)
        if chat.size > _CHUNK:
            check_text(tokenizer, chat.text(), self._facts)
        tokens, media = self._images(chat) if chat.images else (chat.tokens(), None)
        for name in [name for name in chat.inputs if name not in self._checked]:
            if chat.ignores(name, tokens):
                warnings.warn(f"{name} has no effect: the chat template does not read it", stacklevel=1)
            self._checked.add(name)
        return Prompt(tokens, True, not chat.continues, chat.begun, media)

    def _check_count(self, count: int, unit: str) -> None:
        if count >= self._facts.max_length:
            raise too_long(f"its {count} {unit}", self._facts)


def check_text(tokenizer: PreTrainedTokenizerBase, text: str, facts: ModelFacts) -> None:
    """Refuses a text as soon as its start alone passes the context."""
    text.encode()  # names a lone surrogate, which the tokenizer would call a wrong type
    if len(text) <= max(_CHUNK, facts.max_length):
        return
    room = facts.max_length * 9 // 8 + 1024  # with more to spare than the cuts add to the count
    for start in range(0, len(text), _CHUNK):
        room -= len(tokenizer(text[start : start + _CHUNK], verbose=False)["input_ids"])
        if room < 0:
            raise too_long(f"the tokens of its {len(text):,} characters", facts)


def check_ids(owner: str, ids: list[int], facts: ModelFacts) -> None:
    if ids and not 0 <= min(ids) <= max(ids) < facts.vocab_size:
        outside = next(token for token in ids if not 0 <= token < facts.vocab_size)
        raise ValueError(f"{owner} has the token id {outside}, outside the vocabulary of {facts.vocab_size}")


def too_long(sizes: str, facts: ModelFacts) -> ValueError:
    """The error for a request of these sizes, which passes the model's last position."""
    context = facts.max_length - 1
    if facts.past_max_length:
        return UnsupportedModelError(f"{sizes} pass position {context}, where {facts.past_max_length}")
    return ValueError(f"{sizes} do not fit in the model's context of {context}")
