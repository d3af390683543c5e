"""Print the CPU tables of docs/benchmarks.md into it, from the files in bench/results.

    python -m bench.tables

A table lies between the comments `<!-- NAME.json -->` and `<!-- end -->`, and comes from that file.
The line below it names the processor.
"""

# ruff: noqa: RUF001

import argparse
import json
import re
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]
Table = list[list[str]]  # the first row is the head

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"(<!-- (\w+)\.json -->\n).*?(<!-- end -->)", re.DOTALL)
LABELS = {
    "generate": "`generate`",
    "assisted": "`generate` with `assistant_model`",
    "generate_batch": "`generate_batch`",
    "llama-0": "llama.cpp, plain",
    r"llama-[1-9]\d*": "llama.cpp with the draft",
    "openvino-0": "OpenVINO GenAI, plain",
    r"openvino-[1-9]\d*": "OpenVINO GenAI with the draft",
    r"eqspec-\d+": "EQSPEC, aligned",
    r"exspec-\d+": "EXSPEC, aligned",
    "ragged-0": "batchspec, plain",
    r"ragged-[1-9]\d*": "batchspec, the best fixed k above 0",
    "own-row": "batchspec with a lookup in each row alone",
    "ngram": 'batchspec with `"ngram"`',
    "self": 'batchspec with `"self"`',
    "model-alone": "batchspec with the draft and no lookup",
    "random-draft": "batchspec with a draft of random weights",
    "no-sharing": "`prefix_sharing=False`",
    "exact": "`exact=True`",
    "default": "**batchspec's defaults**",
}
SPEED, DECODING = "tokens_per_second", "tokens_per_second_without_prefill"


def _fastest(group: Record, pattern: str, key: str = SPEED) -> tuple[str, Record] | None:
    found = [item for item in group["methods"].items() if re.fullmatch(pattern, item[0]) and key in item[1]]
    return max(found, key=lambda item: item[1][key], default=None)


def _speed(group: Record, pattern: str) -> str:
    if not (best := _fastest(group, pattern)):
        return ""
    name, record = best
    k = int(name.partition("-")[2]) if re.search(r"-\d+$", name) else 0
    return f"{record[SPEED]:.1f}" + "†" * (record["repeats"] < 3) + (f" (k = {k})" if k else "")


def _over(group: Record, pattern: str, key: str = SPEED, ours: str = "default") -> str:
    top, bottom = _fastest(group, ours, key), _fastest(group, pattern, key)
    return f"{top[1][key] / bottom[1][key]:.2f}×" if top and bottom else ""


def _figure(group: Record, pattern: str, key: str, spec: str) -> str:
    return format(best[1][key], spec) if (best := _fastest(group, pattern, key)) else ""


def _by_group(groups: list[Record], titles: Iterable[str], **more: Callable[[Record], str]) -> Table:
    """A column for each group, a row for each method measured, and then the rows named in `more`."""
    rows = [[label, *(_speed(group, pattern) for group in groups)] for pattern, label in LABELS.items()]
    rows += [[label, *map(cell, groups)] for label, cell in more.items()]
    return [["Tokens a second", *titles], *(row for row in rows if any(row[1:]))]


def throughput(data: Record) -> Table:
    groups = sorted(data["groups"], key=lambda group: group["batch_size"])
    fixed = r"ragged-[1-9]\d*"
    rows: dict[str, Callable[[Record], str]] = {
        "The defaults over `generate`": lambda g: _over(g, "generate"),
        "The defaults over the best fixed k, 0 included": lambda g: (
            _over(g, r"ragged-\d+") if _fastest(g, fixed) else ""
        ),
        "The defaults over plain, prefill left out": lambda g: _over(g, "ragged-0", DECODING),
        "`exact=True` over the defaults": lambda g: _over(g, "default", ours="exact"),
        "Realignment's share of EQSPEC's rounds": lambda g: _figure(g, r"eqspec-\d+", "realign_share", ".1%"),
    }
    return _by_group(groups, (f"Batch {group['batch_size']}" for group in groups), **rows)


def peers(data: Record) -> Table:
    rows: dict[str, Callable[[Record], str]] = {
        "The defaults over `generate`": lambda g: _over(g, "generate"),
        "The defaults over llama.cpp's best": lambda g: _over(g, r"llama-\d+"),
        "The defaults over OpenVINO's best": lambda g: _over(g, r"openvino-\d+"),
    }
    titles = (f"{group['weights']}, batch {group['batch_size']}" for group in data["groups"])
    return _by_group(data["groups"], titles, **rows)


def first_call(data: Record) -> Table:
    """Speeds over plain decoding: of the whole call, and in brackets without prefill."""

    def cell(group: Record, name: str) -> str:
        whole, decoding = (_over(group, "ragged-0", key, name) for key in (SPEED, DECODING))
        return whole and f"{whole} ({decoding})"

    groups = sorted(data["groups"], key=lambda group: group["batch_size"])
    drafts = {"default": "The 135M", "self": '`"self"`', "ngram": '`"ngram"`'}
    drafts["random-draft"] = "The 135M's shape with random weights"
    rows = [[label, *(cell(group, name) for group in groups)] for name, label in drafts.items()]
    return [
        ["Draft", *(f"Batch {group['batch_size']}" for group in groups)],
        ["None, in tokens a second", *(_speed(group, "ragged-0") for group in groups)],
        *(row for row in rows if any(row[1:])),
    ]


