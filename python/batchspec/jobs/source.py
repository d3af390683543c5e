"""Where a job's rows come from: a file, a pipe or the command line."""

import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO, NamedTuple

from .errors import JobError
from .rows import Reader, Row


class Source(NamedTuple):
    rows: Iterator[Row]
    # Neither is known of a pipe that is read only once.
    num_rows: int | None = None
    digest: str | None = None


def from_prompts(prompts: list[str], reader: Reader) -> Source:
    rows = (reader.row(number, prompt) for number, prompt in enumerate(prompts, 1))
    return Source(rows, len(prompts), hashlib.sha256(ascii(prompts).encode()).hexdigest()[:16])


@contextmanager
def from_file(path: str, reader: Reader, spool: bool) -> Iterator[Source]:
    """A file is read through first, so that a fault which stops the job does so before any work.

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
                yield Source(reader.read(stream, name))
                return
            pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, stream)
            stream.seek(0)
        stamp = _stamp(stream)
        num_rows = sum(1 for _ in reader.read(stream, name))
        if not num_rows:
            raise JobError(f"{name} has no rows")
        stream.seek(0)
        digest = hashlib.sha256()
        while block := stream.read(2**20):
            digest.update(block)
        stream.seek(0)

        def rows() -> Iterator[Row]:
            for row in reader.read(stream, name):
                check_unchanged()
                yield row
            check_unchanged()

        def check_unchanged() -> None:
            if _stamp(stream) != stamp:
                raise JobError(f"{name} changed while the job was reading it")

        yield Source(rows(), num_rows, digest.hexdigest()[:16])


def _stamp(stream: IO[bytes]) -> tuple[int, int]:
    status = os.fstat(stream.fileno())
    return status.st_size, status.st_mtime_ns
