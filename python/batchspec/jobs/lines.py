"""Bytes to lines of bounded length, whatever the encoding and line endings."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from .errors import JobError

MAX_ROW_CHARACTERS = 2_000_000

# UTF-32's marks begin with UTF-16's, so they come first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")
_BINARY = {
    b"\x1f\x8b": "a gzip file; unpack it, or pipe it through zcat to --input -",
    b"PK\x03\x04": "a zip archive or a workbook; save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook; save it as CSV",
    b"PAR1\x15": "a Parquet file; convert it to JSONL, or use batchspec.ray",
}


class Piece(NamedTuple):
    """A line, or a part of one that is over the size limit."""

    line: int
    text: str


class Entry(NamedTuple):
    """A row as its format gives it: a prompt, a dict of fields, or the ValueError that says why not."""

    line: int
    value: Any


def oversized(line: int) -> Entry:
    return Entry(line, ValueError(f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters"))


def is_fence(text: str) -> bool:
    """Data copied from a chat comes inside a Markdown code fence."""
    return bool(re.fullmatch(r"```\w{0,8}\n?", text))


def read_pieces(stream: IO[bytes], encoding: str | None) -> Iterator[Piece]:
    """Every line ending becomes a newline. Undecodable bytes become surrogates, which fail only their row."""
    head = stream.read(8)
    for magic, description in _BINARY.items():
        if head.startswith(magic):
            raise JobError(f"the input is {description}")
    encoding = _detect(head, encoding)
    text = io.TextIOWrapper(io.BufferedReader(_Rewound(head, stream)), encoding, "surrogateescape")
    line, at_start = 1, True
    try:
        while piece := text.readline(MAX_ROW_CHARACTERS + 2):
            # Files that were joined carry byte-order marks in the middle. DOS ends a file with Ctrl-Z.
            yield Piece(line, piece.lstrip("\ufeff\x1a") if at_start else piece)
            at_start = piece.endswith("\n")
            line += at_start
    except UnicodeError as error:
        raise JobError(f"the input is not valid {encoding} at or after line {line}: {error}") from None


def read_lines(pieces: Iterator[Piece]) -> Iterator[Entry]:
    """The lines that are not blank. One that is too long is skipped without being held."""
    for line, text in pieces:
        if len(text.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            yield oversized(line)
            while not text.endswith("\n"):
                _, text = next(pieces, (line, "\n"))
        elif text.strip():
            yield Entry(line, text.rstrip())


def _detect(head: bytes, requested: str | None) -> str:
    for encoding in _MARKED:
        if head.startswith("\ufeff".encode(encoding)):
            return encoding
    if requested:
        try:
            "".encode(requested)
            return codecs.lookup(requested).name
        except LookupError:
            raise JobError(f"--encoding {requested} is not a known text encoding") from None
    zeros = tuple(byte == 0 for byte in head[:4])
    unmarked: dict[tuple[bool, ...], str] = {
        (False, True, False, True): "utf-16-le",
        (True, False, True, False): "utf-16-be",
        (False, True, True, True): "utf-32-le",
        (True, True, True, False): "utf-32-be",
    }
    return unmarked.get(zeros, "utf-8")


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek. Closing it leaves the stream open."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head = io.BytesIO(head)
        self._rest: Any = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or self._rest.readinto1(buffer)