def repeats(data: Record) -> Table:
    rows: dict[str, Callable[[Record], str]] = {
        '`"ngram"` over a lookup in each row alone': lambda g: _over(g, "own-row", ours="ngram"),
        'The defaults over the better of `"ngram"` and no lookup': lambda g: _over(g, "ngram|model-alone"),
    }
    titles = (f"{group['job'].capitalize()}, batch {group['batch_size']}" for group in data["groups"])
    return _by_group(data["groups"], titles, **rows)


def images(data: Record) -> Table:
    labels = {"generate": "`generate`", "none": "No draft", "model": "The 256M"}
    table = [
        ["Method", "Batch", "Whole call, tokens a second", "Over `generate`", "The same for decoding alone"]
    ]
    table[0] += ["Accepted", "Encoders' share", "Equal outputs"]
    for group in data["groups"]:
        stock = group["methods"]["generate"]
        for name, record in group["methods"].items():
            rates = [turn["acceptance"] for turn in record["turns"] if turn["acceptance"] is not None]
            table.append(
                [
                    *(labels.get(name, f'`"{name}"`'), str(group["batch_size"]), f"{record[SPEED]:.1f}"),
                    *(f"{record[key] / stock[key]:.2f}×" for key in (SPEED, f"decoding_{SPEED}")),
                    f"{statistics.median(rates):.0%}" if rates else "",
                    *(f"{record[key]:.0%}" for key in ("encoding_share", "exact_match")),
                ]
            )
    return table


def forwards(data: Record) -> Table:
    """Milliseconds, with the share of the limit that binds."""
    table = [["Weights, path", "GB/s", "GOP/s", *(str(f["tokens"]) for f in data["forwards"][0]["forwards"])]]
    for model in data["forwards"]:
        limits = (f"{limit:,.0f}" for limit in model["forwards"][0]["limits"].values())
        cells = (
            f"{1e3 * f['seconds']['median']:,.0f} ({max(f['share_of_bandwidth'], f['share_of_peak']):.0%})"
            for f in model["forwards"]
        )
        table.append([f"{model['weights'].removesuffix('-Instruct')}, `{model['path']}`", *limits, *cells])
    return table


def quality(data: Record) -> Table:
    table = [["Weights", "GB", "Peak memory over that", "KL from the oracle", "KL from the floats"]]
    table[0].append("Same best token as the floats")
    for one in data["results"]:
        sizes = f"{one['bytes'] / 1e9:.2f}", f"{one['peak_bytes'] / one['bytes']:.2f}×"
        distances = (f"{one[name]['mean_kl']:.4f}" for name in ("oracle", "float"))
        table.append([one["weights"], *sizes, *distances, f"{one['float']['same_best']:.0%}"])
    return table


def prefixes(data: Record) -> Table:
    def peak(group: Record) -> str:
        sizes = [_fastest(group, name) for name in ("default", "no-sharing")]
        return " / ".join(f"{size[1]['stats']['peak_kv_bytes'] / 2**20:.0f}" for size in sizes if size)

    rows: dict[str, Callable[[Record], str]] = {
        "Sharing over none": lambda g: _over(g, "no-sharing"),
        "Prompt tokens": lambda g: f"{g['prompt_tokens']:,}",
        "Of which distinct": lambda g: f"{g['distinct_tokens']:,}",
        "Of which the defaults fed": lambda g: _figure(g, "default", "fed_prompt_tokens", ","),
        "Peak KV cache with and without sharing, MiB": peak,
    }
    return _by_group(data["groups"], (f"`{group['workload']}`" for group in data["groups"]), **rows)


def online(data: Record) -> Table:
    table = [
        ["Requests a second", "Method", "First token: median, s", "P99", "Whole answer: median, s", "P99"]
    ]
    for group in data["groups"]:
        for pattern, label in LABELS.items():
            for name, record in group["methods"].items():
                if re.fullmatch(pattern, name):
                    waits = record["first_token_seconds"], record["latency_seconds"]
                    cells = (f"{wait[key]:.2f}" for wait in waits for key in ("median", "p99"))
                    table.append([f"{group['rate']:g}", label, *cells])
    return table


def equivalence(data: Record) -> Table:
    rows = {
        "stock": ["Stock `generate`", "itself at batch 1"],
        "default": ["The defaults", "stock `generate` at batch 1"],
        "exact": ["`exact=True`, greedy", "its own plain decoding"],
        "exact-sampled": ["`exact=True`, sampled with one seed", "its own plain decoding"],
    }
    for name, row in rows.items():
        for record in (group["methods"].get(name) for group in data["groups"]):
            shown = record and not record.get("is_reference")
            row.append(
                f"{100 * record['exact_match']:.0f} / {100 * record['partial_match']:.0f}" if shown else ""
            )
    head = ["Exact / partial match, %", "Against", *(f"Batch {g['batch_size']}" for g in data["groups"])]
    return [head, *rows.values()]


