"""One job from start to end: check, claim the output, load, decode what is missing."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from batchspec.draft_names import DRAFT_NAMES
from batchspec.progress import bar, rates
from batchspec.stats import Stats

from . import cluster, models
from .answers import Answerer
from .errors import JobError
from .formats import detect, openai
from .formats.reading import READER_VERSION
from .images import is_folder
from .output import Output, OutputFile, open_output
from .records import JSONL
from .rows import Reader
from .settings import DEFAULT_MAX_NEW_TOKENS, ORIGINAL_ROW_SETTINGS
from .source import Source, from_file, from_folder, from_prompts

OUTPUT_FORMATS = {"jsonl": JSONL, "openai": openai.RESULTS}
_WEIGHTS_AND_KERNELS = ("quantization", "attn_implementation", "experts_implementation")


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
    system: str | None
    output_format: str
    setting_files: tuple[str, ...]  # such as a schema's

    def source(self, spool: bool) -> AbstractContextManager[Source]:
        if self.input is None:
            return nullcontext(from_prompts(self.prompts or [], self.reader))
        if is_folder(self.input):
            return nullcontext(from_folder(self.input, self.reader))
        return from_file(self.input, self.reader, spool)

    def load(self, name: str = "") -> Answerer:
        """Loads the models. `name` is what records call the target."""
        decoder = models.load(self.target, self.draft, self.options)
        format = OUTPUT_FORMATS[self.output_format]
        parses = "response_template" in self.reader.settings
        answerer = Answerer(
            decoder, self.settings, self.raw, self.system, format, name or self.target, parses
        )
        if self.reader.image_field:
            answerer.check_images()
        return answerer

    def remote_loader(self) -> Callable[[], Answerer]:
        """Gives `load` for a worker, which has another working directory, and gets its rows already read."""
        target, draft = _absolute(self.target), self.draft and _absolute(self.draft)
        return partial(replace(self, target=target, draft=draft, prompts=None).load, self.target)

    def describe(self, source: Source, target_version: str) -> dict[str, Any]:
        """Lists all that decides the records. The draft, batch size and the like decide only the speed."""
        reader, reading = self.reader, self.reader.reading
        # Left out unless given, so that a job which began before they existed is still the same job.
        optional = {
            "reader_version": None if reading.version == 1 else reading.version,
            "quoting": reading.quoting,
            "system": self.system,
            "template": reader.template and reader.template.text,
            "image_field": reader.image_field,
            "keep": list(reader.keep) or None,
            "output_format": None if self.output_format == "jsonl" else self.output_format,
            "row_settings": None if reader.settings == ORIGINAL_ROW_SETTINGS else reader.settings,
            **{name: self.options.get(name) for name in _WEIGHTS_AND_KERNELS},
        }
        return {
            "input": source.digest,
            "input_format": "folder"
            if is_folder(self.input)
            else reading.format or detect.suffix(self.input or ""),
            "encoding": reading.encoding,
            "prompt_field": list(reader.prompt_fields),
            "target": target_version,
            "dtype": self.options.get("dtype", "auto"),
            "exact": self.options.get("exact", False),
            "raw": self.raw,
            "max_new_tokens": DEFAULT_MAX_NEW_TOKENS,
            "seed": 0,
            **self.settings,
            **{name: value for name, value in optional.items() if value is not None},
        }


def run(
    job: Job, path: str, *, resume: bool, overwrite: bool, quiet: bool, ray: str | None, workers: int | None
) -> Output:
    """Writes a record for each row that the output at `path` lacks."""
    format = OUTPUT_FORMATS[job.output_format]
    if name := next((name for name in job.reader.keep if name in format.fields), None):
        raise JobError(f"--keep {name}: a record has that field; --keep {name.title()} copies it beside")
    inputs = [*filter(None, [job.input]), *job.setting_files]
    inputs += map(str, models.files(job.target, job.options.get("gguf_file")))
    inputs += map(str, models.files(job.draft) if job.draft else ())
    with ExitStack() as stack:
        output = stack.enter_context(open_output(path, format, inputs, resume, overwrite))
        file = output if isinstance(output, OutputFile) else None
        # Standard output carries records alone, whatever a library prints.
        stack.enter_context(redirect_stdout(sys.stderr))
        if file and file.resumed_job is not None:  # the last rows are read as the first were
            job.reader.settings = tuple(file.resumed_job.get("row_settings", ORIGINAL_ROW_SETTINGS))
            job.reader.reading.version = min(file.resumed_job.get("reader_version", 1), READER_VERSION)
        source = stack.enter_context(job.source(spool=file is not None))
        if source.num_rows is not None:
            _review_fields(job.reader)
        target_version = models.find(job.target, [job.draft], job.options)
        if file:
            file.prepare(job.describe(source, target_version), source.num_rows or 0)
        missing = (row for row in source.rows if row.number not in output.finished)
        num_missing = source.num_rows and source.num_rows - len(output.finished)
        if num_missing == 0:
            print(f"all {source.num_rows:,} rows were already written{_cut(output)}", file=sys.stderr)
        elif ray is None:
            answerer = job.load()
            with _report(output, source.num_rows, lambda: answerer.decoder.stats, quiet):
                answerer.answer(missing, output.write, source.ready)
        else:
            pool = stack.enter_context(cluster.connect(ray, job.remote_loader(), job.options, workers))
            with _report(output, source.num_rows, lambda: pool.stats, quiet):
                pool.answer(missing, output.write, num_missing)
        if source.num_rows is None:
            if not output.finished:
                raise JobError("the input has no rows")
            _review_fields(job.reader)
    return output


@contextmanager
def _report(output: Output, total: int | None, stats: Callable[[], Stats], quiet: bool) -> Iterator[None]:
    """Shows the progress bar, and then the summary."""
    earlier, start = len(output.finished), time.monotonic()
    with bar(lambda: len(output.finished), total, stats, quiet):
        yield
    if not quiet:
        seconds, rows, last = time.monotonic() - start, len(output.finished) - earlier, stats()
        prompt, cached = last.num_prompt_tokens, last.num_cached_prompt_tokens
        print(
            f"{rows:,} row{'s' * (rows != 1)}{f' (and {earlier:,} before)' if earlier else ''}, "
            f"{last.num_generated_tokens:,} tokens in {seconds:,.1f} s: {rates(last, seconds)}"
            + (f", {cached / prompt:.0%} of prompt tokens cached" if prompt else "")
            + _cut(output),
            file=sys.stderr,
        )


def _cut(output: Output) -> str:
    count = f"{output.num_cut:,} of {len(output.finished):,} rows"
    return f"; {count} were cut off by --max-new-tokens or their own limit" if output.num_cut else ""


def _absolute(name: str) -> str:
    return os.path.abspath(name) if name not in DRAFT_NAMES and os.path.exists(name) else name


def _review_fields(reader: Reader) -> None:
    """Refuses a column that was named and never seen, and lists the fields that were not used."""
    if reader.unseen_columns:
        name = min(reader.unseen_columns)
        flags = "--image-field" if name == reader.image_field else "--keep or --template"
        raise JobError(f"no row has the field {name}, which {flags} names")
    if reader.ignored:
        print(f"note: these fields are not used: {', '.join(sorted(reader.ignored))}", file=sys.stderr)
