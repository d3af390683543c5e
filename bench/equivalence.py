"""Exact and partial match with plain decoding, on prompts from all six Spec-Bench tasks.

    python -m bench.equivalence --questions question.jsonl

  stock          batched `generate`, against `generate` of each prompt alone
  default        batchspec's defaults, against the same
  exact          exact=True with the draft, against exact=True with no draft
  exact-sampled  the same, sampling with one seed

Nothing is timed. With --update, a run that was stopped goes on from where it was. The exit code is 1 if an
exact method differs anywhere.
"""

import argparse
import sys
from typing import Any

import batchspec
from batchspec.compare import Tokens, match, plain_generate
from bench import measure, workloads

# The rows of the table, and the row whose plain decoding each is matched with.
REFERENCES = {"stock": "stock", "default": "stock", "exact": "exact", "exact-sampled": "exact-sampled"}


def decode(
    name: str, target: Any, draft: Any, batch_size: int, prompts: list[Tokens], args: argparse.Namespace
) -> tuple[list[Tokens], dict[str, Any] | None]:
    if name == "stock":
        return plain_generate(target, prompts, batch_size, args.max_new_tokens), None
    options: dict[str, Any] = {}
    if name != "default":
        # Left to choose, the decoder may stop drafting, and then speculation would go untested.
        options = {"exact": True, "num_draft_tokens": 0 if draft is None else args.num_draft_tokens}
    settings: dict[str, Any] = {"do_sample": False}
    if name == "exact-sampled":
        settings = {"do_sample": True, "temperature": args.temperature, "seed": args.seed}
    decoder = batchspec.Decoder(target, draft, batch_size=batch_size, **options)
    results = decoder.generate(prompts, max_new_tokens=args.max_new_tokens, **settings)
    return [list(result.token_ids) for result in results], decoder.stats.to_dict()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=48)
    measure.add_arguments(parser, "equivalence.json")
    parser.add_argument("--per-task", type=int, default=16, help="prompts of each task")
    parser.add_argument("--max-prompt-tokens", type=int, help="cut the middle out of longer prompts")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8])
    parser.add_argument("--methods", nargs="+", default=list(REFERENCES), choices=list(REFERENCES))
    parser.add_argument("--num-draft-tokens", type=int, default=3, help="k of the exact methods")
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--exact-reference-batch-size",
        type=int,
        default=1,
        help="batch size of the exact methods' plain decoding; a large one is quicker, and must agree",
    )
    args = parser.parse_args(argv)

    questions = workloads.Questions(args)
    whole = questions.encode([row for rows in questions.sample(args.per_task).values() for row in rows])
    prompts = [workloads.shorten(prompt, args.max_prompt_tokens or len(prompt)) for prompt in whole]
    chosen = [
        "per_task",
        "max_prompt_tokens",
        "num_draft_tokens",
        "temperature",
        "seed",
        "exact_reference_batch_size",
    ]
    results = measure.Results(
        args,
        {
            **workloads.settings(args),
            **{name: getattr(args, name) for name in chosen},
            "prompts": len(prompts),
            "shortened_prompts": sum(a != b for a, b in zip(whole, prompts, strict=True)),
            "prompt_tokens": sum(map(len, prompts)),
        },
    )
    models = workloads.Models.load(args)
    references = results.data.setdefault("references", {})

    for name in args.methods:
        plain = REFERENCES[name]
        for batch_size in args.batch_sizes:
            group = results.group(batch_size=batch_size)
            if "exact_match" not in group["methods"].get(name, {}):
                if plain not in references:
                    size = 1 if plain == "stock" else args.exact_reference_batch_size
                    references[plain] = measure.pack(
                        decode(plain, models.target, None, size, prompts, args)[0]
                    )
                expected = measure.unpack(references[plain])
                details: dict[str, Any]
                if (name, batch_size) == ("stock", 1):
                    outputs, details = expected, {"is_reference": True}
                else:
                    outputs, stats = decode(name, models.target, models.draft, batch_size, prompts, args)
                    details = {"stats": stats} if stats else {}
                exact, partial = match(expected, outputs)
                results.put(group, name, {"exact_match": exact, "partial_match": partial, **details})
            record = group["methods"][name]
            print(
                f"{name:<14} batch {batch_size:<3} exact {record['exact_match']:7.1%}  "
                f"partial {record['partial_match']:7.1%}",
                flush=True,
            )
            results.failed |= name.startswith("exact") and record["exact_match"] < 1
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
