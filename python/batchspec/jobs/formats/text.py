"""Text: a row per line. The other formats are read from the same lines, whose length is bounded."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO

from ..errors import JobError
from .reading import Entry

MAX_ROW_CHARACTERS = 10_000_000
OVERSIZED = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"

Line = tuple[int, str]  # its number and its text
Lines = Iterator[Line]


class _Borrowed(io.TextIOWrapper):
    def close(self) -> None:
        """Leaves the stream open, since it is read twice."""


def read_lines(stream: IO[bytes], head: bytes, encoding: str | None) -> Lines:
    """Yields numbered lines, a long one in parts. Bad bytes become surrogates, which fail only their row."""
    marked = head.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    encoding, line = encoding if encoding and not marked else json.detect_encoding(head), 1
    try:
        file = _Borrowed(stream, encoding, "surrogateescape")
        while text := file.readline(MAX_ROW_CHARACTERS + 2):
            # Files that were joined carry byte-order marks in the middle. DOS ends a file with Ctrl-Z.
            yield line, text.lstrip("\ufeff\x1a")
            line += text.endswith("\n")
    except LookupError:
        raise JobError(f"--encoding {encoding} is not a known text encoding") from None
    except UnicodeError as error:
        raise JobError(f"the input is not valid {encoding} at or after line {line}: {error}") from None


def is_filler(text: str) -> bool:
    """Says whether a line is blank, or the Markdown fence around data that was copied from a chat."""
    return bool(re.fullmatch(r"(```\w{0,8})?", text.strip()))


def read(lines: Lines) -> Iterator[Entry]:
    """Yields each line that is not blank, without its trailing spaces."""
    for line, text in lines:
        if len(text.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            yield Entry(line, ValueError(OVERSIZED))
            while not text.endswith("\n"):
                _, text = next(lines, (line, "\n"))
        elif text.strip():
            yield Entry(line, text.rstrip())
