"""Throughput of batchspec beside stock transformers, on short Spec-Bench prompts.

    python -m bench.end_to_end --questions question.jsonl --batch 1 generate default --batch 8 default

Time is the whole call, prefill included; loading and one warm-up are left out. Outputs are matched with
those of `generate` at the same batch size.

With --in-step, each repeat is the first call of new decoders, so it includes finding k. They take turns by
the round, which cancels a machine's drift. transformers' methods cannot be paused, and follow as whole calls.
"""

import argparse
import sys

from bench import in_step, measure, methods, workloads

PLAN = [
    "1 generate assisted eqspec-4 exspec-4 ragged-0 ragged-2 ragged-4 ragged-6 default exact",
    "4 generate eqspec-3 exspec-3 ragged-0 ragged-2 ragged-3 ragged-5 default",
    "8 generate generate_batch eqspec-2 exspec-2 ragged-0 ragged-1 ragged-2 ragged-3 default exact ngram "
    "random-draft",
    "16 generate eqspec-1 exspec-1 ragged-0 default",
    "32 generate eqspec-1 exspec-1 ragged-0 ragged-1 ragged-2 default",
]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=48)
    measure.add_arguments(parser, "end_to_end.json")
    measure.add_plan_argument(parser)
    workloads.add_workload_arguments(parser)
    measure.add_repeat_arguments(parser)
    parser.add_argument("--in-step", action="store_true")
    args = parser.parse_args(argv)
    plan = measure.parse_plan(parser, args.batch or [line.split() for line in PLAN])
    rows = {size: workloads.chosen_rows(args, size) for size, _ in plan}

    results = measure.Results(args, workloads.settings(args))
    questions, models = workloads.Questions(args), workloads.Models.load(args)
    for batch_size, names in plan:
        prompts = questions.encode(rows[batch_size])
        group = results.group(workload=args.workload, prompts=len(prompts), batch_size=batch_size)
        stepped = [name for name in names if args.in_step and name not in methods.STOCK]
        whole, sizes = [name for name in names if name not in stepped], (args.max_new_tokens, args.repeats)
        in_step.measure(results, group, models, stepped, prompts, *sizes, once=args.once)
        measure.measure(results, group, models, whole, prompts, *sizes, once=args.once)
        print(measure.table(group), flush=True)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
