"""The `batchspec` command. Nothing here imports torch, so help and bad input are answered at once."""

import gc
import os
import sys
import traceback
import warnings
from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .jobs import flags, models
from .jobs.errors import JobError, first_line
from .jobs.images import ImageFolders, is_folder
from .jobs.job import Job, run
from .jobs.rows import Reader
from .jobs.settings import SETTINGS, parse_settings
from .jobs.source import FOLDER_FIELD


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    try:
        return _run(flags.parser().parse_args(argv))
    finally:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            try:
                stream.flush()
            except OSError:  # it would fail again as Python exits, which would replace the status
                with open(os.devnull, "wb") as nowhere:
                    os.dup2(nowhere.fileno(), stream.fileno())


def _run(args: Namespace) -> int:
    try:
        with _plain_warnings():
            return {"generate": _generate, "compare": _compare, "check": _check}[args.command](args)
    except JobError as error:
        return _fail(2, str(error))
    except KeyboardInterrupt:
        return _fail(130, "interrupted" + _how_to_resume(args))
    except BrokenPipeError:  # the reader has gone, as `head` does
        return 141
    except OSError as error:
        return _fail(2, first_line(error) + _how_to_resume(args))
    # Python's own status for an exception is 1, which here means that every row has a record.
    except Exception as error:
        if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and "memory" in str(error)):
            return _fail(2, "out of memory; lower --batch-size or --kv-budget" + _how_to_resume(args))
        return _fail(2, f"an unexpected error{_how_to_resume(args)}\n{traceback.format_exc().rstrip()}")


@contextmanager
def _plain_warnings() -> Iterator[None]:
    """Shows each warning once, as a line without its place in the source."""
    shown: set[str] = set()

    def show(message: Warning | str, *place: object, **more: object) -> None:
        if (text := " ".join(str(message).split())) not in shown:
            shown.add(text)
            with suppress(OSError):
                tqdm.write(f"warning: {text}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show
        yield


def _generate(args: Namespace) -> int:
    if args.workers and args.ray is None:
        raise JobError("--workers needs --ray")
    how = {name: getattr(args, name) for name in ("resume", "overwrite", "quiet", "ray", "workers")}
    output = run(_job(args), args.output, **how)
    if output.num_errors:
        failed = f"{output.num_errors:,} of {len(output.finished):,} rows failed"
        return _fail(1, f'{failed}; see their "error" fields')
    return 0


def _compare(args: Namespace) -> int:
    job = _job(args)
    with job.source(spool=False) as source:
        rows = list(islice(source.rows, args.limit))
    for row in rows:
        if row.error:
            raise JobError(row.located_error)
    drafts = list(dict.fromkeys([None, *(args.draft or ())]))
    models.find(job.target, drafts, job.options)

    from .tools.ranking import Ranking, drafts_without_a_model

    try:
        ranking = Ranking(args.max_new_tokens, args.repeats, args.temperature)
        while drafts:
            draft = drafts.pop(0)
            print(f"measuring {draft or 'generate, and no draft'} ...", file=sys.stderr)
            answerer = replace(job, draft=draft).load()
            ranking.add(draft, answerer.decoder, map(answerer.prompt, rows))
            if draft is None and not drafts:
                drafts += drafts_without_a_model(answerer.decoder)
            del answerer
            gc.collect()  # so that only one target is in memory
    except (ValueError, TypeError) as error:
        raise JobError(str(error)) from error
    print(ranking.to_json() if args.json else ranking.report(), flush=True)
    return 0


def _check(args: Namespace) -> int:
    options = _options(args)
    models.find(args.target, [args.draft], options)
    decoder = models.load(args.target, args.draft, options)

    from .tools.check import report

    print(report(decoder, args.draft), flush=True)
    return 0


def _job(args: Namespace) -> Job:
    given, files = _given(args, SETTINGS), []
    try:
        for name in flags.JSON_SETTINGS:
            if (text := given.get(name, "").lstrip())[:1] not in ("", "[", "{") and text != "false":
                files.append(given[name])
                given[name] = Path(given[name]).read_text("utf-8-sig")
        settings = parse_settings(given)
    except ValueError as error:
        raise JobError(str(error)) from None
    return Job(
        target=args.target,
        draft=args.draft,
        options=_options(args),
        settings=settings,
        raw=args.raw,
        reader=_reader(args),
        input=args.input,
        prompts=args.prompt,
        system=args.system,
        output_format=args.output_format,
        setting_files=tuple(files),
    )


def _reader(args: Namespace) -> Reader:
    folder = is_folder(args.input)
    for_files = _given(args, ("format", "encoding", "quoting", "prompt_field", "image_field"))
    if for_files and (args.prompt or folder):
        raise JobError("--format, --encoding, --quoting, --prompt-field and --image-field need --input FILE")
    if folder and args.template is None:
        raise JobError(f"{args.input} is a folder: say with --template what to ask of each image")
    return Reader(
        *(args.format, args.encoding, args.prompt_field, args.template, args.keep or (), args.quoting),
        image_field=FOLDER_FIELD if folder else args.image_field,
        image_folders=ImageFolders.of(args.input, args.image_root),
    )


def _options(args: Namespace) -> dict[str, Any]:
    options = _given(args, flags.DECODER_OPTIONS)
    return options | ({"draft_quantization": None} if args.draft_quantization == "none" else {})


def _given(args: Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _how_to_resume(args: Namespace) -> str:
    resumable = args.command == "generate" and os.path.isfile(args.output)
    return "; the same command with --resume continues the job" if resumable else ""


def _fail(status: int, message: str) -> int:
    with suppress(OSError):  # standard error may be on the disk that is full
        print(f"batchspec: {message}", file=sys.stderr)
    return status
