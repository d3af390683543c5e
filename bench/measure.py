"""Time ways of decoding against each other, and keep every figure on disk as soon as it exists."""

import argparse
import json
import statistics
import sys
import threading
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from batchspec.compare import Tokens, match
from bench import methods, report
from bench.workloads import Models

Record = dict[str, Any]


class Turn(NamedTuple):
    """One timed call of a method."""

    seconds: float
    outputs: list[Tokens]
    stats: Record | None  # batchspec's


def add_arguments(parser: argparse.ArgumentParser, output: str) -> None:
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results" / output)
    parser.add_argument(
        "--update", action="store_true", help="keep what the output holds, and replace what is measured again"
    )


def add_plan_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--batch",
        nargs="+",
        action="append",
        metavar=("SIZE", "METHOD"),
        help="a batch size and the methods to measure at it; may be repeated",
    )


def add_repeat_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--once", nargs="+", default=[], metavar="METHOD", help="methods too slow to repeat")


def parse_plan(
    parser: argparse.ArgumentParser,
    plan: Sequence[Sequence[str]],
    check: Callable[[str, int], None] = methods.check,
) -> list[tuple[int, list[str]]]:
    try:
        for size, *names in plan:
            if not size.isdigit() or int(size) < 1 or not names:
                raise ValueError("--batch takes a positive batch size, then at least one method")
            for name in names:
                check(name, int(size))
    except ValueError as error:
        parser.error(str(error))
    return [(int(size), names) for size, *names in plan]


