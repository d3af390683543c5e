"""The command line's grammar. A flag that is not given stays None, so the decoder's own default applies."""

import argparse
import os
import re

from batchspec.draft_names import DRAFT_NAMES
from batchspec.model.weights.formats import FORMATS

from .settings import DEFAULT_MAX_NEW_TOKENS, MAX_SAMPLES, MAX_TOP_LOGPROBS

_DRAFT = "|".join(["NAME", *DRAFT_NAMES])
DECODER_OPTIONS = (
    *("dtype", "device", "schedule", "layout", "batch_size", "window", "sort_by_length"),
    *("num_draft_tokens", "kv_budget", "backend", "exact", "compile"),
    *("cuda_graphs", "prefix_sharing", "draft_quantization"),
    *("quantization", "gguf_file", "revision", "cache_dir", "local_files_only", "trust_remote_code"),
    *("attn_implementation", "experts_implementation"),
)
# Each is JSON, or the name of a file of it.
JSON_SETTINGS = (
    *("json_schema", "tools", "chat_template_kwargs"),
    *("logit_bias", "response_template", "images_kwargs"),
)
_SWITCH = argparse.BooleanOptionalAction


def parser() -> argparse.ArgumentParser:
    # Abbreviations that work today would break when a flag is added.
    root = argparse.ArgumentParser(
        prog="batchspec", description="Batched speculative decoding.", allow_abbrev=False
    )
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, drafts: str = "store") -> argparse.ArgumentParser:
        usage = f"%(prog)s --target NAME [--draft {_DRAFT}] (--input FILE | --prompt TEXT) [options]"
        added = commands.add_parser(name, help=summary, description=summary, usage=usage, allow_abbrev=False)
        _decoder_flags(added.add_argument_group("decoder"), drafts)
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

    compare = command(
        "compare", "Measure each --draft, or else ngram and self, beside no draft and generate.", "append"
    )
    compare.set_defaults(keep=None, output_format="jsonl")
    add = compare.add_argument_group("comparison").add_argument
    add("--max-new-tokens", type=_positive, default=64, metavar="N", help="default: 64")
    add("--limit", type=_positive, default=32, metavar="N", help="use the first N rows (default: 32)")
    add("--repeats", type=_positive, default=1, metavar="N", help="report the median of N runs")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--json", action="store_true", help="print JSON")

    summary = "Say which layout, kernels and features a target and its draft get, and why."
    check = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    _decoder_flags(check.add_argument_group("decoder"))
    return root


def _decoder_flags(group: argparse._ArgumentGroup, drafts: str = "store") -> None:
    add = group.add_argument
    add("--target", required=True, metavar="NAME", help="a model on the Hub, its folder, or a GGUF file")
    add(
        "--draft",
        action=drafts,
        metavar=_DRAFT,
        help="a smaller model or a head; default: none",
    )
    add("--dtype", choices=("auto", "bfloat16", "float16", "float32"), help="default: the target's own")
    add("--quantization", choices=tuple(FORMATS), help="round a float target's weights, on a CPU")
    add("--gguf-file", metavar="FILE", help="in the target's folder or repository")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--batch-size", type=_positive, metavar="N", help="rows per forward")
    add("--num-draft-tokens", type=_draft_length, metavar="N|auto", help="per row and round")
    add("--schedule", choices=("exspec", "eqspec"), help="how rows are batched")
    add("--layout", choices=("auto", "aligned", "ragged"), help="of the KV cache")
    add("--window", type=_positive, metavar="N", help="rows that the scheduler chooses among")
    add("--sort-by-length", action=_SWITCH, help="batch prompts of similar length")
    add("--kv-budget", type=_bytes, metavar="SIZE", help="memory for the KV cache, such as 8GiB")
    add("--backend", choices=("auto", "reference", "cpu", "triton", "cuda"), help="of the kernels")
    add("--exact", action="store_true", default=None, help="the same tokens whatever the batch and draft")
    add("--compile", action="store_true", default=None, help="slower to start, faster per round")
    add("--cuda-graphs", action=_SWITCH, help="default: wherever they work")
    add("--prefix-sharing", action=_SWITCH, help="feed what prompts have in common once (default: on)")
    add("--draft-quantization", choices=("auto", *FORMATS, "none"), help="of a draft model's weights")
    add("--revision", metavar="REV", help="of the target on the Hub")
    add("--cache-dir", type=os.path.abspath, metavar="DIR", help="for downloads")
    add("--local-files-only", action="store_true", default=None, help="download no model")
    add("--trust-remote-code", action="store_true", default=None, help="run the code that a model brings")
    add("--attn-implementation", metavar="NAME", help="as transformers takes it")
    add("--experts-implementation", metavar="NAME", help="as transformers takes it")


