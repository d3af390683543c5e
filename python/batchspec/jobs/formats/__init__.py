"""Unpacks a stream, and hands it to the reader of its format."""

import gzip
import re
import zlib
from collections.abc import Iterator
from io import BufferedReader
from itertools import chain, dropwhile, islice
from typing import IO, cast

from ..errors import JobError
from . import detect, json, jsonl, parquet, table, text
from .reading import Columns, Entry, Reading


def read(stream: IO[bytes], name: str, reading: Reading, columns: Columns) -> Iterator[Entry]:
    """Yields the rows of a file or a pipe, one at a time."""
    format, live = reading.format or detect.by_name(name), not stream.seekable()
    head = cast(BufferedReader, stream).peek(8) if live else stream.read(8)
    if not live:
        stream.seek(-len(head), 1)
    try:
        if head.startswith(b"\x1f\x8b"):
            unpacked = gzip.GzipFile(fileobj=stream, mode="rb")
            stream, head = cast(IO[bytes], unpacked), unpacked.peek(8)
        if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            raise JobError("the input is an archive or a workbook; unpack it, or save it as CSV")
        if format == "parquet" or head.startswith(b"PAR1\x15"):
            yield from parquet.read(stream, columns, reading)
        else:
            # A pipe is judged by what has arrived, since its next line may wait for the answer to this one.
            arrived = head.strip(b"\0\r\n\t ").count(b"\n") + 1 if live else table.HEADER_SEARCH_LINES
            lines = text.read_lines(stream, head, reading.encoding)
            yield from _read_text(lines, arrived, name, format, columns, reading)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise JobError(f"the gzip file is damaged: {error}") from None


def _read_text(
    lines: text.Lines, arrived: int, name: str, format: str | None, columns: Columns, reading: Reading
) -> Iterator[Entry]:
    lines = dropwhile(lambda line: not line[1].strip(), lines)
    top = []
    for line in islice(lines, min(arrived, table.HEADER_SEARCH_LINES)):
        top.append(line)
        if not line[1].endswith("\n"):
            break
    lines, filled = chain(top, lines), [line for line in top if not text.is_filler(line[1])]
    format = format or detect.by_content(filled, name, columns, reading)
    if format == "text" and columns.required:
        raise JobError("plain text has no fields for --prompt-field or --template to name")
    if format == "text" or not top:
        return text.read(lines)
    if format in ("csv", "tsv"):
        return table.read(lines, columns, reading, is_tsv=format == "tsv")
    start = detect.start_of(filled[:2])
    if re.match(r"[\[{]\n\s+\S", start) or (format == "json" and re.match(r"\s*(\[|\{\s*\n)", start)):
        return json.read(lines, in_array=start.lstrip().startswith("["))
    return jsonl.read(lines)
