"""From chat messages, in transformers' form or OpenAI's, to token ids."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

# `apply_chat_template` takes these for itself, and they would cut, pad or replace the prompt.
RESERVED = (
    *("conversation", "messages", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "tokenize", "tokenizer_kwargs", "padding", "truncation", "max_length"),
    *("return_tensors", "return_dict", "return_assistant_tokens_mask"),
)


def encode_chat(tokenizer: Any, chat: Sequence[Any], settings: dict[str, Any]) -> tuple[list[int], bool]:
    """The ids, and whether they open a new turn rather than continue the last message."""
    if not all(isinstance(message, Mapping) and "role" in message for message in chat):
        raise ValueError("each chat message must be a mapping with a role")
    messages = list(map(_plain, chat))
    if (goes_on := settings.get("continue_final_message")) is None:
        goes_on = messages[-1]["role"] == "assistant"
    try:
        # Not by way of text: Mistral's tokenizers would encode their own control tokens as words.
        ids = tokenizer.apply_chat_template(
            messages,
            tools=settings.get("tools") or None,
            add_generation_prompt=not goes_on,
            continue_final_message=goes_on,
            tokenize=True,
            return_dict=False,
            **settings.get("chat_template_kwargs") or {},
        )
    except Exception as error:  # a template is a program, and raises what it likes
        raise ValueError(f"the chat template refused it: {error}") from error
    return list(ids), not goes_on


def _plain(given: Mapping[str, Any]) -> dict[str, Any]:
    """The message as every template takes it: content that is a string, and arguments that are a dict."""
    message = {name: value for name, value in given.items() if value is not None}
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list | tuple):
        message["content"] = "".join(map(_text, content))
    elif content is None and calls:
        message["content"] = ""
    elif content is None and "content" in given:
        raise ValueError("a message's content may be null only beside tool_calls")
    if isinstance(message.get("content"), str):
        message["content"].encode()  # names a lone surrogate, which the tokenizer would call a wrong type
    if isinstance(calls, list | tuple):
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
    return message


def _text(part: Any) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str):
        return str(part["text"])
    kind = part.get("type") if isinstance(part, Mapping) else None
    if any(medium in str(kind) for medium in ("image", "video", "audio")):
        raise ValueError(f"images, video and audio are not supported: got {kind}")
    raise ValueError(f'each part of a message must be {{"type": "text", "text": ...}}, not {part!r:.60}')


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI's format holds them as JSON text, which a template would quote a second time."""
    with contextlib.suppress(KeyError, TypeError, ValueError):
        if isinstance(arguments := json.loads(call["function"]["arguments"]), dict):
            return {**call, "function": {**call["function"], "arguments": arguments}}
    return call