class Results:
    """A JSON file of groups. A group is one set of prompts at one batch size, with a record per method.

    A record's "run" indexes "runs", so two records were interleaved if their runs are equal.
    """

    def __init__(self, args: argparse.Namespace, settings: Record) -> None:
        self.path: Path = args.output
        self.data: Record = {"settings": settings, "runs": [], "groups": []}
        if args.update and self.path.exists():
            self.data = json.loads(self.path.read_text())
            if self.data["settings"] != settings:
                raise SystemExit(f"cannot update {self.path}: it was made with {self.data['settings']}")
        environment = report.environment()
        self.data["environment"] = environment
        self.run = len(self.data["runs"])
        self.data["runs"].append(environment)
        self.failed = False

    def group(self, **key: Any) -> Record:
        for group in self.data["groups"]:
            if all(group.get(name) == value for name, value in key.items()):
                return group
        self.data["groups"].append({**key, "methods": {}})
        return self.data["groups"][-1]

    def put(self, group: Record, name: str, record: Record) -> None:
        group["methods"][name] = {"run": self.run, **record}
        _add_ratios(group["methods"])
        report.write(self.path, self.data)

    @contextmanager
    def recording_failure(self, group: Record, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            self.failed = True
            self.put(group, name, {"error": f"{type(error).__name__}: {error}"})


def pack(outputs: list[Tokens]) -> list[str]:
    """One line of JSON for each output, where a list would take a line for each token."""
    return [" ".join(map(str, tokens)) for tokens in outputs]


def unpack(outputs: list[str]) -> list[Tokens]:
    return [[int(token) for token in tokens.split()] for tokens in outputs]


def begin(group: Record, prompts: list[Tokens], repeats: int) -> None:
    if repeats < 1:
        raise ValueError(f"repeats must be at least 1, not {repeats}")
    group["prompt_tokens"] = sum(map(len, prompts))


def measure(
    results: Results,
    group: Record,
    models: Models,
    names: list[str],
    prompts: list[Tokens],
    max_new_tokens: int,
    repeats: int,
    reference: str = "generate",
    once: Collection[str] = (),
    build: Callable[[str, Models, int], methods.Method] = methods.build,
) -> None:
    """Time whole calls of each method in turn, `repeats` times over, and match outputs with `reference`'s."""
    begin(group, prompts, repeats)
    batch_size = group["batch_size"]
    ready: dict[str, methods.Method] = {}
    turns: dict[str, list[Turn]] = {name: [] for name in names}
    for repeat in range(repeats):
        for name in sorted(turns, key=lambda name: name != reference) if repeat == 0 else list(ready):
            with results.recording_failure(group, name):
                method = ready.pop(name) if repeat else build(name, models, batch_size)
                if repeat == 0:
                    _warm_up(method, name, models, prompts[:batch_size], max_new_tokens)
                with _peak_memory() as memory:
                    # Methods return lists on the host, so the device has finished when the clock is read.
                    start = time.perf_counter()
                    outputs, stats = method(prompts, max_new_tokens)
                    turns[name].append(Turn(time.perf_counter() - start, outputs, stats))
                record = summarise(turns[name]) | memory
                if name == reference:
                    group["reference"] = {"method": name, "outputs": pack(outputs)}
                if "reference" in group:
                    expected = unpack(group["reference"]["outputs"])
                    record["exact_match"], record["partial_match"] = match(expected, outputs)
                results.put(group, name, record)
                print(f"batch {batch_size} {name}: {turns[name][-1].seconds:.1f} s", file=sys.stderr)
                # A method that has had its last turn must not count toward the next one's memory.
                if repeat + 1 < repeats and name not in once:
                    ready[name] = method
                del method


def table(group: Record) -> str:
    columns = {
        "tokens_per_second": ("tok/s", ".1f"),
        "tokens_per_second_without_prefill": ("no prefill", ".1f"),
        "vs_generate": ("/generate", ".2f"),
        "vs_best_k": ("/best k", ".2f"),
        "vs_no_draft": ("/k=0", ".2f"),
        "acceptance": ("accepted", ".0%"),
        "fed_prompt_tokens": ("prefilled", "d"),
        "realign_share": ("realign", ".1%"),
        "exact_match": ("exact", ".0%"),
        "partial_match": ("partial", ".0%"),
        "peak_rss_mib": ("peak MiB", "d"),
    }
    lines = [", ".join(f"{name} {value}" for name, value in group.items() if isinstance(value, str | int))]
    lines.append(" " * 18 + "".join(f"{title:>11}" for title, _ in columns.values()))
    for name, record in group["methods"].items():
        cells = (format(record[key], spec) if key in record else "" for key, (_, spec) in columns.items())
        lines.append(f"{name:<18}" + record.get("error", "".join(f"{cell:>11}" for cell in cells)))
    return "\n".join(lines) + "\n"


def _warm_up(method: methods.Method, name: str, models: Models, batch: list[Tokens], count: int) -> None:
    if name.startswith("compile") or models.target.device.type != "cpu":
        # Kernels are compiled for the shapes that they meet.
        method(batch, count)
    else:
        method([prompt[:8] for prompt in batch], min(count, 4))


def summarise(turns: list[Turn]) -> Record:
    """Speeds are medians over the turns, and the counters are the last turn's."""
    tokens = [sum(map(len, turn.outputs)) for turn in turns]
    speeds = [count / turn.seconds for count, turn in zip(tokens, turns, strict=True)]
    record = {
        "tokens_per_second": statistics.median(speeds),
        "tokens_per_second_by_turn": speeds,
        "new_tokens": tokens[-1],
        "seconds": report.percentiles([turn.seconds for turn in turns]),
        "repeats": len(turns),
    }
    if (stats := turns[-1].stats) is not None:
        record["tokens_per_second_without_prefill"] = statistics.median(
            count / (turn.seconds - turn.stats["stage_seconds"]["prefill"])
            for count, turn in zip(tokens, turns, strict=True)
        )
        stages = stats["stage_seconds"]
        record["stage_shares"] = {stage: spent / stats["seconds"] for stage, spent in stages.items()}
        # Prefill is no part of a round, and would flatter this share.
        record["realign_share"] = stages["realign"] / (stats["seconds"] - stages["prefill"])
        record["fed_prompt_tokens"] = stats["num_prompt_tokens"] - stats["num_cached_prompt_tokens"]
        if stats["num_draft_tokens"]:
            record["acceptance"] = stats["draft_acceptance_rate"]
        record["stats"] = stats
    return record


def _add_ratios(records: dict[str, Record]) -> None:
    speeds = {name: speed for name, record in records.items() if (speed := record.get("tokens_per_second"))}
    baselines = {
        "vs_generate": speeds.get("generate"),
        "vs_no_draft": speeds.get("ragged-0"),
        "vs_best_k": max(
            (speed for name, speed in speeds.items() if name.startswith("ragged-")), default=None
        ),
    }
    for name, speed in speeds.items():
        for key, baseline in baselines.items():
            records[name].pop(key, None)
            if baseline:
                records[name][key] = speed / baseline


@contextmanager
def _peak_memory() -> Iterator[dict[str, int]]:
    """The whole process's peak, weights included. The host's is sampled every 50 ms."""
    process, done, on_gpu = psutil.Process(), threading.Event(), torch.cuda.is_initialized()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.05):
            samples.append(process.memory_info().rss)

    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    watcher = threading.Thread(target=watch)
    watcher.start()
    peaks: dict[str, int] = {}
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
    peaks["peak_rss_mib"] = max(samples) >> 20
    if on_gpu:
        peaks["peak_gpu_mib"] = torch.cuda.max_memory_allocated() >> 20
