"""Where a job's rows come from: a file, a folder, a pipe or the command line."""

import hashlib
import os
import queue
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import IO, NamedTuple

from .errors import JobError
from .images import list_images
from .records import InputRow
from .rows import Reader

FOLDER_FIELD = "image"  # of a row that a folder gives
_ROWS_AHEAD = 64


class Source(NamedTuple):
    """A job's rows, and what is known of them before they are read."""

    rows: Iterator[InputRow]
    # Neither is known of a pipe that is read only once.
    num_rows: int | None = None
    digest: str | None = None
    ready: Callable[[], bool] = lambda: True  # whether the next row can be had without waiting


def from_prompts(prompts: list[str], reader: Reader) -> Source:
    rows = [reader.row(number, prompt) for number, prompt in enumerate(prompts, 1)]
    return Source(iter(rows), len(prompts), hashlib.sha256(ascii(prompts).encode()).hexdigest()[:16])


def from_folder(folder: str, reader: Reader) -> Source:
    """Makes a row of each image. The folder is known by their paths and sizes."""
    if not (paths := list_images(folder)):
        raise JobError(f"{folder} has no images")
    digest = hashlib.sha256()
    for path in paths:
        size = os.path.getsize(full) if os.path.isfile(full := os.path.join(folder, path)) else None
        digest.update(ascii((path, size)).encode())

    def row(number: int, path: str) -> InputRow:
        name = os.fsencode(path).decode(errors="backslashreplace")  # a file's name need not be text
        return reader.row(number, {"id": name, FOLDER_FIELD: Path(path)})

    row(1, paths[0])  # which shows the reader the columns that there are
    return Source(map(row, count(1), paths), len(paths), digest.hexdigest()[:16])


@contextmanager
def from_file(path: str, reader: Reader, spool: bool) -> Iterator[Source]:
    """Opens a file or a pipe. A file is read through first, so a fault stops the job before any work.

    With `spool`, a pipe is copied to a temporary file and treated alike.
    """
    name = "standard input" if path == "-" else path
    with ExitStack() as stack:
        try:
            stream: IO[bytes] = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise JobError(f"cannot read {path}: {error.strerror}") from None
        if path == "-" or not stat.S_ISREG(os.fstat(stream.fileno()).st_mode):
            if not spool:
                yield (
                    Source(reader.read(stream, name))
                    if stream.seekable()
                    else _from_pipe(stream, reader, name)
                )
                return
            pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, stream)
            stream.seek(0)
        stamp = _size_and_time(stream)
        num_rows = sum(1 for _ in reader.read(stream, name))
        if not num_rows:
            raise JobError(f"{name} has no rows")
        stream.seek(0)
        digest = hashlib.sha256()
        while block := stream.read(2**20):
            digest.update(block)
        stream.seek(0)

        def rows() -> Iterator[InputRow]:
            for row in reader.read(stream, name):
                check_unchanged()
                yield row
            check_unchanged()

        def check_unchanged() -> None:
            if _size_and_time(stream) != stamp:
                raise JobError(f"{name} changed while the job was reading it")

        yield Source(rows(), num_rows, digest.hexdigest()[:16])


def _from_pipe(pipe: IO[bytes], reader: Reader, name: str) -> Source:
    """Reads a pipe in a thread, so that the rows which have come are decoded meanwhile."""
    arrived: queue.Queue[InputRow | Exception | None] = queue.Queue(_ROWS_AHEAD)
    # Its own descriptor: closing a stream, as Python does at exit, would wait for the thread's read.
    descriptor = os.dup(pipe.fileno())

    def read() -> None:
        try:
            with open(descriptor, "rb", buffering=2**16) as stream:
                for row in reader.read(stream, name):
                    arrived.put(row)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    def rows() -> Iterator[InputRow]:
        for item in iter(arrived.get, None):
            if isinstance(item, Exception):
                raise item
            yield item

    threading.Thread(target=read, daemon=True).start()
    return Source(rows(), ready=lambda: not arrived.empty())


def _size_and_time(stream: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns
