"""Time a draft model's step and prefill on a CPU, with and without its int8 copy.

    python -m bench.draft_step --output draft_step.json

A step is all that a decoder does for one more draft token: planning, the forward, and choosing the token.
The target has one narrow layer, so that it takes no time. The ways take turns by the round.
"""

import argparse
import contextlib
import functools
import sys
from typing import Any

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import batchspec
from bench import report

WAYS: dict[str, dict[str, Any]] = {
    "unquantized": {"draft_quantization": None},
    "int8": {"draft_quantization": "int8"},
    "int8_aligned": {"draft_quantization": "int8", "layout": "aligned"},
}
STEPS = 4  # in a round


def measure(target: Any, draft: Any, rows: int, context: int, rounds: int) -> dict[str, Any]:
    prompts = torch.randint(draft.config.vocab_size, (rows, context)).tolist()
    weights = torch.ones(draft.num_parameters() // 4)  # a byte for each
    steps: dict[str, list[float]] = {name: [] for name in (*WAYS, "read_int8_weights")}
    prefill = {}
    with contextlib.ExitStack() as stack:
        engines = {}
        for name, options in WAYS.items():
            decoder = batchspec.Decoder(target, draft, batch_size=rows, num_draft_tokens=STEPS, **options)
            engine = stack.enter_context(decoder.engine(max_new_tokens=(rounds + 2) * (STEPS + 1)))
            for prompt in prompts:
                engine.add(prompt)
            engine.step()
            engines[name], prefill[name] = engine, rows * context / engine.stats.stage_seconds["prefill"]
        for _ in range(rounds):
            for name, engine in engines.items():
                before = engine.stats.stage_seconds["draft"]
                engine.step()
                steps[name].append((engine.stats.stage_seconds["draft"] - before) / STEPS)
            steps["read_int8_weights"].append(report.wall_seconds(weights.sum))
    seconds = {name: report.percentiles(samples) for name, samples in steps.items()}
    print(f"{rows} rows, ms:", *(f"{name}={1e3 * times['median']:.1f}" for name, times in seconds.items()))
    print("  prefill, tokens a second:", *(f"{name}={speed:.0f}" for name, speed in prefill.items()))
    return {"rows": rows, "step_seconds": seconds, "prefill_tokens_per_second": prefill}


def measure_start(target: Any, draft: Any) -> dict[str, Any]:
    """The seconds of a call for one token, which include checking the draft's weights for changes."""
    calls = {
        name: functools.partial(
            batchspec.Decoder(target, draft, **WAYS[name]).generate, [[1]], max_new_tokens=1
        )
        for name in ("unquantized", "int8")
    }
    seconds = report.interleave(calls, repeats=5)
    print("start of a call, ms:", *(f"{name}={1e3 * times['median']:.1f}" for name, times in seconds.items()))
    return seconds


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", required=True, help="the JSON file to write")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--context", type=int, default=96, help="tokens of each prompt")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    draft = AutoModelForCausalLM.from_pretrained(args.draft, dtype=args.dtype)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=draft.config.vocab_size, eos_token_id=None, **sizes)
    target = AutoModelForCausalLM.from_config(config)
    results = {
        "settings": {name: getattr(args, name) for name in ("draft", "dtype", "context", "rounds")},
        "steps": [measure(target, draft, rows, args.context, args.rounds) for rows in args.rows],
        "start_seconds": measure_start(target, draft),
    }
    report.write(args.output, results)
    return 0


if __name__ == "__main__":
    sys.exit(main())
