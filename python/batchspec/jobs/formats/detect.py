"""Tells an input's format from its name or its first lines."""

import re
from pathlib import PurePath

from ..errors import JobError
from .reading import Columns, Reading
from .table import Header, as_header
from .text import Line

_SUFFIXES = {f".{name}": name for name in ("jsonl", "json", "csv", "tsv", "parquet")} | {".ndjson": "jsonl"}
_GLANCE = 1000  # characters of a line


def suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def by_name(name: str) -> str | None:
    return _SUFFIXES.get(suffix(name))


def start_of(lines: list[Line]) -> str:
    return "".join(text[:_GLANCE] for _, text in lines)


def by_content(top: list[Line], name: str, columns: Columns, reading: Reading) -> str:
    """Names the format of the first filled lines. Only a plain header on the very first makes a table."""
    start = start_of(top[:3])
    if re.match(r'\s*(\[\s*)?\{\s*["\']|\s*\[\s*"|[\[{]\s*\Z', start):
        return "jsonl" if re.match(r'\s*\[.*\]\n\s*[\[{"]', start) else "json"
    if columns.required:
        return "csv"
    if reading.version == 1:
        return "csv" if _was_table(top, columns) else "text"
    for place, (line, text) in enumerate(top):
        if not (header := as_header(text, columns)):
            continue
        plain = _has_several_columns(header, columns) and not header.is_prose
        if place == 0 and (plain or (len(header.names) == 1 and suffix(name) != ".txt")):
            return "csv"
        if plain or (place == 0 and not header.is_sentence):
            raise JobError(f"line {line} could be a header or a prompt; say --format csv or --format text")
    return "text"


def _has_several_columns(header: Header, columns: Columns) -> bool:
    """Says whether a tab, or a second name that we know, stands beside the prompt's."""
    known = any(name in columns.others for name in header.names)
    return len(header.names) > 1 and (header.delimiter == "\t" or known)


def _was_table(top: list[Line], columns: Columns) -> bool:
    """Decides as version 1 of the reader did, which took any of the lines for a header."""
    headers = [as_header(text[:_GLANCE], columns) for _, text in top]
    return any(headers[:1]) or any(header and _has_several_columns(header, columns) for header in headers)
