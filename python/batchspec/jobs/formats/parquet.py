"""Parquet, read a few rows at a time, and only in the columns that the job uses."""

from __future__ import annotations

import gzip
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, TYPE_CHECKING

from ..errors import JobError, first_line
from . import openai
from .reading import Columns, Entry, Reading
from .table import field_name
from .text import MAX_ROW_CHARACTERS, OVERSIZED

if TYPE_CHECKING:
    from pyarrow import RecordBatch, Scalar


def read(stream: IO[bytes], columns: Columns, reading: Reading) -> Iterator[Entry]:
    """Yields each row as JSON would give it, with `...` in the columns that were not read."""
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise JobError("Parquet needs pyarrow: pip install 'batchspec[parquet]'") from None
    # The index is at the end, and gzip seeks backwards only by starting again.
    if not stream.seekable() or isinstance(stream, gzip.GzipFile):
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield from read(copy, columns, reading)
        return
    try:
        file = parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
        unread = dict.fromkeys(file.schema_arrow.names, ...)
        wanted = {*columns.prompts, *columns.others}
        if "custom_id" in map(field_name, unread):
            wanted.update(openai.FIELDS)
        used = [name for name in unread if field_name(name) in wanted]
        for batch in file.iter_batches(batch_size=32, columns=used, use_threads=False):
            for row in _rows(batch, columns.images, reading):
                yield Entry(0, row if isinstance(row, ValueError) else {**unread, **row})
    except (ArrowException, OSError, ValueError) as error:
        raise JobError(f"the Parquet file is damaged: {first_line(error)}") from None


def _rows(
    batch: RecordBatch, images: str | None, reading: Reading
) -> Iterator[dict[str, object] | ValueError]:
    """Yields a batch's rows. The column of `images` keeps its bytes, and does not count for a row's size."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    for index in range(batch.num_rows):
        try:
            cells = {name: _cell(name, column[index]) for name, column in columns.items()}
            row = {
                name: _as_json(cell, reading) for name, cell in cells.items() if field_name(name) != images
            }
        except ValueError as error:
            yield error
            continue
        fits = len(json.dumps(row, ensure_ascii=False)) <= MAX_ROW_CHARACTERS
        yield cells | row if fits else ValueError(OVERSIZED)


def _cell(name: str, cell: Scalar) -> object:
    from pyarrow import types

    try:
        return cell.as_py(maps_as_pydicts="strict")
    except (ValueError, OverflowError, KeyError) as error:
        if types.is_temporal(cell.type):  # Python's own types have no nanoseconds, and end with the year 9999
            return cell.cast("string").as_py()
        raise ValueError(f"the column {name[:40]!r} cannot be read: {first_line(error)}") from None


def _as_json(value: object, reading: Reading) -> object:
    """Converts a cell to JSON's types. Bad bytes become surrogates, which fail only their row."""
    if isinstance(value, dict):  # a struct has the fields of every row, and null in those that this row lacks
        fields = {str(_as_json(name, reading)): _as_json(item, reading) for name, item in value.items()}
        return {name: item for name, item in fields.items() if item is not None}
    if isinstance(value, list):
        return [_as_json(item, reading) for item in value]
    if isinstance(value, bytes) and reading.corrects("writing Parquet's binary cells as b'...'"):
        try:
            return value.decode(reading.encoding or "utf-8", "surrogateescape")
        except LookupError:
            raise JobError(f"--encoding {reading.encoding} is not a known text encoding") from None
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, str | int) else str(value)