def draft_step(data: Record) -> Table:
    labels = {
        "unquantized": "`draft_quantization=None`",
        "int8": "The int8 copy",
        "int8_aligned": "The int8 copy, aligned layout",
        "read_int8_weights": "Reading as many bytes as it has weights",
    }
    table = [["Milliseconds a step, by rows", *(str(step["rows"]) for step in data["steps"])]]
    for name, label in labels.items():
        table.append(
            [label, *(f"{1e3 * step['step_seconds'][name]['median']:.1f}" for step in data["steps"])]
        )
    return table


def structured(data: Record) -> Table:
    table = [["Decoding", "Tokens a second", "While the batch is full", "Rounds"]]
    for name, label in {"free": "Free", "schema": "Under the schema"}.items():
        case = data["cases"][name]
        speeds = (f"{case[key]:.1f}" if case[key] else "" for key in (SPEED, f"full_batch_{SPEED}"))
        table.append([label, *speeds, str(case["rounds"])])
    return table


def heads(data: Record) -> Table:
    table = [["Head and k", "Batch", "Tokens a round", "A round over verification alone", "Speed over plain"]]
    for group in data["groups"]:
        for name in data["settings"]["methods"]:
            record = group["methods"][name]
            ratios = (f"{record[key]:.2f}×" for key in ("over_verification", "over_plain"))
            table.append([f"`{name}`", str(group["batch_size"]), f"{record['tokens_per_round']:g}", *ratios])
    return table


def hybrid(data: Record) -> Table:
    rows = ([name.capitalize(), f"{speed:.1f}"] for name, speed in data[SPEED].items())
    return [["Method", "Tokens a second"], *rows]


def job_scaling(data: Record) -> Table:
    rows = (
        [f"{r['rows']:,}", f"{r['decoding_seconds']:.1f}", f"{r['peak_memory_mib']:.0f}"]
        for r in data["results"]
    )
    return [["Rows", "Seconds without start-up", "Peak MiB"], *rows]


def kernels(data: Record) -> Table:
    table = [
        [
            "Shape, batch × length",
            "Slots that move",
            "Time",
            "Of one `copy_`",
            "Over good PyTorch",
            "Over per row",
        ]
    ]
    moves = {"after_a_round": "after a round", "every_slot_moves": "all"}
    for case in data["results"]:
        if case["workload"] in moves and case["batch"] == 8:
            ours = case["backends"]["cpu"]["call"]
            table.append(
                [
                    f"{case['model']['name']}, 8 × {case['length']}",
                    moves[case["workload"]],
                    f"{1e3 * case['seconds']['call']['cpu']['median']:.1f} ms",
                    f"{ours['time_over_copy']:.2f}",
                    f"{ours['speedup_over_best_pytorch']:.1f}×",
                    f"{ours['speedup_over_allocate_per_row']:.1f}×",
                ]
            )
    return table


def compute(data: Record) -> Table:
    cases = {
        f"Linear, {low} to {high} rows, over `F.linear`": [
            c for c in data["linear"] if low <= c["rows"] <= high
        ]
        for low, high in ((1, 8), (16, 64), (128, 512))
    }
    cases["Ragged attention, over SDPA"] = data["attention"]
    table = [["Speed", "Median", "Least", "Most"]]
    for label, group in cases.items():
        if ratios := [case["speedup"] for case in group]:
            table.append([label, *(f"{pick(ratios):.2f}×" for pick in (statistics.median, min, max))])
    return table


TABLES: dict[str, Callable[[Record], Table]] = {
    "end_to_end": throughput,
    "quantized": forwards,
    **{
        table.__name__: table
        for table in (
            peers,
            first_call,
            repeats,
            images,
            forwards,
            quality,
            prefixes,
            online,
            equivalence,
            draft_step,
            structured,
            heads,
            hybrid,
            job_scaling,
            kernels,
            compute,
        )
    },
}


def fill(page: str, results: Path) -> str:
    """The page with each table printed anew."""

    def replace(block: re.Match[str]) -> str:
        path, text = results / f"{block[2]}.json", "Not measured.\n"
        if path.exists():
            data = json.loads(path.read_text())
            head, *rows = TABLES[block[2]](data)
            lines = ("| " + " | ".join(row) + " |" for row in rows)
            text = "\n".join(["| " + " | ".join(head) + " |", "|---" * len(head) + "|", *lines]) + "\n"
            text += "\n*{cores} cores of {cpu}*\n".format(**data["environment"])
        return f"{block[1]}\n{text}\n{block[3]}"

    return BLOCK.sub(replace, page)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=ROOT / "bench" / "results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    args = parser.parse_args(argv)
    args.page.write_text(fill(args.page.read_text(encoding="utf-8"), args.results), encoding="utf-8")


if __name__ == "__main__":
    main()
