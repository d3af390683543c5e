"""Which format a stream has, and its rows as that format gives them."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from pathlib import PurePath
from typing import Any

from ..errors import JobError
from . import json, jsonl, table, text

_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json", ".csv": "csv", ".tsv": "csv"}


def read(
    stream: Any,
    name: str,
    format: str | None,
    encoding: str | None,
    prompts: Collection[str],
    others: Collection[str] | None,
) -> Iterator[text.Entry]:
    """`prompts` name the prompt's field, and `others` the rest that we know: None if the user named it."""
    # A pipe is judged by what has arrived, since its next line may wait for the answer to this one.
    head = stream.read(8) if stream.seekable() else stream.peek(8)
    if stream.seekable():
        stream.seek(-len(head), 1)
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")):
        raise JobError("the input is a workbook, a gzip file or other binary data; save it as CSV or JSONL")
    arrived = table.HEADER_SEARCH_LINES if stream.seekable() else head.strip(b"\0\r\n\t ").count(b"\n") + 1
    lines: text.Lines = dropwhile(lambda line: not line[1].strip(), text.read_lines(stream, head, encoding))
    top = []
    for line in islice(lines, min(arrived, table.HEADER_SEARCH_LINES)):
        top.append(line)
        if not line[1].endswith("\n"):
            break
    lines, filled = chain(top, lines), [line[:1000] for _, line in top if not text.is_filler(line)]
    format = format or _SUFFIXES.get(PurePath(name).suffix.lower()) or _guess(filled, name, prompts, others)
    if format == "text" and others is None:
        raise JobError("plain text has no fields for --prompt-field to name")
    if format == "text" or not top:
        return text.read(lines)
    if format in ("csv", "tsv"):
        return table.read(lines, prompts)
    start = "".join(filled[:2])
    if re.match(r"[\[{]\n\s+\S", start) or (format == "json" and re.match(r"\s*(\[|\{\s*\n)", start)):
        return json.read(lines, in_array=start.lstrip().startswith("["))
    return jsonl.read(lines)


def _guess(top: list[str], name: str, prompts: Collection[str], others: Collection[str] | None) -> str:
    start = "".join(top[:3])
    if re.match(r'\s*(\[\s*)?\{\s*["\']|\s*\[\s*"|[\[{]\s*\Z', start):
        return "jsonl" if re.match(r'\s*\[.*\]\n\s*[\[{"]', start) else "json"
    if others is None:
        return "csv"
    for names, delimiter in filter(None, (table.as_header(line, prompts) for line in top)):
        if len(names) > 1 and (delimiter == "\t" or any(name in others for name in names)):
            return "csv"
    if top and (header := table.as_header(top[0], prompts)):
        if len(header[0]) > 1 or name.lower().endswith(".txt"):
            raise JobError("line 1 could be a header or a prompt; say --format csv or --format text")
        return "csv"
    return "text"
