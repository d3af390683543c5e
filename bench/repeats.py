"""Drafts on jobs that repeat themselves: samples of one question, and edits of one file.

    python -m bench.repeats --questions question.jsonl --job samples --batch 4 own-row ngram default

Each repeat is the first call of new decoders, which take turns by the round.
"""

import argparse
import sys

from bench import in_step, measure, methods, workloads

PLAN = ["1 own-row ngram model-alone default", "4 own-row ngram model-alone default"]
QUESTION, SAMPLES, TEMPERATURE = 345, 8, 0.7  # one of Spec-Bench's maths questions
FILE = """def mean(values):
    total = 0
    for value in values:
        total += value
    return total / len(values)


def spread(values):
    middle = mean(values)
    return mean([(value - middle) ** 2 for value in values])
"""
EDITS = ("Add type hints", "Add docstrings", "Rename values to numbers", "Raise ValueError for an empty list")


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=methods.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    workloads.add_arguments(parser, max_new_tokens=64)
    measure.add_arguments(parser, "repeats.json")
    measure.add_plan_argument(parser)
    parser.add_argument("--job", default="samples", choices=["samples", "edits"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(argv)
    plan = measure.parse_plan(parser, args.batch or [line.split() for line in PLAN])

    results = measure.Results(args, workloads.settings(args))
    questions, models = workloads.Questions(args), workloads.Models.load(args)
    prompts, temperature = questions.encode([QUESTION] * SAMPLES), TEMPERATURE
    if args.job == "edits":
        texts = [f"```python\n{FILE}```\n{edit}. Answer with the whole file." for edit in EDITS]
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = questions.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        temperature = 0
    for batch_size, names in plan:
        group = results.group(job=args.job, prompts=len(prompts), batch_size=batch_size)
        sizes = args.max_new_tokens, args.repeats
        in_step.measure(results, group, models, names, prompts, *sizes, temperature=temperature)
        print(measure.table(group), flush=True)
    return int(results.failed)


if __name__ == "__main__":
    sys.exit(main())
