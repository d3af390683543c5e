"""A chat's answer as a message. transformers parses it, by a response template."""

import functools
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from batchspec import hf_private
from batchspec.messages import REASONING_FIELDS, Message
from batchspec.requests.stops import first_stop
from batchspec.sampling.sequence import Sequence

Spec = Mapping[str, Any]  # a response template, or one of its fields, as transformers takes it

CALLS = "tool_calls"


def default_template(tokenizer: PreTrainedTokenizerBase | None, config: PreTrainedConfig) -> Spec | None:
    """The tokenizer's response template, or else the one that transformers keeps for this type of model."""
    if own := getattr(tokenizer, "response_template", None):
        try:
            check_template(own)
        except ValueError as error:  # as one that was written for a later transformers may be
            warnings.warn(f"answers are not parsed: the tokenizer's {error}", stacklevel=1)
            return None
        return dict(own)
    if not (tokenizer and (spec := hf_private.fallback_response_template(config.model_type))):
        return None
    # It serves a whole family, of which some members never reason. Older releases also name that field
    # differently from the chat templates that read it.
    fields = dict(spec["fields"])
    for name in fields.keys() & REASONING_FIELDS:
        field = fields.pop(name)
        known = f"{tokenizer.chat_template}{tokenizer.get_added_vocab()}"
        fields |= {REASONING_FIELDS[0]: field} if field.get("close", "") in known else {}
    return {**spec, "fields": fields}


def check_template(spec: object) -> None:
    try:
        hf_private.load_response_template(spec)
    except (ValueError, TypeError) as error:
        raise ValueError(f"response_template cannot be used: {error}") from None


@dataclass(frozen=True)
class Turn:
    """The assistant's turn that a chat's prompt ends in, and how to read what the model adds to it."""

    tokenizer: PreTrainedTokenizerBase
    spec: Spec
    prompt: str

    @functools.cached_property
    def fields(self) -> Mapping[str, hf_private.ResponseTemplateField]:
        """The template's fields, with their delimiters compiled."""
        return dict(hf_private.load_response_template(self.spec).fields)

    @property
    def reasoning(self) -> hf_private.ResponseTemplateField | None:
        return next((self.fields[name] for name in REASONING_FIELDS if name in self.fields), None)

    @functools.cached_property
    def begun(self) -> str:
        """What the prompt has already written of the turn.

        Without the template's anchor, transformers would take all the prompt for that.
        """
        anchor = hf_private.load_response_template(self.spec).start_anchor_re
        if anchors := list(anchor.finditer(self.prompt)):
            return self.prompt[anchors[-1].end() :]
        opening = self.reasoning and self.reasoning.open_re
        starts = opening.finditer(self.prompt) if opening else ()
        return next((self.prompt[m.start() :] for m in starts if not self.prompt[m.end() :].strip()), "")

    def parse(self, tools: list[object] | None, continues: bool, row: Sequence, text: str) -> Message:
        """The row's answer as a message. What cannot be parsed stays in the content."""
        answer = self._answer(row, continues)
        for spec in self._templates(answer):
            if message := self.read(answer, spec, self.begun, tools):
                return message
        return plain_message("", row, text)

    def read(
        self, answer: str | list[int], spec: Spec, begun: str = "", tools: list[object] | None = None
    ) -> Message | None:
        """The parsed answer, or None if it does not fit the template or has a call that cannot be made."""
        try:
            parsed = self.tokenizer.parse_response(answer or "", spec, prefix=begun, tools=tools)
            message = {"role": "assistant", "content": ""} | {
                k: v for k, v in parsed.items() if v is not None
            }
            if CALLS in message:
                message[CALLS] = list(_calls(message[CALLS]))
        except Exception as error:  # a template is a program, and raises what it likes
            # `tokenizers` raises the base class itself for ids whose bytes are not valid text.
            if type(error) is Exception and not isinstance(answer, str):
                return self.read(decode(self.tokenizer, answer), spec, begun, tools)
            return None
        return message

    def read_call(self, text: str) -> Message | None:
        """As `read`, for the text of one call."""
        return self.read(text, {**self.spec, "fields": {CALLS: self.spec["fields"][CALLS]}})

    def _answer(self, row: Sequence, continues: bool) -> str | list[int]:
        """What to parse: the new tokens, which tell a special one from its spelling, or else their text.

        Text is needed to cut off a stop string, and to keep the space with which an answer goes on.
        """
        tokens, stopped = row.new_tokens, row.finish_reason == "stop"
        if stopped and tokens[-1] in row.eos:
            end, stopped = decode(self.tokenizer, tokens[-1:]), False
            closings = [field.close_re for field in self.fields.values() if not field.open_re]
            if not any(closing and closing.search(end) for closing in closings):  # it would become content
                tokens.pop()
        if not continues and not (stopped and row.stop_strings):
            return tokens
        before = row.tokens[: row.num_prompt_tokens] if continues else []
        text = decode(self.tokenizer, before + tokens)[len(self.prompt) if continues else 0 :]
        return text[: first_stop(text, 0, row.stop_strings) if stopped else None]

    def _templates(self, answer: str | list[int]) -> Iterator[Spec]:
        """The template, then one that passes over the calls that it cannot parse, then one without calls."""
        yield self.spec
        if CALLS not in self.fields or not (opening := self.fields[CALLS].open_re):
            return
        spec = self.spec
        if (content := spec["fields"].get("content")) and content.get("content", "text") == "text":
            # Otherwise only the last stretch of content would be kept.
            spec = with_field(spec, "content", {"join": "\n", **content, "repeats": True})
        if bad := [re.escape(call.strip()) for call in self._call_texts(answer) if not self.read_call(call)]:
            field = {key: value for key, value in spec["fields"][CALLS].items() if key != "open"}
            sparing = rf"(?!\s*(?:{'|'.join(bad)}))(?:{opening.pattern})"
            yield with_field(spec, CALLS, field | {"open_pattern": sparing})
        yield with_field(spec, CALLS, None)

    def _call_texts(self, answer: str | list[int]) -> list[str]:
        """The text of each call, delimiters included."""
        field = self.fields[CALLS]
        closing = field.close_re.pattern if field.close_re else r"\Z"
        whole = rf"(?P<whole>(?:{field.open_re.pattern}).*?(?:{closing}|\Z))"
        as_text = {"open_pattern": whole, "close_pattern": "", "repeats": True, "transform": "{whole}"}
        spec = with_field(with_field(self.spec, CALLS, None), "call_texts", as_text)
        return list((self.read(answer, spec, self.begun) or {}).get("call_texts", ()))


def with_field(spec: Spec, name: str, field: Spec | None) -> Spec:
    """The template with another field of this name, or with none."""
    fields = {**spec["fields"], name: field}
    return {**spec, "fields": {key: value for key, value in fields.items() if value is not None}}


def plain_message(begun: str, row: Sequence, text: str) -> Message:
    """The message that has only content: what the prompt had begun of it, and the answer's text."""
    return {"role": "assistant", "content": begun + text}


def decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _calls(parsed: Any) -> Iterator[Message]:
    """The calls of a field, which may have one or lists of them. Raises for one that cannot be made."""
    if isinstance(parsed, list):
        for each in parsed:
            yield from _calls(each)
    else:
        function = dict(parsed).get("function", parsed)
        if not (isinstance(function["name"], str) and isinstance(function["arguments"], dict | str)):
            raise ValueError("a call lacks its name or its arguments")
        json.dumps(parsed, allow_nan=False, ensure_ascii=False).encode()  # Python reads more than JSON allows
        yield parsed
