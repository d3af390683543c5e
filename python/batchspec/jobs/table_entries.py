"""CSV and TSV input. The header is the line that names the prompt's column, and it shows the delimiter."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from .errors import JobError
from .lines import MAX_ROW_CHARACTERS, Entry, Piece, is_fence, oversized

HEADER_SEARCH_LINES = 30
# A table of one column has no delimiter: its commas and semicolons belong to the prompts.
_NO_DELIMITER = "\x1f"


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def field_name(text: str) -> str:
    """One spelling for "Max New Tokens", "max-new-tokens" and "max_new_tokens"."""
    return "_".join(text.casefold().replace("-", " ").split())


def as_header(piece: Piece, prompt_fields: Collection[str]) -> Header | None:
    for delimiter in ("\t", ",", ";", "|", _NO_DELIMITER):
        try:
            cells = next(csv.reader([piece.text], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            continue
        names = [field_name(cell) for cell in cells]
        if (len(names) > 1 or delimiter == _NO_DELIMITER) and any(name in prompt_fields for name in names):
            return Header(piece.line, names, delimiter)
    return None


def read_table(pieces: Iterator[Piece], prompt_fields: Collection[str]) -> Iterator[Entry]:
    # The limit is the process's, and by default below ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    top = list(islice(pieces, HEADER_SEARCH_LINES))
    if not any(piece.text.strip() for piece in top):
        return
    header = _find_header(top, prompt_fields)
    names = header.names
    below = chain((piece for piece in top if piece.line > header.line), pieces)
    for line, cells in _records(below, header.delimiter):
        if isinstance(cells, ValueError):
            yield Entry(line, cells)
        elif not (text := "".join(cells).strip()) or is_fence(text) or _repeats_header(cells, header):
            continue
        elif any(cell.strip() for cell in cells[_width(names) :]):
            reason = (
                f"the row has more cells than the header; quote a cell that contains {header.delimiter!r}"
            )
            yield Entry(line, ValueError(reason))
        else:
            yield Entry(line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name})


def _width(names: list[str]) -> int:
    """Spreadsheets pad a header with empty cells."""
    return max(index for index, name in enumerate(names) if name) + 1


def _repeats_header(cells: list[str], header: Header) -> bool:
    """As in files that were joined. With one column it could as well be a prompt."""
    names = header.names
    return len(cells) == len(names) > 1 and all(field_name(c) == n for c, n in zip(cells, names, strict=True))


def _find_header(top: list[Piece], prompt_fields: Collection[str]) -> Header:
    filled = [piece for piece in top if piece.text.strip(",;|\t \n")]
    candidates = (as_header(piece, prompt_fields) for piece in filled)
    header = next(filter(None, candidates), None)
    if header is None:
        line, text = (filled or top)[0]
        raise JobError(
            f"no column named {' or '.join(prompt_fields)} in the first {HEADER_SEARCH_LINES} lines "
            f"(line {line} is {text.strip()[:80]!r}); name the column with --prompt-field, "
            "or use --format text for a prompt per line"
        )
    named = [name for name in header.names if name]
    rival = next(candidates, None)
    if len(named) == 1 and rival and sum(map(bool, rival.names)) > 1:
        raise JobError(f"lines {header.line} and {rival.line} both look like the header; delete the title")
    for name in named:
        if named.count(name) > 1:
            raise JobError(f"line {header.line}: the header has two columns named {name!r}")
    return header


class _TooLong(Exception):
    pass


def _records(pieces: Iterator[Piece], delimiter: str) -> Iterator[Entry]:
    """Each record's cells, at the line where it starts."""
    taken: list[Piece] = []

    def feed() -> Iterator[str]:
        size = 0
        for piece in pieces:
            size = len(piece.text) + (size if taken else 0)
            taken.append(piece)
            if size - piece.text.endswith("\n") > MAX_ROW_CHARACTERS:
                raise _TooLong
            yield piece.text

    while True:
        try:
            taken.clear()
            for cells in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                yield Entry(taken[0].line, cells)
                taken.clear()
            return
        except _TooLong:
            _skip_record(taken, pieces)
            yield oversized(taken[0].line)
        except csv.Error as error:
            yield _misquoted(taken, delimiter, error)


def _skip_record(taken: list[Piece], pieces: Iterator[Piece]) -> None:
    """Reads on to the first line end outside quotes."""
    quotes = sum(piece.text.count('"') for piece in taken)
    text = taken[-1].text
    while quotes % 2 or not text.endswith("\n"):
        piece = next(pieces, None)
        if piece is None:
            if quotes % 2:
                raise JobError(f"line {taken[0].line}: a quote is never closed")
            return
        text = piece.text
        quotes += text.count('"')


def _misquoted(taken: list[Piece], delimiter: str, error: csv.Error) -> Entry:
    line, text = taken[0]
    advice = 'put the cell in quotes and write each quote inside it as ""'
    if len(taken) > 1:
        raise JobError(
            f"line {line}: a quote is not closed properly by line {taken[-1].line}, "
            f"so the rows cannot be told apart; {advice}"
        )
    if delimiter == "\t":
        # Many programs write TSV with no quoting at all.
        return Entry(line, text.removesuffix("\n").split("\t"))
    return Entry(line, ValueError(f"a misplaced quote ({error}); {advice}"))
