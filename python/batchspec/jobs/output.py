"""Output format 1: a record per line, and beside the file a description of the job that wrote it."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from .errors import JobError

FORMAT_VERSION = 1
_SYNC_SECONDS = 5
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}

Record = dict[str, Any]


class Output:
    """Records on a stream, such as standard output."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream
        self._finished = bytearray()  # indexed by row number
        self.num_rows = 0
        self.num_errors = 0

    def __contains__(self, row: int) -> bool:
        return row < len(self._finished) and bool(self._finished[row])

    def write(self, record: Record) -> None:
        line = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"
        # backslashreplace writes a lone surrogate as its JSON escape.
        data = line.encode(errors="backslashreplace")
        while data:
            data = data[self._stream.write(data) :]
        self._stream.flush()
        self._note(record)

    def _note(self, record: Record) -> None:
        row = record["row"]
        self._finished.extend(bytes(max(0, row + 1 - len(self._finished))))
        self._finished[row] = 1
        self.num_rows += 1
        self.num_errors += record["finish_reason"] == "error"


class OutputFile(Output):
    """Records in a locked file. Nothing in it changes until the first record is written."""

    def __init__(self, stream: IO[bytes], path: Path) -> None:
        super().__init__(stream)
        self._path = path
        self._job_path = path.with_name(path.name + ".job")
        self._job: dict[str, Any] = {}
        self._kept_bytes = 0
        self._synced_at = time.monotonic()
        self._started = False

    def prepare(self, job: dict[str, Any], num_rows: int, resume: bool) -> None:
        """`job` holds all that decides the answers, and a resumed job must have the same."""
        self._job = {"format_version": FORMAT_VERSION, **job}
        if resume and os.fstat(self._stream.fileno()).st_size:
            self._check_same_job()
            self._read_finished(num_rows)

    def write(self, record: Record) -> None:
        self.start()
        super().write(record)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def start(self) -> None:
        if self._started:
            return
        # Old records go before the description changes, so a crash never leaves them under a new one.
        self._stream.truncate(self._kept_bytes)
        self.sync()
        if not self._kept_bytes:
            with self._job_path.open("w") as file:
                file.write(json.dumps(self._job, indent=2) + "\n")
                file.flush()
                os.fsync(file.fileno())
        self._started = True

    def sync(self) -> None:
        os.fsync(self._stream.fileno())
        self._synced_at = time.monotonic()

    def _check_same_job(self) -> None:
        try:
            before = dict(json.loads(self._job_path.read_bytes()))
        except (OSError, ValueError, TypeError):
            raise JobError(
                f"cannot resume: {self._job_path}, which describes the job, is missing or damaged; "
                "--overwrite starts again"
            ) from None
        changes = [
            f"{name} was {before.get(name, 'not set')} and is now {self._job.get(name, 'not set')}"
            for name in sorted(before.keys() | self._job.keys())
            if before.get(name) != self._job.get(name)
        ]
        if changes:
            raise JobError(
                f"cannot resume, the job has changed: {'; '.join(changes)}. --overwrite starts again"
            )

    def _read_finished(self, num_rows: int) -> None:
        with open(self._stream.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    record = json.loads(line)
                    if not 1 <= record["row"] <= num_rows or record["row"] in self:
                        raise ValueError
                    self._note(record)
                except (ValueError, KeyError, TypeError):
                    if not file.peek(1):
                        break
                    raise JobError(
                        f"cannot resume: line {number} of {self._path} is damaged or repeated; "
                        "delete that line and resume again"
                    ) from None
                self._kept_bytes += len(line)


@contextmanager
def claim(path: Path, may_exist: bool) -> Iterator[OutputFile]:
    """Locks the file. The system drops the lock with the process, so a killed job leaves none behind."""
    existed = path.exists()
    with open(path, "a+b", buffering=0) as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that failed to start may have removed the file between our opening and locking it.
            if not os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                raise FileNotFoundError
        except (BlockingIOError, FileNotFoundError):
            raise JobError(f"another job is writing {path}") from None
        if (existed or path.stat().st_size) and not may_exist:
            raise JobError(f"{path} exists; --resume continues it and --overwrite replaces it")
        output = OutputFile(stream, path)
        try:
            yield output
        except BaseException:
            if not existed and not os.fstat(stream.fileno()).st_size:
                path.resolve().unlink(missing_ok=True)
            raise
        output.start()
        output.sync()
