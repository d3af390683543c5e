"""Replay recorded answers through the real lookup and the automatic k, on a machine whose costs are given.

    python -m bench.replay answers.jsonl --costs 0.03 0.6

The file is JSON Lines or a JSON array. Each record has a "prompt" and an "answer", as text or as token ids,
or several answers in a list. No model runs: a round takes one unit of time for each row, and a draft token
the given share of that. The figures are speeds over plain decoding, beside those of a lookup that reads only
its own row and keeps no odds, as release 7460226's did, at the k that suits it best.
"""

import argparse
import functools
import json
import sys
import time
from collections import deque
from pathlib import Path

from transformers import AutoTokenizer

from batchspec.cache.pages import common_length
from batchspec.drafters.lookup import LookupProposer, LookupSource
from batchspec.engine.draft_length import DraftLength, Ratio, Round, RowState, Times
from batchspec.sampling.sequence import Sequence
from bench.own_row import OwnRow

Recorded = tuple[list[int], list[int]]  # a prompt and its answer
_ROUND = 0.01  # the seconds that the policy is told for a plain round
OWN_ROW_LENGTHS = (1, 2, 3, 4, 6, 8, 11, 15)


def read(args: argparse.Namespace) -> list[Recorded]:
    text = args.file.read_text(encoding="utf-8-sig").strip()
    records = (
        json.loads(text) if text.startswith("[") else map(json.loads, filter(str.strip, text.split("\n")))
    )
    tokenizer = functools.cache(lambda: AutoTokenizer.from_pretrained(args.tokenizer))
    recorded = []
    for number, record in enumerate(list(records)[: args.limit], 1):
        if not isinstance(record, dict) or not {args.prompt_field, args.answer_field} <= record.keys():
            raise ValueError(
                f'record {number} needs the fields "{args.prompt_field}" and "{args.answer_field}"'
            )
        prompt, answers = record[args.prompt_field], record[args.answer_field]
        if isinstance(prompt, str) and tokenizer().chat_template:
            chat = [{"role": "user", "content": prompt}]
            prompt = tokenizer().apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        elif isinstance(prompt, str):
            prompt = tokenizer().encode(prompt)
        is_one = isinstance(answers, str) or not answers or isinstance(answers[0], int)
        for answer in [answers] if is_one else answers:
            if isinstance(answer, str):
                answer = tokenizer().encode(answer + (tokenizer().eos_token or ""), add_special_tokens=False)
            recorded.append((prompt, answer[: args.max_new_tokens]))
    if not (recorded := [(prompt, answer) for prompt, answer in recorded if prompt and answer]):
        raise ValueError("it has no answers")
    return recorded


def replay(recorded: list[Recorded], cost: float, batch_size: int, shared: bool) -> tuple[float, float]:
    """The speed over plain decoding, and the lookup's own seconds for a token."""
    lookup, policy = LookupProposer(shared), DraftLength(LookupSource.cost, "cpu")
    budget = max(len(answer) for _, answer in recorded)  # so that no row knows where its answer ends
    waiting = deque(Sequence(i, [*ids], len(ids), len(ids) + budget) for i, (ids, _) in enumerate(recorded))
    rows: list[Sequence] = []
    clock = seconds = 0.0
    while rows := rows + [waiting.popleft() for _ in range(min(len(waiting), batch_size - len(rows)))]:
        began = time.process_time()
        offers = lookup.offers(rows)
        seconds += time.process_time() - began
        states = [RowState(row.remaining, 0, Ratio(), offer) for row, offer in zip(rows, offers, strict=True)]
        counts = policy.choose(states, refills=True, padding=0).counts
        drafts = zip(rows, lookup.propose(rows, counts).lists(), strict=True)
        accepted = [verify(row, draft, recorded[row.index][1]) for row, draft in drafts]

        clock += len(rows) + cost * sum(counts)
        ended = [row for row in rows if len(row.tokens) == sum(map(len, recorded[row.index]))]
        # The policy knows a forward by its tokens alone, so it is told the time of a full batch of as many.
        told = _ROUND * (1 + cost * (len(rows) + sum(counts) - batch_size) / batch_size)
        times = Times(0, told, False), Times(0, 0, False)
        none = [0] * len(rows)
        policy.observe(
            Round(states, none, none, none, sum(accepted), counts, 0, len(ended), 0, *times, False)
        )
        for row in ended:
            lookup.release(row)
            rows.remove(row)
    tokens = sum(len(answer) for _, answer in recorded)
    return tokens / clock, seconds / tokens


def own_row_counts(recorded: list[Recorded], k: int) -> tuple[int, int]:
    """The rounds and the draft tokens that the baseline takes."""
    drafter, rounds, drafted = OwnRow(), 0, 0
    for prompt, answer in recorded:
        row = Sequence(0, [*prompt], len(prompt), len(prompt) + len(answer))
        while row.remaining:
            (draft,) = drafter.propose([row], [k])
            verify(row, draft, answer)
            rounds, drafted = rounds + 1, drafted + len(draft)
        drafter.release(row)
    return rounds, drafted


def verify(row: Sequence, draft: list[int], answer: list[int]) -> int:
    """Extends the row as a target with this answer would, and returns how many draft tokens it accepted."""
    done = len(row.tokens) - row.num_prompt_tokens
    truth = answer[done : done + len(draft) + 1]
    accepted = common_length(tuple(draft), tuple(truth[:-1]))
    row.tokens += truth[: accepted + 1]
    return accepted


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--costs", type=float, nargs="+", default=[0.03, 0.15, 0.6], metavar="SHARE")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--prompt-field", default="prompt")
    parser.add_argument("--answer-field", default="answer")
    parser.add_argument("--limit", type=int, help="the records to read")
    parser.add_argument("--max-new-tokens", type=int, help="cut each answer to this length")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--no-prefix-sharing", action="store_true", help="each row sees only itself")
    args = parser.parse_args(argv)
    if args.batch_size < 1 or not all(0 <= cost <= 1 for cost in args.costs):
        parser.error("--batch-size must be positive, and each of --costs between 0 and 1")
    try:
        recorded = read(args)
    except (OSError, ValueError) as error:
        parser.error(f"{args.file}: {error}")

    tokens = sum(len(answer) for _, answer in recorded)
    own_row = [own_row_counts(recorded, k) for k in OWN_ROW_LENGTHS]
    print(f"{len(recorded):,} answers of {tokens:,} tokens, at batch {args.batch_size}\n")
    print('| A draft token costs | Own row | `"ngram"` | Ratio | Lookup, µs a token |\n|---|---|---|---|---|')
    for cost in args.costs:
        before = max(tokens / (rounds + cost * drafted) for rounds, drafted in own_row)
        speed, seconds = replay(recorded, cost, args.batch_size, not args.no_prefix_sharing)
        print(f"| {cost:.0%} | {before:.3f} | {speed:.3f} | {speed / before:.3f} | {seconds * 1e6:.0f} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
