"""JSONL: a JSON value per line."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from . import text
from .reading import Entry
from .text import Lines


def read(lines: Lines) -> Iterator[Entry]:
    """Yields the value on each line, or the error that spoils only that line."""
    for entry in text.read(lines):
        if not isinstance(entry.value, str):
            yield entry
        elif not text.is_filler(entry.value):
            yield parse(entry.line, entry.value.removesuffix(","))


def parse(line: int, source: str) -> Entry:
    """Parses JSON that starts on `line`. A fault becomes the entry's value."""
    try:
        return Entry(line, json.loads(source, object_pairs_hook=unique_fields))
    except json.JSONDecodeError as error:
        reason = f"invalid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        return Entry(line + error.lineno - 1, ValueError(reason))
    except (ValueError, RecursionError) as error:
        return Entry(line, error if isinstance(error, ValueError) else ValueError("it is nested too deeply"))


def decoded(value: object) -> object:
    """Parses a list or an object that a table holds as text. Text that is not JSON gives its ValueError."""
    return parse(0, value).value if isinstance(value, str) else value


def is_list_text(text: str) -> bool:
    """Says whether a text is meant as a JSON list of strings, valid or not."""
    return bool(re.match(r'\s*\[\s*"', text)) and text.rstrip().endswith("]")


def unique_fields(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Makes a dict, and refuses a name that appears twice."""
    if len(fields := dict(pairs)) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {name[:40]!r} appears twice")
    return fields
