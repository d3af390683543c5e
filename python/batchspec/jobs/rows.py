"""Input of any format as a stream of checked rows."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import PurePath
from typing import IO, Any

from .errors import JobError
from .json_entries import loads, read_json
from .lines import Entry, Piece, read_lines, read_pieces
from .settings import SETTINGS, parse_setting
from .table_entries import HEADER_SEARCH_LINES, as_header, field_name, read_table

PROMPT_FIELDS = ("prompt", "messages", "turns")
_FORMATS = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_UNDECODABLE = re.compile("[\ud800-\udfff\0]")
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
        try:
            for number, entry in enumerate(self._entries(stream, name), 1):
                row = self.row(number, entry.value)
                row.line = entry.line
                if str(row.id) in ids:
                    row.error = row.error or f"duplicate id {row.id!r:.80}"
                ids.add(str(row.id))
                yield row
        except JobError as error:
            raise JobError(f"{name}: {error}") from None

    def row(self, number: int, value: Any) -> Row:
        row = Row(number, id=number)
        try:
            if isinstance(value, ValueError):
                raise value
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

    def _entries(self, stream: IO[bytes], name: str) -> Iterator[Entry]:
        pieces = read_pieces(stream, self.encoding)
        format = self.format or _FORMATS.get(PurePath(name).suffix.lower())
        if format is None:
            top = list(islice(pieces, HEADER_SEARCH_LINES))
            format, pieces = self._guess_format(top, name), chain(top, pieces)
        if format == "text":
            if self.prompt_fields != PROMPT_FIELDS:
                raise JobError("plain text has no fields for --prompt-field to name")
            return read_lines(pieces)
        return read_table(pieces, self.prompt_fields) if format in ("csv", "tsv") else read_json(pieces)

    def _guess_format(self, top: list[Piece], name: str) -> str:
        filled = [piece for piece in top if piece.text.strip()]
        if re.match(r'\s*(\[\s*)?\{\s*["\']|\s*\[\s*"', "".join(piece.text[:200] for piece in filled[:3])):
            return "json"
        headers = [header for piece in filled if (header := as_header(piece, self.prompt_fields))]
        if self.prompt_fields != PROMPT_FIELDS:
            return "csv"
        for header in headers:
            others = set(header.names) - set(PROMPT_FIELDS)
            if others & {"id", *SETTINGS} or (others and header.delimiter == "\t"):
                return "csv"
        if headers and headers[0].line == filled[0].line:
            if not name.lower().endswith(".txt") and len(headers[0].names) == 1:
                return "csv"
            raise JobError(
                f"line {filled[0].line} could be a header or a prompt; say --format csv or --format text"
            )
        return "text"

    def _fields(self, value: Any) -> dict[str, Any]:
        """The fields that have a value, under their plain names."""
        if isinstance(value, str):
            return {self.prompt_fields[0]: value}
        if not isinstance(value, dict):
            raise ValueError(f"a row must be an object or a string, not {value!r:.40}")
        fields = {}
        for key, item in value.items():
            name = field_name(key)
            if name in fields:
                raise ValueError(f"the field {name[:40]!r} appears twice")
            blank = isinstance(item, str) and not (item if name == "stop_strings" else item.strip())
            if name in self.prompt_fields or not (item is None or blank):
                fields[name] = item
        return fields

    def _turns(self, fields: dict[str, Any]) -> list[Any]:
        present = [name for name in self.prompt_fields if name in fields]
        if not present:
            raise ValueError(
                f"no field named {' or '.join(self.prompt_fields)} among {list(fields)!r:.120}; "
                "--prompt-field names another"
            )
        filled = [name for name in present if not _is_empty(fields[name])]
        if not filled:
            raise ValueError("the prompt is empty")
        if len(filled) > 1:
            raise ValueError(f"the row has both {filled[0]} and {filled[1]}; choose with --prompt-field")
        name, value = filled[0], fields[filled[0]]
        if isinstance(value, str) and name in ("messages", "turns"):
            try:
                value = loads(value)
            except ValueError:
                raise ValueError(f"{name} must be a JSON list, not {value!r:.40}") from None
        if isinstance(value, str):
            return [value]
        if isinstance(value, list) and value:
            if name not in ("prompt", "messages") and all(isinstance(item, str) for item in value):
                if any(map(_is_empty, value)):
                    raise ValueError("a turn is empty")
                return value
            if all(map(_is_message, value)):
                return [[{**message, "role": _role(message["role"])} for message in value]]
            if all(type(item) is int for item in value):
                return [value]
        expected = {"messages": "a list of objects with role and content", "turns": "a list of strings"}
        raise ValueError(f"{name} must be {expected.get(name, 'a string')}, not {value!r:.40}")


def _is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        return False
    return isinstance(value.get("content"), str | list) or "tool_calls" in value


def _role(text: str) -> str:
    """Chat templates drop or misrender a role that they do not know, without complaint."""
    role = text.strip().lower()
    if not re.fullmatch(r"[a-z0-9_]+", role):
        raise ValueError(f"{text!r:.40} is not a role, such as system, user or assistant")
    return role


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
    elif isinstance(value, str) and (match := _UNDECODABLE.search(value)):
        raise ValueError(
            f"invalid text after {value[: match.start()][-20:]!r}; "
            "if the file is not UTF-8, name its encoding, such as --encoding cp1252"
        )
