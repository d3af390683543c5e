"""What sharing prefixes gains, and what it costs where there are none.

    python -m bench.prefixes --questions question.jsonl

  common    one document of --common-tokens, and another question after it in each prompt
  samples   a batch of copies of one prompt, as for several samples
  distinct  prompts that differ from their first token on

Time is the whole call, and nothing is kept from call to call. Outputs are matched with the first method's.
"""

import argparse
import sys
from itertools import pairwise

from batchspec.compare import Tokens, first_difference
from bench import measure, methods, workloads

WORKLOADS = ("common", "samples", "distinct")


def make_prompts(workload: str, questions: workloads.Questions, args: argparse.Namespace) -> list[Tokens]:
    rows = workloads.workload_rows("short", args.prompts)
    if workload == "samples":
        return questions.encode([workloads.SHORT_ROWS[1]]) * args.batch_size
    own = [questions.text(row) for row in rows]
    if workload == "distinct":
        return [[index + 1, *tokens] for index, tokens in enumerate(own)]
    document = [token for row in questions.sample(80)["summarization"] for token in questions.text(row)]
    if len(document) < args.common_tokens:
        raise ValueError(f"the documents have {len(document)} tokens, fewer than --common-tokens")
    return [document[: args.common_tokens] + tokens for tokens in own]


def count_distinct(prompts: list[Tokens]) -> int:
    """The tokens that are left when each common prefix is counted once."""
    ordered = [[], *map(list, sorted(set(map(tuple, prompts))))]
    return sum(len(b) - first_difference(a, b) for a, b in pairwise(ordered))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=32)
    measure.add_arguments(parser, "prefixes.json")
    measure.add_repeat_arguments(parser)
    parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
    parser.add_argument(
        "--methods", nargs="+", default=["no-sharing", "default", "generate", "generate_batch"]
    )
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--common-tokens", type=int, default=500)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--kv-budget", type=int, help="batchspec's, in bytes")
    args = parser.parse_args(argv)
    [(batch_size, names)] = measure.parse_plan(parser, [[str(args.batch_size), *args.methods]])

    def build(name: str, models: workloads.Models, size: int) -> methods.Method:
        # generate_batch shares whole pages only, and its own have 256 tokens.
        return methods.build(name, models, size, page_size=32, kv_budget=args.kv_budget)

    questions = workloads.Questions(args)
    prompts_of = {workload: make_prompts(workload, questions, args) for workload in args.workloads}
    results = measure.Results(args, workloads.settings(args) | {"kv_budget": args.kv_budget})
    models, count = workloads.Models.load(args), args.max_new_tokens
    for workload, prompts in prompts_of.items():
        group = results.group(workload=workload, prompts=len(prompts), batch_size=batch_size)
        group["distinct_tokens"] = count_distinct(prompts)
        measure.measure(
            results, group, models, names, prompts, count, args.repeats, names[0], args.once, build
        )
        print(measure.table(group), flush=True)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
