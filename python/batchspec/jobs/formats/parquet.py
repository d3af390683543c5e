"""Parquet, read a few rows at a time."""

import gzip
import json
import shutil
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from ..errors import JobError, first_line
from .text import MAX_ROW_CHARACTERS, OVERSIZED, Entry


def read(stream: IO[bytes]) -> Iterator[Entry]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise JobError("Parquet needs pyarrow: pip install 'batchspec[parquet]'") from None
    # The index is at the end, and gzip seeks backwards only by starting again.
    if not stream.seekable() or isinstance(stream, gzip.GzipFile):
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            yield from read(copy)
        return
    try:
        file = parquet.ParquetFile(stream, buffer_size=2**16, pre_buffer=False)
        for batch in file.iter_batches(batch_size=32, use_threads=False):
            yield from map(_entry, batch.to_pylist(maps_as_pydicts="strict"))
    except (ArrowException, OSError, ValueError, KeyError) as error:
        raise JobError(f"the Parquet file is damaged: {first_line(error)}") from None


def _entry(row: dict[str, Any]) -> Entry:
    """As in JSON. A struct has the fields of every row, and null in those that this row lacks."""
    text = json.dumps(row, ensure_ascii=False, default=str)
    if len(text) > MAX_ROW_CHARACTERS:
        return Entry(0, ValueError(OVERSIZED))
    fields = json.loads(text, object_hook=_present, parse_constant=lambda _: None)
    return Entry(0, dict.fromkeys(row) | fields)


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
