"""CSV and TSV. The header is the line that names the prompt's column, and it shows the delimiter."""

import csv
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest

from ..errors import JobError
from .text import MAX_ROW_CHARACTERS, OVERSIZED, Entry, Lines, is_filler

HEADER_SEARCH_LINES = 30
# A table of one column has no delimiter: its commas and semicolons belong to the prompts.
_NO_DELIMITER = "\x1f"


def field_name(text: str) -> str:
    """One spelling for "Max New Tokens", "max-new-tokens" and "max_new_tokens"."""
    return "_".join(text.casefold().replace("-", " ").split())


def as_header(text: str, wanted: Collection[str]) -> tuple[list[str], str] | None:
    """The names and the delimiter of a line that has one of the wanted names."""
    for delimiter in ("\t", ",", ";", "|", _NO_DELIMITER):
        cells = next(csv.reader([text[:100_000]], delimiter=delimiter, skipinitialspace=True), [])
        names = [field_name(cell) for cell in cells]
        if (len(names) > 1 or delimiter == _NO_DELIMITER) and any(name in wanted for name in names):
            return names, delimiter
    return None


def read(lines: Lines, wanted: Collection[str]) -> Iterator[Entry]:
    # The limit is the process's, and by default below ours.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 1))
    top, names, delimiter = _find_header(lines, wanted)
    named = [name for name in names if name]
    if twice := [name for name in named if named.count(name) > 1]:
        raise JobError(f"line {top}: the header has two columns named {twice[0]!r}")
    for line, text in lines:
        rival = len(named) == 1 and line <= HEADER_SEARCH_LINES and as_header(text, wanted)
        if rival and sum(map(bool, rival[0])) > 1:
            raise JobError(f"lines {top} and {line} both look like the header; delete the title")
        try:
            cells = _cells(line, text, lines, delimiter)
            if any(cell.strip() for cell in cells[names.index(named[-1]) + 1 :]):
                raise ValueError(f"the row has more cells than the header; quote a cell with {delimiter!r}")
        except ValueError as error:
            yield Entry(line, error)
            continue
        # Files that were joined repeat the header. With one column it could as well be a prompt.
        if not is_filler("".join(cells)) and (len(names) == 1 or list(map(field_name, cells)) != names):
            yield Entry(line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name})


def _find_header(lines: Lines, wanted: Collection[str]) -> tuple[int, list[str], str]:
    first = ""
    for line, text in islice(lines, HEADER_SEARCH_LINES):
        if header := as_header(text, wanted):
            return line, *header
        first = first or f"line {line} is {text.strip()[:80]!r}"
    raise JobError(
        f"no column named {' or '.join(wanted)} in the first {HEADER_SEARCH_LINES} lines ({first}); "
        "name the column with --prompt-field or --template, or use --format text for a prompt per line"
    )


def _cells(line: int, first: str, lines: Lines, delimiter: str) -> list[str]:
    """The record that starts with `first`. It takes more of `lines` while a quote is open."""
    advice = 'put the cell in quotes and write each quote inside it as ""'
    last = line

    def feed() -> Iterator[str]:
        nonlocal last
        size = quotes = 0
        for number, text in chain([(line, first)], lines):
            last, size, quotes = number, size + len(text), quotes + text.count('"')
            if size - text.endswith("\n") <= MAX_ROW_CHARACTERS:
                yield text
            elif text.endswith("\n") and not quotes % 2:
                break
        if size > MAX_ROW_CHARACTERS and not quotes % 2:
            raise ValueError(OVERSIZED)

    try:
        return next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), [])
    except csv.Error as error:
        if last > line:
            raise JobError(f"line {line}: a quote is not closed properly by line {last}; {advice}") from None
        if delimiter == "\t":  # many programs write TSV with no quoting at all
            return first.removesuffix("\n").split("\t")
        raise ValueError(f"a misplaced quote ({error}); {advice}") from None
