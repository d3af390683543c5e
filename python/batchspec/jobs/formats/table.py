"""CSV and TSV. The header is the line that names the prompt's column, and it shows the delimiter."""

import csv
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from typing import NamedTuple

from ..errors import JobError
from .reading import Columns, Entry, Reading
from .text import MAX_ROW_CHARACTERS, OVERSIZED, Lines, is_filler

HEADER_SEARCH_LINES = 30
# A table of one column has no delimiter: its commas and semicolons belong to the prompts.
_NO_DELIMITER = "\x1f"
_ADVICE = 'put the cell in quotes and write each quote inside it as "", or say --no-quoting'


class Header(NamedTuple):
    """A line that has the name of the prompt's column in a cell."""

    names: list[str]
    delimiter: str
    is_prose: bool  # it has a space after each comma, and a cell of several words that we do not know

    @property
    def is_sentence(self) -> bool:
        """Whether it is prose that starts with several words, and is punctuated as no header is."""
        punctuated = ":" in self.names[0] or self.names[-1].endswith((".", "?", "!"))
        return self.is_prose and "_" in self.names[0] and punctuated


def field_name(text: str) -> str:
    """Gives one spelling for "Max New Tokens", "max-new-tokens" and "max_new_tokens"."""
    return "_".join(text.casefold().replace("-", " ").split())


def as_header(text: str, columns: Columns) -> Header | None:
    """Reads a line as a header, if some delimiter cuts the name of the prompt's column out of it."""
    folded = field_name(text)
    if not any(name in folded for name in columns.prompts):
        return None
    _allow_long_cells()
    for delimiter in (*filter(text.__contains__, "\t,;|"), _NO_DELIMITER):
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
        names = [field_name(cell) for cell in cells]
        if (len(names) > 1 or delimiter == _NO_DELIMITER) and any(name in columns.prompts for name in names):
            known = {*columns.prompts, *columns.others}
            phrase = any(len(cell.split()) > 1 and field_name(cell) not in known for cell in cells)
            spaced = delimiter != "\t" and not re.search(rf"{re.escape(delimiter)}\S", text)
            return Header(names, delimiter, phrase and spaced)
    return None


def read(lines: Lines, columns: Columns, reading: Reading, is_tsv: bool) -> Iterator[Entry]:
    """Yields each record below the header as a dict of its cells."""
    top, (names, delimiter, _) = _find_header(lines, columns, reading)
    counts = Counter(filter(None, names))
    if twice := [name for name, count in counts.items() if count > 1]:
        raise JobError(f"line {top}: the header has two columns named {twice[0]!r}")
    width = max(place for place, name in enumerate(names, 1) if name)
    # Many programs write TSV with no quoting at all.
    maybe_unquoted = reading.quoting is None and (delimiter == "\t" or (is_tsv and len(names) == 1))
    for line, text in lines:
        rival = len(counts) == 1 and line <= HEADER_SEARCH_LINES and as_header(text, columns)
        if rival and not rival.is_prose and sum(map(bool, rival.names)) > 1:
            raise JobError(f"lines {top} and {line} both look like the header; delete the title")
        try:
            cells = _cells(line, text, lines, delimiter, reading.quoting is not False, maybe_unquoted)
            if any(cell.strip() for cell in cells[width:]):
                raise ValueError(f"the row has more cells than the header; quote a cell with {delimiter!r}")
        except ValueError as error:
            yield Entry(line, error)
            continue
        in_doubt = maybe_unquoted and _may_be_merged(cells, width)
        if in_doubt and reading.corrects("joining the cells and lines between two quotes of a TSV"):
            raise JobError(
                f"line {line}: a quote may enclose one cell that has tabs or line breaks, or be plain text; "
                "say --quoting or --no-quoting"
            )
        # Files that were joined repeat the header. With one column it could as well be a prompt.
        repeated = 1 < len(names) == len(cells) and all(map(str.__eq__, map(field_name, cells), names))
        if not repeated and not is_filler("".join(cells)):
            yield Entry(line, {name: cell for name, cell in zip_longest(names, cells, fillvalue="") if name})


def _allow_long_cells() -> None:
    """Raises the csv module's limit, which is the whole process's, and by default below ours."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS + 2))


def _find_header(lines: Lines, columns: Columns, reading: Reading) -> tuple[int, Header]:
    """Takes lines up to the header. Those above it are a title, which is skipped with a warning."""
    title = ""
    for line, text in islice(lines, HEADER_SEARCH_LINES):
        if len(text.removesuffix("\n")) > MAX_ROW_CHARACTERS:
            raise JobError(f"line {line}: {OVERSIZED}")
        if header := as_header(text, columns):
            if title and header.is_prose and reading.corrects(f"taking line {line} for the header"):
                raise JobError(
                    f"line {line} could be a header or a prompt; "
                    "delete the lines above it, or say --format text"
                )
            if title:
                warnings.warn(f"the lines above the header on line {line} are skipped: {title}", stacklevel=2)
            return line, header
        if not title and not is_filler(text):
            title = f"line {line} is {text.strip()[:80]!r}"
    raise JobError(
        f"no column named {' or '.join(columns.prompts)} in the first {HEADER_SEARCH_LINES} lines ({title}); "
        "name the column with --prompt-field or --template, or use --format text for a prompt per line"
    )


def _may_be_merged(cells: list[str], width: int) -> bool:
    """Says whether the cells could be what two stray quotes made of several cells or rows of a TSV."""
    tabs, breaks = (any(mark in cell for cell in cells) for mark in "\t\n")
    short = len(cells) < width
    return (breaks and (tabs or short or width == 1)) or (tabs and short)


def _cells(
    line: int, first: str, lines: Lines, delimiter: str, quoting: bool, maybe_unquoted: bool
) -> list[str]:
    """Reads the record that starts with `first`. It takes more of `lines` while a quote is open."""
    last = line

    def feed() -> Iterator[str]:
        nonlocal last
        size = quotes = 0
        for number, text in chain([(line, first)], lines):
            last, size, quotes = number, size + len(text), quotes + (text.count('"') if quoting else 0)
            if size - text.endswith("\n") <= MAX_ROW_CHARACTERS:
                yield text
            elif text.endswith("\n") and not quotes % 2:
                break
        if size > MAX_ROW_CHARACTERS and not quotes % 2:
            raise ValueError(OVERSIZED)

    quotechar = '"' if quoting else None
    records = csv.reader(feed(), delimiter=delimiter, quotechar=quotechar, skipinitialspace=True, strict=True)
    try:
        return next(records, [])
    except csv.Error as error:
        if last > line:
            raise JobError(f"line {line}: a quote is not closed properly by line {last}; {_ADVICE}") from None
        if maybe_unquoted:
            return first.removesuffix("\n").split(delimiter)
        raise ValueError(f"a misplaced quote ({error}); {_ADVICE}") from None
