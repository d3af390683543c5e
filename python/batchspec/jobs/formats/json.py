"""JSON: the elements of an array, or indented objects one after another, as jq writes them."""

import re
from collections.abc import Iterator

from ..errors import JobError
from .jsonl import parse
from .reading import Entry
from .text import MAX_ROW_CHARACTERS, OVERSIZED, Lines, is_filler

_TOKEN = re.compile(r'[^\\"\[\]{},]+|.', re.DOTALL)
# These take longer strides, so that a huge row is passed quickly.
_TOKEN_IN_ROW = re.compile(r'[^\\"\[\]{}]+|.', re.DOTALL)
_TOKEN_IN_STRING = re.compile(r'(?:[^\\"]+|\\.){1,1000}|.', re.DOTALL)


def read(lines: Lines, in_array: bool) -> Iterator[Entry]:
    """Yields the rows. It cuts at brackets and commas before it parses, so a bad row spoils no other."""
    row, start, depth = "", 0, 0
    in_string = escaped = closed = False
    for line, text in lines:
        position = 0 if row or not is_filler(text) else len(text)
        while position < len(text):
            pattern = _TOKEN_IN_STRING if in_string else _TOKEN_IN_ROW if depth > in_array else _TOKEN
            match = (_TOKEN if escaped else pattern).match(text, position)
            assert match
            token, position = match[0], match.end()
            mark = "" if escaped or (in_string and token not in ("\\", '"')) else token
            escaped, in_string = mark == "\\", in_string != (mark == '"')
            if closed and token.strip():
                raise JobError(f"line {line}: text follows the end of the JSON array")
            between_rows = depth == in_array and mark in (",", "]")
            depth += (mark in ("[", "{")) - (mark in ("]", "}"))
            closed = closed or (in_array and mark == "]" and not depth)
            if not row:
                start, token = line, "" if in_array and (mark, depth) == ("[", 1) else token.lstrip()
            if len(row) <= MAX_ROW_CHARACTERS and not between_rows:
                row += token
            if row and (between_rows or (mark == "}" and depth == in_array)):
                fits = len(row) <= MAX_ROW_CHARACTERS
                yield parse(start, row) if fits else Entry(start, ValueError(OVERSIZED))
                row = ""
        if in_string and text.endswith("\n"):
            raise JobError(f"line {line}: a quote is not closed, so the rows after it cannot be told apart")
    if depth or row:
        raise JobError(f"line {start}: the brackets do not match; is the file cut short?")
