"""Where records go: one per line, and beside a file the description of the job that wrote it."""

import fcntl
import json
import os
import shlex
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO

from .errors import JobError
from .records import Record, RecordFormat

FORMAT_VERSION = 1
_SYNC_SECONDS = 5
# JSON allows these in a string, but some readers end a line at them.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
_CONVERSIONS = {
    ".parquet": "to_parquet({!r})",
    ".csv": "to_csv({!r}, index=False)",
    ".tsv": "to_csv({!r}, index=False, sep=chr(9))",
}


class Output:
    """Records on a stream, such as standard output."""

    def __init__(self, stream: IO[bytes], format: RecordFormat) -> None:
        self._stream, self._format = stream, format
        self.finished: set[int] = set()  # row numbers
        self.num_errors = 0
        self.num_cut = 0  # rows with an answer that reached its limit of tokens

    def write(self, record: Record) -> None:
        line = json.dumps(record, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"
        # backslashreplace writes a lone surrogate as its JSON escape.
        data = line.encode(errors="backslashreplace")
        while data:
            data = data[self._stream.write(data) :]
        self._stream.flush()
        self._note(record)

    def _note(self, record: Record) -> None:
        reasons = self._format.finish_reasons(record)
        self.num_errors += "error" in reasons
        self.num_cut += "length" in reasons
        self.finished.add(self._format.row_number(record))


class OutputFile(Output):
    """Records in a locked file. Nothing in it changes until the first record is written."""

    def __init__(self, stream: IO[bytes], format: RecordFormat, path: Path, resume: bool) -> None:
        super().__init__(stream, format)
        self.resumed_job: Record | None = None
        self._path = path
        self._job_path = Path(f"{path}.job")
        self._job: Record = {}
        self._kept_bytes = 0
        self._synced_at = time.monotonic()
        self._started = False
        if resume and os.fstat(stream.fileno()).st_size:
            try:
                self.resumed_job = dict(json.loads(self._job_path.read_bytes()))
            except (OSError, ValueError, TypeError):
                raise JobError(
                    f"cannot resume: {self._job_path}, which describes the job, is missing or damaged; "
                    "--overwrite starts again"
                ) from None

    def prepare(self, job: Record, num_rows: int) -> None:
        """Takes the description of all that decides the records. A resumed job must have the same."""
        self._job = {"format_version": FORMAT_VERSION, **job}
        if self.resumed_job is not None:
            self._check_same_job(self.resumed_job)
            self._read_finished(num_rows)

    def write(self, record: Record) -> None:
        self.start()
        super().write(record)
        if time.monotonic() - self._synced_at > _SYNC_SECONDS:
            self.sync()

    def start(self) -> None:
        """Drops what is not kept of the old file, and describes the job beside it, once."""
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

    def _check_same_job(self, before: Record) -> None:
        changes = [
            f"{name} was {before.get(name, 'not set')!s:.100} "
            f"and is now {self._job.get(name, 'not set')!s:.100}"
            for name in sorted(before.keys() | self._job.keys())
            # As text, since the order of a schema's properties is that of the answers.
            if json.dumps(before.get(name)) != json.dumps(self._job.get(name))
        ]
        if changes:
            raise JobError(
                f"cannot resume, the job has changed: {'; '.join(changes)}. --overwrite starts again"
            )

    def _read_finished(self, num_rows: int) -> None:
        """Notes the rows that have a record. Only the last line may be torn."""
        with open(self._stream.fileno(), "rb", closefd=False) as file:
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    break
                try:
                    row = self._format.row_number(record := json.loads(line))
                    if row not in range(1, num_rows + 1) or row in self.finished:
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
def open_output(
    path: str, format: RecordFormat, inputs: list[str], resume: bool, overwrite: bool
) -> Iterator[Output]:
    """Opens a file or a stream for records, unless it is one of the `inputs`."""
    file = Path(path)  # which drops a final slash, so every check must be of this name
    to_file = path != "-" and (file.is_file() or not file.exists())
    if resume and not to_file:
        raise JobError("--resume needs --output to name a file")
    read = {_identity(name, sys.stdin) for name in inputs} - {None}
    if _identity(file if to_file else path, sys.stdout) in read:
        raise JobError("the input and the output are the same file")
    if to_file and _identity(f"{file}.job", sys.stdout) in read:
        raise JobError(f"the input and {file}.job, which would describe the job, are the same file")
    if to_file:
        with _claim(file, may_exist=resume or overwrite) as stream:
            output = OutputFile(stream, format, file, resume)
            _warn_of_name(path)
            yield output
            output.start()
            output.sync()
    else:
        with nullcontext(sys.stdout.buffer) if path == "-" else _open(path, "wb") as stream:
            yield Output(stream, format)


def _warn_of_name(path: str) -> None:
    suffix = Path(path).suffix
    if conversion := _CONVERSIONS.get(suffix.lower()):
        table = f"pandas.DataFrame(map(json.loads, open({path!r}, 'rb')))"
        converted = str(Path(path).with_suffix(f".converted{suffix}"))
        code = f"import json, pandas; {table}.{conversion.format(converted)}"
        command = "python -c " + (shlex.quote(code) if set(code) & set('"$`!\\') else f'"{code}"')
        print(
            f"warning: {path} will hold JSONL, whatever its name. This converts it:\n{command}",
            file=sys.stderr,
        )


def _identity(name: str | Path, standard: IO[str]) -> tuple[int, int] | None:
    """Identifies a file under any name. A terminal gets None, since it may be both read and written."""
    try:
        status = os.stat(standard.fileno() if name == "-" else name)
    except OSError:
        return None
    return (status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _open(path: Path | str, mode: str) -> IO[bytes]:
    try:
        return open(path, mode, buffering=0)
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def _claim(path: Path, may_exist: bool) -> Iterator[IO[bytes]]:
    """Locks the file. The system drops the lock with the process, so a killed job leaves none behind."""
    existed = path.exists()
    with _open(path, "a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A job that failed to start may have removed the file between our opening and locking it.
            if not os.path.samestat(os.fstat(stream.fileno()), path.stat()):
                raise FileNotFoundError
        except (BlockingIOError, FileNotFoundError):
            raise JobError(f"another job is writing {path}") from None
        if (existed or path.stat().st_size) and not may_exist:
            raise JobError(f"{path} exists; --resume continues it and --overwrite replaces it")
        try:
            yield stream
        except BaseException:
            if not existed and not os.fstat(stream.fileno()).st_size:
                path.resolve().unlink(missing_ok=True)
            raise
