"""Input of any format as a stream of checked rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from . import formats
from .errors import JobError
from .formats.jsonl import parse, unique
from .formats.table import field_name
from .settings import SETTINGS, parse_setting

PROMPT_FIELDS = ("prompt", "messages", "turns")
_MAX_IGNORED_NAMES = 20


@dataclass
class Row:
    number: int
    id: int | str
    line: int | None = None
    # One string per turn, or a single list of chat messages or token ids.
    turns: list[Any] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    error: str | None = None


class Reader:
    """Reads rows, and notes in `ignored` the names of the fields that it had no use for."""

    def __init__(
        self, format: str | None = None, encoding: str | None = None, prompt_field: str | None = None
    ) -> None:
        self.format = format
        self.encoding = encoding
        self.prompt_fields = (field_name(prompt_field),) if prompt_field else PROMPT_FIELDS
        self.ignored: set[str] = set()

    def read(self, stream: IO[bytes], name: str) -> Iterator[Row]:
        ids: set[str] = set()
        others = None if self.prompt_fields != PROMPT_FIELDS else ("id", *SETTINGS)
        try:
            entries = formats.read(stream, name, self.format, self.encoding, self.prompt_fields, others)
            for number, (line, value) in enumerate(entries, 1):
                row = self.row(number, value, line)
                if str(row.id) in ids:
                    row.error = row.error or f"duplicate id {row.id!r:.80}"
                ids.add(str(row.id))
                yield row
        except JobError as error:
            raise JobError(f"{name}: {error}") from None

    def row(self, number: int, value: Any, line: int | None = None) -> Row:
        row = Row(number, number, line)
        try:
            fields = self._fields(value)
            row.id = _identifier(fields.pop("id", number))
            row.turns = self._turns(fields)
            row.settings = {name: parse_setting(name, fields[name]) for name in SETTINGS if name in fields}
            _check_text([row.id, row.turns, row.settings])
            unused = (name[:40] for name in fields if name not in SETTINGS and name not in self.prompt_fields)
            self.ignored.update(islice(unused, _MAX_IGNORED_NAMES - len(self.ignored)))
        except ValueError as error:
            row.error = str(error)
        except RecursionError:
            row.error = "the row is nested too deeply"
        return row

    def _fields(self, value: Any) -> dict[str, Any]:
        """The fields that have a value, under their plain names."""
        if isinstance(value, ValueError):
            raise value
        if isinstance(value, str):
            return {self.prompt_fields[0]: value}
        if not isinstance(value, dict):
            raise ValueError(f"a row must be an object or a string, not {value!r:.40}")
        return {
            name: item
            for name, item in unique([(field_name(key), item) for key, item in value.items()]).items()
            if name in self.prompt_fields
            or (item not in (None, "") if name == "stop_strings" else not _is_empty(item))
        }

    def _turns(self, fields: dict[str, Any]) -> list[Any]:
        if not fields.keys() & self.prompt_fields:
            raise ValueError(
                f"no field named {' or '.join(self.prompt_fields)} among {list(fields)!r:.120}; "
                "--prompt-field names another"
            )
        filled = [name for name in self.prompt_fields if not _is_empty(fields.get(name) or None)]
        if not filled:
            raise ValueError("the prompt is empty")
        if len(filled) > 1:
            raise ValueError(f"the row has both {filled[0]} and {filled[1]}; choose with --prompt-field")
        name, value = filled[0], fields[filled[0]]
        if isinstance(value, str) and name not in ("messages", "turns"):
            return [value]
        items = parse(0, value).value if isinstance(value, str) else value
        if isinstance(items, list) and items:
            if name not in ("prompt", "messages") and all(isinstance(item, str) for item in items):
                if any(map(_is_empty, items)):
                    raise ValueError("a turn is empty")
                return items
            if all(isinstance(item, dict) and item.keys() & {"content", "tool_calls"} for item in items):
                return [[{**message, "role": _role(message.get("role"))} for message in items]]
            if all(type(item) is int for item in items):
                return [items]
        expected = {"messages": "a list of objects with role and content", "turns": "a list of strings"}
        raise ValueError(f"{name} must be {expected.get(name, 'a string')}, not {value!r:.40}")


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None


def _role(text: Any) -> str:
    """Chat templates drop or misrender a role that they do not know, without complaint."""
    if not isinstance(text, str) or not re.fullmatch(r"\w+", text.strip(), re.ASCII):
        raise ValueError(f"{text!r:.40} is not a role, such as system, user or assistant")
    return text.strip().lower()


def _identifier(value: Any) -> int | str:
    if isinstance(value, str):
        return value.strip()
    if type(value) is int or (type(value) is float and value.is_integer()):
        return int(value)
    raise ValueError(f"id must be a string or a whole number, not {value!r:.40}")


def _check_text(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_text(item)
    elif isinstance(value, str) and (match := re.search("[\ud800-\udfff\0]", value)):
        raise ValueError(
            f"invalid text after {value[: match.start()][-20:]!r}; "
            "if the file is not UTF-8, name its encoding, such as --encoding cp1252"
        )
