"""Plot throughput against batch size from the JSON of `bench.end_to_end`. Needs matplotlib."""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

# A label, the methods of which the fastest is drawn, and the line's look.
LINES: list[tuple[str, str, dict[str, Any]]] = [
    ("ragged, automatic k (the defaults)", "default", {"color": "#0072b2", "marker": "o", "linewidth": 2.5}),
    ("ragged, k = 0", "ragged-0", {"color": "#0072b2", "marker": "o", "linestyle": "--", "mfc": "white"}),
    ("EXSPEC aligned, fixed k", r"exspec-[1-9]\d*", {"color": "#d55e00", "marker": "^"}),
    ("EQSPEC aligned, fixed k", r"eqspec-[1-9]\d*", {"color": "#009e73", "marker": "s"}),
    ("plain generate", "generate", {"color": "#555555", "marker": "D", "linestyle": "--"}),
]


def points(data: dict[str, Any], pattern: str) -> list[tuple[int, float]]:
    """Batch sizes and tok/s, from the runs of the short workload."""
    found = []
    for group in data["groups"]:
        speeds = [
            record["tokens_per_second"]
            for name, record in group["methods"].items()
            if re.fullmatch(pattern, name) and "error" not in record
        ]
        if speeds and group["workload"] == "short":
            found.append((group["batch_size"], max(speeds)))
    return sorted(found)


def main(argv: list[str] | None = None) -> None:
    here = Path(__file__).parent
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", type=Path, default=here / "results" / "end_to_end.json")
    parser.add_argument("--output", type=Path, default=here.parent / "docs" / "throughput.svg")
    args = parser.parse_args(argv)
    data = json.loads(args.input.read_text())

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    sizes: set[int] = set()
    for label, pattern, look in LINES:
        if line := dict(points(data, pattern)):
            axes.plot(list(line), list(line.values()), label=label, **look)
            sizes.update(line)
    if not sizes:
        parser.error(f"{args.input} holds nothing to plot")

    settings, environment = data["settings"], data["environment"]
    hardware = f"{environment['threads']} threads of {environment['cpu']}"
    if settings["device"] != "cpu":
        hardware = environment["gpus"][0]["name"]
    models = " / ".join(settings[role].rpartition("/")[2] for role in ("target", "draft"))
    axes.set_title(f"{models}\n{settings['dtype']}, {hardware}", fontsize=10)
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted(sizes), [str(size) for size in sorted(sizes)])
    axes.set(xlabel="Batch size", ylabel="New tokens a second, prefill included", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output, dpi=150)


if __name__ == "__main__":
    main()
