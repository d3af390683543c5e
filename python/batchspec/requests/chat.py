"""From chat messages, in transformers' form or OpenAI's, to token ids."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from batchspec import hf_private
from batchspec.requests.image_files import PART_TYPES, ImageFile

# `apply_chat_template` takes these for itself, and they would cut, pad or replace the prompt.
RESERVED = (
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)

Message = Mapping[str, Any]


class Chat:
    """Messages, and the settings with which the tokenizer's template reads them."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, messages: Sequence[object], settings: Mapping[str, Any]
    ) -> None:
        self.images: list[ImageFile] = []
        self._tokenizer, self._messages = tokenizer, [_plain(message, self.images) for message in messages]
        self.inputs = dict(settings.get("chat_template_kwargs") or {})  # the template's, besides the messages
        if settings.get("tools"):
            self.inputs["tools"] = settings["tools"]
        self.images_kwargs = dict(settings.get("images_kwargs") or {})
        continues = settings.get("continue_final_message")
        self.continues: bool = self._messages[-1]["role"] == "assistant" if continues is None else continues

    @property
    def size(self) -> int:
        """Roughly how many characters the template is given."""
        return len(repr((self._messages, self.inputs)))

    @property
    def begun(self) -> str:
        """The content of the message that the answer continues."""
        return str(self._messages[-1].get("content", "")) if self.continues else ""

    def tokens(self) -> list[int]:
        """The prompt's ids. Mistral's tokenizers would encode the control tokens in `text` as words."""
        return list(self._apply(self.inputs, tokenize=True))

    def process(self, processor: ProcessorMixin, images: Sequence[object]) -> dict[str, Any]:
        """What a processor makes of the chat with these images, as a batch of one."""
        unplaced = iter(images)

        def parts(content: str | list[Message]) -> list[Message]:
            given = [{"type": "text", "text": content}] if isinstance(content, str) else content
            return [{**part, "image": next(unplaced)} if part["type"] == "image" else part for part in given]

        messages = [{**message, "content": parts(message.get("content", ""))} for message in self._messages]
        # It would take any that the template does not read for its own keywords, such as images to fetch.
        read = hf_private.template_variables(processor) | {"tools"}
        try:
            return dict(
                processor.apply_chat_template(
                    messages,
                    add_generation_prompt=not self.continues,
                    continue_final_message=self.continues,
                    tokenize=True,
                    return_dict=True,
                    return_tensors="pt",
                    processor_kwargs={"images_kwargs": dict(self.images_kwargs)},
                    **{name: value for name, value in self.inputs.items() if name in read},
                )
            )
        except Exception as error:  # its template is a program too
            raise ValueError(f"the processor refused it: {error!r:.300}") from error

    def text(self) -> str:
        """The prompt as text, or the messages' own text where only tokenizing can make a prompt of them."""
        if not self._template:
            return "".join(str(message.get("content", "")) for message in self._messages)
        return str(self._apply(self.inputs, tokenize=False))

    def ignores(self, name: str, tokens: list[int]) -> bool:
        """Whether the template plainly does not read this one of the `inputs`. `tokens` is the prompt."""
        if name != "tools":  # a variable that is read may still change nothing
            return bool(self._template) and name not in str(self._template)
        with contextlib.suppress(ValueError):
            return list(self._apply(self.inputs | {name: None}, tokenize=True)) == tokens
        return False

    @property
    def _template(self) -> str | dict[str, str] | None:
        return getattr(self._tokenizer, "chat_template", None)

    def _apply(self, inputs: dict[str, object], tokenize: bool) -> Any:
        try:
            return self._tokenizer.apply_chat_template(
                self._messages,
                add_generation_prompt=not self.continues,
                continue_final_message=self.continues,
                tokenize=tokenize,
                return_dict=False,
                **inputs,
            )
        except Exception as error:  # a template is a program, and raises what it likes
            raise ValueError(f"the chat template refused it: {error}") from error


def _plain(given: object, images: list[ImageFile]) -> Message:
    """The message as every template takes it: content that is a string, and arguments that are a dict.

    Content with images stays a list of parts, and its images are added to `images`.
    """
    if not (isinstance(given, Mapping) and given.get("role") is not None):
        raise ValueError("each chat message must be a mapping with a role")
    message = {name: value for name, value in given.items() if value is not None}
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list | tuple):
        parts = [_part(part, images) for part in content]
        has_images = any(part["type"] == "image" for part in parts)
        message["content"] = parts if has_images else "".join(part["text"] for part in parts)
    elif content is None and calls:
        message["content"] = ""
    elif content is None and "content" in given:
        raise ValueError("a message's content may be null only beside tool_calls")
    if isinstance(message.get("content"), str):
        message["content"].encode()  # names a lone surrogate, which the tokenizer would call a wrong type
    if isinstance(calls, list | tuple):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _part(part: object, images: list[ImageFile]) -> Message:
    kind = part.get("type") if isinstance(part, Mapping) else None
    if isinstance(part, Mapping) and kind == "text" and isinstance(part.get("text"), str):
        part["text"].encode()  # names a lone surrogate
        return {"type": "text", "text": part["text"]}
    if isinstance(part, Mapping) and kind in PART_TYPES:
        images.append(ImageFile.of(part, len(images) + 1))
        return {"type": "image"}
    if any(medium in str(kind) for medium in ("video", "audio")):
        raise ValueError(f"video and audio are not supported: got {kind}")
    raise ValueError(
        f'each part of a message must be of type "text", "image" or "image_url", not {part!r:.60}'
    )


def _with_parsed_arguments(call: Any) -> Any:
    """The call with its arguments as a dict. A template would quote OpenAI's JSON text a second time."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