def _input_flags(group: argparse._ArgumentGroup) -> None:
    source = group.add_mutually_exclusive_group(required=True)
    source.add_argument("--input", metavar="FILE", help="or a folder of images; - is standard input")
    source.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    add = group.add_argument
    add("--format", choices=("jsonl", "json", "csv", "tsv", "text", "parquet"), help="default: detected")
    add("--encoding", metavar="NAME", help="such as cp1252; UTF-8, UTF-16 and UTF-32 are detected")
    add("--quoting", action=_SWITCH, help="whether quotes enclose a table's cells, or are plain text")
    add("--prompt-field", metavar="NAME", help="default: prompt, messages or turns")
    add("--template", metavar="TEXT", help='makes the prompt from columns, as in "Classify: {text}"')
    add("--image-field", metavar="NAME", help="a column of images: paths, data URLs or Parquet's bytes")
    add("--image-root", metavar="DIR", help="where images' paths start (default: the input's folder)")
    add("--system", metavar="TEXT", help="the system message of each chat that has none")
    add("--raw", action="store_true", help="do not put text prompts in the chat template")


def _output_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--output", default="-", metavar="FILE", help="default: - (standard output)")
    group.add_argument("--output-format", choices=("jsonl", "openai"), default="jsonl", help="default: jsonl")
    group.add_argument("--keep", action="append", metavar="COLUMN", help="copy it to the record; repeatable")
    existing = group.add_mutually_exclusive_group()
    existing.add_argument("--resume", action="store_true", help="finish the rows that the output lacks")
    existing.add_argument("--overwrite", action="store_true", help="replace the output")
    group.add_argument("--quiet", action="store_true", help="no progress bar or summary")


def _setting_flags(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--max-new-tokens", type=_positive, metavar="N", help=f"default: {DEFAULT_MAX_NEW_TOKENS}")
    add("--min-new-tokens", type=int, metavar="N")
    add("--temperature", type=float, metavar="T", help="0 is greedy (default: the target's own setting)")
    add("--top-k", type=int, metavar="K", help="0 or -1 keeps every token")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add("--repetition-penalty", type=float, metavar="R")
    add("--no-repeat-ngram-size", type=int, metavar="N")
    add("--stop", dest="stop_strings", action="append", metavar="TEXT", help="may be repeated")
    add("--seed", type=int, metavar="N", help="with a row's id, decides its samples (default: 0)")
    add("--num-return-sequences", "--n", type=int, metavar="N", help=f"samples a row, up to {MAX_SAMPLES}")
    add("--presence-penalty", type=float, metavar="P")
    add("--frequency-penalty", type=float, metavar="P")
    add("--logit-bias", metavar="JSON|FILE", help='by token id, such as {"50256": -100}')
    add("--json-schema", metavar="JSON|FILE", help="that answers obey")
    add("--regex", metavar="PATTERN", help="that answers match")
    add("--choices", action="extend", nargs="+", metavar="TEXT", help="mask tokens to these; see --labels")
    add("--labels", action="extend", nargs="+", metavar="TEXT", help="classify: score each, answer the best")
    add("--tools", metavar="JSON|FILE", help="a list, for the chat template")
    add("--tool-choice", metavar="auto|none|required|NAME", help="whether to call a tool, or which")
    add("--response-template", metavar="JSON|FILE|false", help="parses reasoning and tool calls")
    add("--chat-template-kwargs", metavar="JSON|FILE", help='such as {"enable_thinking": false}')
    add("--images-kwargs", metavar="JSON|FILE", help='for the processor, such as {"max_pixels": 500000}')
    add("--continue-final-message", action=_SWITCH, help="default: if it is the assistant's")
    add("--skip-special-tokens", action=_SWITCH, help="default: on")
    add("--logprobs", action="store_true", default=None, help="record each new token's")
    add(
        "--top-logprobs", type=int, metavar="N", help=f"record the likeliest tokens, up to {MAX_TOP_LOGPROBS}"
    )
    add("--prompt-logprobs", action="store_true", default=None, help="record each prompt token's")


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
