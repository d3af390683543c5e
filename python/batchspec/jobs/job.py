"""One job from start to end: check, claim the output, load, decode what is missing."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from batchspec.progress import Tokens, bar

from . import cluster, models
from .answers import Answerer
from .errors import JobError
from .output import Output, OutputFile, claim
from .rows import Reader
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

    def load(self) -> Answerer:
        return Answerer(models.load(self.target, self.draft, self.options), self.settings, self.raw)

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
            answerer = job.load()
            with _report(output, source.num_rows, lambda: Tokens.of(answerer.decoder.stats), quiet):
                answerer.answer(missing, output.write)
        else:
            stack.enter_context(cluster.connect(ray, workers, job.options.get("device")))
            # A worker's working directory need not be ours.
            job = replace(job, target=_absolute(job.target), draft=job.draft and _absolute(job.draft))
            pool = cluster.Cluster(job.load, job.options, workers)
            with _report(output, source.num_rows, lambda: pool.tokens, quiet):
                pool.answer(missing, output.write, source.num_rows and source.num_rows - output.num_rows)
        if source.num_rows is None:
            _note_ignored(job.reader)
            if not output.num_rows:
                raise JobError("the input has no rows")
    return output


@contextmanager
def _report(output: Output, total: int | None, tokens: Callable[[], Tokens], quiet: bool) -> Iterator[None]:
    earlier, start = output.num_rows, time.monotonic()
    with bar(lambda: output.num_rows, total, tokens, quiet):
        yield
    if not quiet:
        seconds, rows = time.monotonic() - start, output.num_rows - earlier
        print(
            f"{rows:,} row{'s' * (rows != 1)}{f' (and {earlier:,} before)' if earlier else ''}, "
            f"{tokens().generated:,} tokens in {seconds:,.1f} s: {tokens().rates(seconds)}",
            file=sys.stderr,
        )


def _absolute(name: str) -> str:
    return os.path.abspath(name) if name != "ngram" and os.path.isdir(name) else name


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
