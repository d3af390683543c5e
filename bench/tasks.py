"""Speed and peak memory on each of Spec-Bench's six tasks, and as a job grows.

    python -m bench.tasks --questions question.jsonl --per-task 4 --scale 16

Prompts keep their full length. Outputs are matched with those of the first method.
"""

import argparse
import sys

from bench import measure, methods, workloads

GROWTH = 10


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=48)
    measure.add_arguments(parser, "tasks.json")
    parser.add_argument("--per-task", type=int, default=4, help="prompts of each task; 0 skips the tasks")
    parser.add_argument("--methods", nargs="+", default=["ragged-0", "default", "ngram"])
    parser.add_argument(
        "--scale",
        type=int,
        default=0,
        metavar="N",
        help=f"run the defaults on N short prompts (a window or more), then on {GROWTH} copies of them",
    )
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=1)
    args = parser.parse_args(argv)
    [(batch_size, names)] = measure.parse_plan(parser, [[str(args.batch_size), *args.methods]])

    results = measure.Results(args, workloads.settings(args))
    questions, models = workloads.Questions(args), workloads.Models.load(args)
    # This part goes first, before long prompts have grown the heap.
    if args.scale:
        # Copies make the work exactly tenfold, and nothing is cached from one prompt to another.
        prompts = questions.encode(workloads.workload_rows("short", args.scale))
        for job in (prompts, prompts * GROWTH):
            group = results.group(task="scale", prompts=len(job), batch_size=batch_size)
            measure.measure(results, group, models, ["default"], job, args.max_new_tokens, args.repeats)
            print(measure.table(group), flush=True)
    if args.per_task:
        for task, rows in questions.sample(args.per_task).items():
            group = results.group(task=task, prompts=len(rows), batch_size=batch_size)
            prompts = questions.encode(rows)
            measure.measure(
                results, group, models, names, prompts, args.max_new_tokens, args.repeats, names[0]
            )
            print(measure.table(group), flush=True)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
