"""Which format a stream has, and its rows as that format gives them."""

import gzip
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, dropwhile, islice
from pathlib import PurePath
from typing import Any, NamedTuple

from ..errors import JobError
from . import json, jsonl, parquet, table, text

_SUFFIXES = {f".{name}": name for name in ("jsonl", "json", "csv", "tsv", "parquet")} | {".ndjson": "jsonl"}


class Columns(NamedTuple):
    """What a header looks like."""

    prompts: Collection[str]  # it has one of these
    others: Collection[str]  # beside one of these, it cannot be a line of text
    required: bool  # the user named the prompt's column, so the input is not plain text


def suffix(name: str) -> str:
    return PurePath(name.lower().removesuffix(".gz")).suffix


def read(
    stream: Any, name: str, format: str | None, encoding: str | None, columns: Columns
) -> Iterator[text.Entry]:
    format, live = format or _SUFFIXES.get(suffix(name)), not stream.seekable()
    head = stream.peek(8) if live else stream.read(8)
    if not live:
        stream.seek(-len(head), 1)
    try:
        if head.startswith(b"\x1f\x8b"):
            stream = gzip.GzipFile(fileobj=stream, mode="rb")
            head = stream.peek(8)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise JobError("the input is an archive or a workbook; unpack it, or save it as CSV")
        if format == "parquet" or head.startswith(b"PAR1\x15"):
            yield from parquet.read(stream)
        else:
            # A pipe is judged by what has arrived, since its next line may wait for the answer to this one.
            arrived = head.strip(b"\0\r\n\t ").count(b"\n") + 1 if live else table.HEADER_SEARCH_LINES
            yield from _read_text(text.read_lines(stream, head, encoding), arrived, name, format, columns)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise JobError(f"the gzip file is damaged: {error}") from None


def _read_text(
    lines: text.Lines, arrived: int, name: str, format: str | None, columns: Columns
) -> Iterator[text.Entry]:
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    top = []
    for line in islice(lines, min(arrived, table.HEADER_SEARCH_LINES)):
        top.append(line)
        if not line[1].endswith("\n"):
            break
    lines, filled = chain(top, lines), [line[:1000] for _, line in top if not text.is_filler(line)]
    format = format or _guess(filled, name, columns)
    if format == "text" and columns.required:
        raise JobError("plain text has no fields for --prompt-field or --template to name")
    if format == "text" or not top:
        return text.read(lines)
    if format in ("csv", "tsv"):
        return table.read(lines, columns.prompts)
    start = "".join(filled[:2])
    if re.match(r"[\[{]\n\s+\S", start) or (format == "json" and re.match(r"\s*(\[|\{\s*\n)", start)):
        return json.read(lines, in_array=start.lstrip().startswith("["))
    return jsonl.read(lines)


def _guess(top: list[str], name: str, columns: Columns) -> str:
    prompts, others, required = columns
    start = "".join(top[:3])
    if re.match(r'\s*(\[\s*)?\{\s*["\']|\s*\[\s*"|[\[{]\s*\Z', start):
        return "jsonl" if re.match(r'\s*\[.*\]\n\s*[\[{"]', start) else "json"
    if required:
        return "csv"
    for names, delimiter in filter(None, (table.as_header(line, prompts) for line in top)):
        if len(names) > 1 and (delimiter == "\t" or any(name in others for name in names)):
            return "csv"
    if top and (header := table.as_header(top[0], prompts)):
        if len(header[0]) > 1 or suffix(name) == ".txt":
            raise JobError("line 1 could be a header or a prompt; say --format csv or --format text")
        return "csv"
    return "text"
