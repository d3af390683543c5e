"""JSON input: a value per line, an array, or indented objects one after another."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from .errors import JobError
from .lines import MAX_ROW_CHARACTERS, Entry, Piece, is_fence, oversized, read_lines

_STRUCTURE = re.compile(r'\\.?|["\[\]{},]', re.DOTALL)


def read_json(pieces: Iterator[Piece]) -> Iterator[Entry]:
    pieces = (piece for piece in pieces if not is_fence(piece.text))
    first = next((piece for piece in pieces if piece.text.strip()), None)
    if first is None:
        return
    opening = first.text.lstrip()
    if opening.startswith("["):
        entries = _split(chain([Piece(first.line, opening[1:])], pieces), in_array=True)
    elif opening.rstrip() == "{":
        entries = _split(chain([first], pieces), in_array=False)
    else:
        entries = read_lines(chain([first], pieces))
    for entry in entries:
        yield _parse(entry) if isinstance(entry.value, str) else entry


def loads(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"the field {name[:40]!r} appears twice")
        fields[name] = value
    return fields


def _parse(entry: Entry) -> Entry:
    try:
        # Lines cut from an array keep their commas.
        return Entry(entry.line, loads(entry.value.removesuffix(",")))
    except json.JSONDecodeError as error:
        reason = ValueError(f"invalid JSON: {error.msg.removesuffix(' at')} at column {error.colno}")
        return Entry(entry.line + error.lineno - 1, reason)
    except ValueError as error:
        return Entry(entry.line, error)


class _Element:
    """The text of one value, which is dropped once it passes the size limit."""

    def __init__(self) -> None:
        self.line = 0
        self._parts: list[str] = []
        self._size = 0

    def add(self, line: int, text: str) -> None:
        if not self._size:
            self.line, text = line, text.lstrip()
        self._size += len(text)
        if text and self._size <= MAX_ROW_CHARACTERS:
            self._parts.append(text)

    def take(self) -> Iterator[Entry]:
        if self._size > MAX_ROW_CHARACTERS:
            yield oversized(self.line)
        elif self._size:
            yield Entry(self.line, "".join(self._parts))
        self._parts, self._size = [], 0


def _split(pieces: Iterator[Piece], in_array: bool) -> Iterator[Entry]:
    """Cuts at brackets and commas without parsing, so that a malformed value spoils no other."""
    element = _Element()
    line = depth = 0
    in_string = escaped = closed = False
    for line, text in pieces:
        start = 0
        marks = _STRUCTURE.finditer(text, int(escaped))
        escaped = False
        for match in () if closed else marks:
            mark = match[0]
            if mark[0] == "\\":
                escaped = len(mark) == 1
            elif mark == '"':
                in_string = not in_string
            elif in_string or (mark == "," and depth):
                continue
            elif mark in "[{":
                depth += 1
            elif depth:
                depth -= 1
                if not depth:
                    element.add(line, text[start : match.end()])
                    yield from element.take()
                    start = match.end()
            elif mark == "," or (mark == "]" and in_array):
                element.add(line, text[start : match.start()])
                yield from element.take()
                start = match.end()
                if closed := mark == "]":
                    break
            else:
                raise JobError(f"line {line}: this {mark} closes nothing")
        if closed and text[start:].strip():
            raise JobError(f"line {line}: text follows the end of the JSON array")
        if in_string and text.endswith("\n"):
            raise JobError(f"line {line}: a quote is not closed, so the rows after it cannot be told apart")
        element.add(line, text[start:])
    if depth:
        raise JobError(
            f"line {element.line}: the row that starts here is never closed; is the file cut short?"
        )
    if in_array and not closed:
        raise JobError(f"line {line}: the JSON array is never closed; is the file cut short?")
    yield from element.take()
