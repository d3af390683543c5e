"""The command line's grammar. A flag that is not given stays None, so the decoder's own default applies."""

import argparse
import re
from typing import Any

from .settings import DEFAULT_MAX_NEW_TOKENS

DECODER_OPTIONS = (
    *("dtype", "device", "schedule", "layout", "batch_size", "window", "sort_by_length"),
    *("num_draft_tokens", "kv_budget", "backend", "exact", "compile"),
)


def parser() -> argparse.ArgumentParser:
    # Abbreviations that work today would break when a flag is added.
    root = argparse.ArgumentParser(
        prog="batchspec", description="Batched speculative decoding.", allow_abbrev=False
    )
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        usage = "%(prog)s --target NAME [--draft NAME|ngram] (--input FILE | --prompt TEXT) [options]"
        added = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        _decoder_flags(added.add_argument_group("decoder"))
        _input_flags(added.add_argument_group("input"))
        return added

    generate = command("generate", "Answer a file of prompts, with one JSON object per row.")
    generate.epilog = "Exit status: 0 done, 1 done but some rows failed, 2 not done, 130 interrupted."
    _output_flags(generate.add_argument_group("output"))
    _setting_flags(generate.add_argument_group("settings (a row's own come first)"))
    ray = generate.add_argument_group("Ray")
    ray.add_argument(
        "--ray",
        nargs="?",
        const="local",
        metavar="ADDRESS",
        help="use all local GPUs, or the cluster at ADDRESS (auto or HOST:PORT)",
    )
    ray.add_argument("--workers", type=_positive, metavar="N", help="default: one per GPU, or else per node")

    compare = command("compare", "Measure speed and agreement beside transformers' greedy generate.")
    add = compare.add_argument_group("comparison").add_argument
    add("--max-new-tokens", type=_positive, default=64, metavar="N", help="default: 64")
    add("--limit", type=_positive, default=32, metavar="N", help="use the first N rows (default: 32)")
    add("--repeats", type=_positive, default=1, metavar="N", help="report the median of N runs")
    add("--json", action="store_true", help="print JSON")

    summary = "Say which layout, kernels and features a target and its draft get, and why."
    check = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    _decoder_flags(check.add_argument_group("decoder"))
    return root


def _decoder_flags(group: Any) -> None:
    add = group.add_argument
    add("--target", required=True, metavar="NAME", help="a model on the Hub, or its folder")
    add("--draft", metavar="NAME|ngram", help="a smaller model, or ngram; without it, plain decoding")
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), help="default: the target's own")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--batch-size", type=_positive, metavar="N", help="rows per forward")
    add("--num-draft-tokens", type=_draft_length, metavar="N|auto", help="per row and round")
    add("--schedule", choices=("exspec", "eqspec"), help="how rows are batched")
    add("--layout", choices=("auto", "aligned", "ragged"), help="of the KV cache")
    add("--window", type=_positive, metavar="N", help="rows that the scheduler chooses among")
    add("--sort-by-length", action=argparse.BooleanOptionalAction, help="batch prompts of similar length")
    add("--kv-budget", type=_bytes, metavar="SIZE", help="memory for the KV cache, such as 8GiB")
    add("--backend", choices=("auto", "reference", "cpu", "triton", "cuda"), help="of the kernels")
    add("--exact", action="store_true", default=None, help="the same tokens whatever the batch and draft")
    add("--compile", action="store_true", default=None, help="slower to start, faster per round")


def _input_flags(group: Any) -> None:
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", metavar="FILE", help="JSONL, JSON, CSV, TSV or text; - is standard input")
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    add = group.add_argument
    add("--format", choices=("jsonl", "json", "csv", "tsv", "text"), help="default: by name, then content")
    add("--encoding", metavar="NAME", help="such as cp1252; UTF-8, UTF-16 and UTF-32 are detected")
    add("--prompt-field", metavar="NAME", help="default: prompt, messages or turns")
    add("--raw", action="store_true", help="do not put text prompts in the chat template")


def _output_flags(group: Any) -> None:
    group.add_argument("--output", default="-", metavar="FILE", help="default: - (standard output)")
    existing = group.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="finish the rows that the output lacks")
    existing.add_argument("--overwrite", action="store_true", help="replace the output")
    group.add_argument("--quiet", action="store_true", help="no progress bar or summary")


def _setting_flags(group: Any) -> None:
    add = group.add_argument
    add("--max-new-tokens", type=_positive, metavar="N", help=f"default: {DEFAULT_MAX_NEW_TOKENS}")
    add("--min-new-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the target's own setting)")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="R")
    add("--no-repeat-ngram-size", type=int, metavar="N")
    add("--stop", dest="stop_strings", action="append", metavar="TEXT", help="may be repeated")
    add("--seed", type=int, metavar="N", help="with a row's id, decides its samples (default: 0)")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _draft_length(text: str) -> int | str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return text if text == "auto" else int(text)


def _bytes(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 500MB or 8GiB")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
