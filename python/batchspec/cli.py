"""The `batchspec` command. Nothing here imports torch, so help and bad input are answered at once."""

import gc
import os
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from .jobs import flags, models
from .jobs.errors import JobError, first_line
from .jobs.job import Job, run
from .jobs.rows import Reader
from .jobs.settings import SETTINGS, parse_settings


def main(argv: Sequence[str] | None = None) -> int:
    args = flags.parser().parse_args(argv)
    try:
        return {"generate": _generate, "compare": _compare, "check": _check}[args.command](args)
    except JobError as error:
        return _fail(2, str(error))
    except KeyboardInterrupt:
        return _fail(130, "interrupted" + _how_to_resume(args))
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again as it flushed at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return _fail(2, first_line(error) + _how_to_resume(args))
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "memory" not in str(error):
            raise
        return _fail(2, "out of memory; lower --batch-size or --kv-budget" + _how_to_resume(args))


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
    drafts = dict.fromkeys([None, *(args.draft or ())])
    models.find(job.target, drafts, job.options)

    from .tools.ranking import Ranking

    try:
        ranking = Ranking(args.max_new_tokens, args.repeats, args.temperature)
        for draft in drafts:
            print(f"measuring {draft or 'generate, and no draft'} ...", file=sys.stderr)
            answerer = replace(job, draft=draft).load()
            ranking.add(draft, answerer.decoder, map(answerer.prompt, rows))
            del answerer
            gc.collect()  # so that only one target is in memory
    except (ValueError, TypeError) as error:
        raise JobError(str(error)) from error
    print(ranking.to_json() if args.json else ranking.report())
    return 0


def _check(args: Namespace) -> int:
    options = _options(args)
    models.find(args.target, [args.draft], options)
    decoder = models.load(args.target, args.draft, options)

    from .tools.check import report

    print(report(decoder, args.draft))
    return 0


def _job(args: Namespace) -> Job:
    if args.prompt and (args.format or args.encoding or args.prompt_field):
        raise JobError("--format, --encoding and --prompt-field need --input")
    given, files = _given(args, SETTINGS), []
    try:
        for name in flags.JSON_SETTINGS:
            if given.get(name, "").lstrip()[:1] not in ("", "[", "{"):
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
        reader=Reader(args.format, args.encoding, args.prompt_field, args.template, args.keep or ()),
        input=args.input,
        prompts=args.prompt,
        system=args.system,
        output_format=args.output_format,
        setting_files=tuple(files),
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
    print(f"batchspec: {message}", file=sys.stderr)
    return status
