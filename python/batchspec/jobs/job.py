"""One job from start to end: check, claim the output, load, decode what is missing."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import models, progress
from .answers import Answerer
from .errors import JobError
from .output import Output, OutputFile, claim
from .rows import Reader, Row
from .settings import DEFAULT_MAX_NEW_TOKENS
from .source import Source, from_file, from_prompts


@dataclass(frozen=True)
class Job:
    """What is decoded, and by what."""

    target: str
    draft: str | None
    options: dict[str, Any]
    settings: dict[str, Any]
    raw: bool
    reader: Reader
    input: str | None
    prompts: list[str] | None

    @contextmanager
    def source(self, spool: bool) -> Iterator[Source]:
        if self.input is None:
            yield from_prompts(self.prompts or [], self.reader)
        else:
            with from_file(self.input, self.reader, spool) as source:
                yield source

    def identify_models(self) -> str:
        """Fails early if either model cannot be found, and returns the target's version."""
        version = models.identify(self.target)
        if self.draft not in (None, "ngram", self.target):
            models.identify(str(self.draft))
        return version

    def describe(self, source: Source, target_version: str) -> dict[str, Any]:
        """All that decides the answers. The draft, the batch size and the like decide only the speed."""
        return {
            "input": source.digest,
            "input_format": self.reader.format or Path(self.input or "").suffix.lower(),
            "encoding": self.reader.encoding,
            "prompt_field": list(self.reader.prompt_fields),
            "target": target_version,
            "dtype": self.options.get("dtype", "auto"),
            "exact": self.options.get("exact", False),
            "raw": self.raw,
            "max_new_tokens": DEFAULT_MAX_NEW_TOKENS,
            "seed": 0,
            **self.settings,
        }


def run(
    job: Job, path: str, *, resume: bool, overwrite: bool, quiet: bool, ray: str | None, workers: int | None
) -> Output:
    to_file = path != "-" and (os.path.isfile(path) or not os.path.exists(path))
    if resume and not to_file:
        raise JobError("--resume needs --output to name a file")
    if to_file and job.input and _same_file(job.input, path):
        raise JobError("the input and the output are the same file")
    with ExitStack() as stack:
        output = _open_output(stack, path, to_file, may_exist=resume or overwrite)
        # Standard output carries records alone, whatever a library prints.
        stack.enter_context(redirect_stdout(sys.stderr))
        source = stack.enter_context(job.source(spool=to_file))
        _note_ignored(job.reader)
        target_version = job.identify_models()
        if isinstance(output, OutputFile):
            output.prepare(job.describe(source, target_version), source.num_rows or 0, resume)
        missing = (row for row in source.rows if row.number not in output)
        if output.num_rows == source.num_rows:
            print(f"all {output.num_rows:,} rows were already written", file=sys.stderr)
        elif ray is None:
            _run_here(job, missing, output, source.num_rows, quiet)
        else:
            from .cluster import run_on_ray

            run_on_ray(job, missing, output, source.num_rows, quiet, ray, workers)
        if source.num_rows is None:
            _note_ignored(job.reader)
            if not output.num_rows:
                raise JobError("the input has no rows")
    return output


def _run_here(job: Job, rows: Iterator[Row], output: Output, total: int | None, quiet: bool) -> None:
    decoder = models.load(job.target, job.draft, job.options)
    answerer = Answerer(decoder, job.settings, job.raw)
    with progress.report(output, total, lambda: progress.Tokens.of(decoder.stats), quiet):
        answerer.answer(rows, output.write)


def _open_output(stack: ExitStack, path: str, to_file: bool, may_exist: bool) -> Output:
    if path == "-":
        return Output(sys.stdout.buffer)
    try:
        if to_file:
            return stack.enter_context(claim(Path(path), may_exist))
        return Output(stack.enter_context(open(path, "wb", buffering=0)))
    except OSError as error:
        raise JobError(f"cannot write {path}: {error.strerror}") from None


def _same_file(input: str, output: str) -> bool:
    try:
        return os.path.samestat(
            os.fstat(sys.stdin.fileno()) if input == "-" else os.stat(input), os.stat(output)
        )
    except OSError:
        return False


def _note_ignored(reader: Reader) -> None:
    if reader.ignored:
        print(f"note: these fields are not used: {', '.join(sorted(reader.ignored))}", file=sys.stderr)
