"""JSONL: a JSON value per line."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from . import text
from .text import Entry, Lines


def read(lines: Lines) -> Iterator[Entry]:
    for entry in text.read(lines):
        if isinstance(entry.value, ValueError):
            yield entry
        elif not text.is_filler(entry.value):
            yield parse(entry.line, entry.value.removesuffix(","))


def parse(line: int, source: str) -> Entry:
    try:
        return Entry(line, json.loads(source, object_pairs_hook=unique_fields))
    except json.JSONDecodeError as error:
        reason = f"invalid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        return Entry(line + error.lineno - 1, ValueError(reason))
    except (ValueError, RecursionError) as error:
        return Entry(line, error if isinstance(error, ValueError) else ValueError("it is nested too deeply"))


def decoded(value: Any) -> Any:
    """A table holds a list or an object as JSON text. Text that is not JSON gives its ValueError."""
    return parse(0, value).value if isinstance(value, str) else value


def unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name[:40]!r} appears twice")
    return fields
