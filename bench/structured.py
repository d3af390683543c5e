"""Decoding under a JSON schema against decoding the same extraction prompts freely.

    python -m bench.structured

The two take turns by the round. Speeds leave out the first round, which reads the prompts in both. The
speed of full batches also leaves out the last rounds, in which a few rows finish alone.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch

import batchspec
from bench import report

FIELDS = {"name": "string", "age": "integer", "city": "string", "occupation": "string"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in FIELDS.items()},
    "required": list(FIELDS),
    "additionalProperties": False,
}
TEXTS = (
    "Maria Costa, 34, teaches chemistry in Lisbon.",
    "At 61, Tom Baker still drives a bus around Leeds.",
    "Osaka's best-known baker is Yuki Mori, who is 45.",
    "Amara Obi is a nurse from Lagos and just turned 29.",
    "The 52-year-old architect Jan Novak lives in Prague.",
    "Priya Nair (38) writes software in Bangalore.",
    "Denver firefighter Carlos Ruiz celebrated his 41st birthday.",
    "Ingrid Berg, a pilot of 47, has moved to Oslo.",
)
CASES: dict[str, dict[str, Any]] = {"free": {}, "schema": {"json_schema": SCHEMA}}


def measure(decoder: batchspec.Decoder, max_new_tokens: int) -> dict[str, dict[str, Any]]:
    engines = {
        name: decoder.engine(max_new_tokens=max_new_tokens, do_sample=False, **settings)
        for name, settings in CASES.items()
    }
    for engine in engines.values():
        for i in range(decoder.batch_size):
            task = f"{TEXTS[i % len(TEXTS)]}\nAnswer with one JSON object with the keys {', '.join(FIELDS)}."
            engine.add([{"role": "user", "content": task}])
        engine.step()
    rounds: dict[str, list[tuple[int, int, float]]] = {name: [] for name in CASES}  # rows, tokens, seconds
    while going := [name for name, engine in engines.items() if engine.num_unfinished]:
        name = min(going, key=lambda name: engines[name].stats.num_generated_tokens)
        began, updates = time.perf_counter(), engines[name].step()
        tokens = sum(len(update.token_ids) for update in updates)
        rounds[name].append((len(updates), tokens, time.perf_counter() - began))
    records = {}
    for name, engine in engines.items():
        engine.close()
        full = [each for each in rounds[name] if each[0] == decoder.batch_size]
        speeds = {"tokens_per_second": _speed(rounds[name]), "full_batch_tokens_per_second": _speed(full)}
        records[name] = speeds | engine.stats.to_dict()
    return records


def _speed(rounds: list[tuple[int, int, float]]) -> float | None:
    return sum(each[1] for each in rounds) / sum(each[2] for each in rounds) if rounds else None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or ngram, or none")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--num-draft-tokens", default="4", help="k, or auto, which both then learn together")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--output", type=Path)
    args = parser.parse_args(argv)
    decoder = batchspec.Decoder.from_pretrained(
        args.target,
        None if args.draft == "none" else args.draft,
        dtype=args.dtype,
        device=args.device,
        batch_size=args.batch_size,
        num_draft_tokens="auto" if args.num_draft_tokens == "auto" else int(args.num_draft_tokens),
    )
    records = measure(decoder, args.max_new_tokens)
    for name, found in records.items():
        made = "{num_generated_tokens} tokens in {rounds} rounds".format(**found)
        drafts = "{num_accepted_draft_tokens} of {num_draft_tokens} drafted tokens accepted".format(**found)
        whole, full = (found[f"{kind}tokens_per_second"] or math.nan for kind in ("", "full_batch_"))
        print(f"{name:7}{whole:7.1f} tok/s ({full:.1f} in full batches), {made}, {drafts}")
    if args.output:
        settings = {name: value for name, value in vars(args).items() if name != "output"}
        data = {"settings": settings, "environment": report.environment(), "cases": records}
        args.output.write_text(json.dumps(data, indent=1) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
